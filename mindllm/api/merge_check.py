"""Before an export: the merged model must give the logits of its base and adapter, run apart."""

import logging
import os
from dataclasses import replace
from functools import partial

import numpy as np
import psutil

from mindllm import console, host
from mindllm.checkpoint import Weights
from mindllm.errors import RunError
from mindllm.planning.kernels import CPU_KERNELS
from mindllm.rehearsal.processes import run_apart
from mindllm.runtime.setup import start_cpu
from mindllm.spec.decoder import parameter_count
from mindllm.spec.execution import Execution

logger = logging.getLogger(__name__)

_TOKENS = 16
_TOLERANCE = 1e-3  # of the largest logit
_BYTES_A_PARAMETER = 6  # fp32, and room for the tensors on their way in


def check_merge(adapted: Weights, merged: Weights) -> float | None:
    """The largest difference on a row of random tokens, unless this host is too small to run the model."""
    needed, available = _BYTES_A_PARAMETER * parameter_count(adapted.architecture), psutil.virtual_memory().available
    if needed > available:
        message = "The merged logits are not checked: that takes %.3g GB of memory, and %.3g GB are free."
        logger.warning(message, needed / 1e9, available / 1e9)
        return None
    host.require_mindspore()
    tasks = {
        "Running the base with its adapter": partial(_logits, adapted, os.getcwd()),
        "Running the merged model": partial(_logits, merged, os.getcwd()),
    }
    with console.phase("Comparing the merged model with its base and adapter"):
        expected, actual = run_apart(tasks, at_once=1)
    difference = float(np.abs(actual - expected).max())
    if not difference <= _TOLERANCE * np.abs(expected).max():
        raise RunError(f"The merged model's logits differ from those of base and adapter by {difference:.3g}.")
    return difference


def _logits(weights: Weights, working_folder: str) -> np.ndarray:
    """In a process of its own, which leaves the caller's choice of device open. Paths may be relative."""
    from mindllm.inference.mindir import loaded_logits, random_row

    arch, scratch = replace(weights.architecture.bare(), lora=weights.architecture.lora), os.getcwd()
    run = Execution(kernels=CPU_KERNELS, seq_length=min(_TOKENS, arch.positions))
    start_cpu()
    os.chdir(working_folder)
    try:
        forward = loaded_logits(arch, run, weights)
    finally:
        os.chdir(scratch)
    return np.array(forward(random_row(arch, run.seq_length)).asnumpy())
