"""Chips, layout checks, the choice of kernels, and cost formulas."""

from mindllm.planning.layout import check_layout

__all__ = ["check_layout"]
