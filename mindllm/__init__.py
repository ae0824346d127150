"""Train and fine-tune decoder language models with MindSpore."""
