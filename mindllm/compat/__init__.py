"""MindFormers' and the Model Zoo's files and flags, translated at the edge."""

from mindllm.compat.loading import load_config, translate
