"""Model families, the tensors that they have, and the rules that split those tensors over cards."""
