"""Model families, the tensors that they have, and the rules that split those tensors over cards."""

from mindllm.families.registry import FAMILIES, family_names, find_family, resolve_architecture
