"""Proving and costing the Ascend graphs on a machine that has no NPU."""

from mindllm.rehearsal.costs import compile_report
from mindllm.rehearsal.proof import rehearse
