"""Chips, layout checks, the choice of kernels, and the formulas that rank layouts."""

from mindllm.planning.checks import check_chip, check_layout
from mindllm.planning.memory_check import check_memory, check_state
