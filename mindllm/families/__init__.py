"""Model families, the tensors that they have, and the rules that split those tensors over cards."""

from mindllm.families.registry import FAMILIES, find_family, resolve_architecture

__all__ = ["FAMILIES", "find_family", "resolve_architecture"]
