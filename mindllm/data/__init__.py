"""Files of text and tokens in, batches out."""
