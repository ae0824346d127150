"""MindSpore's switches for overlapping communication with computation. They reorder a graph, and MC2 fuses in it."""

import json
import tempfile
from pathlib import Path

from mindllm.config.schema import Config
from mindllm.spec.execution import Kernels

_FORWARD_AND_BACKWARD = 3


def configure_overlap(config: Config) -> None:
    _switch(
        # Sharded weights are gathered in the order of their use, ahead of the forward pass.
        computation_allgather_overlap=True,
        # The accumulated gradients are reduced during the last micro-batch's backward pass.
        grad_computation_allreduce_overlap=True,
        computation_communication_fusion_level=_FORWARD_AND_BACKWARD if config.ascend.mc2 else 0,
    )


def overlap_weight_gradients(kernels: Kernels) -> None:
    """Has a weight's gradient multiplied while a collective of the backward pass runs.

    MindSpore would take the keys of plain attention for a weight too, and make a cycle of the graph.
    """
    _switch(grad_matmul_communication_overlap=kernels.flash_attention)


def _switch(**switches: bool | int) -> None:
    import mindspore as ms

    with tempfile.TemporaryDirectory(prefix="mindllm-") as folder:  # MindSpore takes them only from a file.
        path = Path(folder, "parallel_speed_up.json")
        path.write_text(json.dumps(switches))
        ms.set_context(ascend_config={"parallel_speed_up_json_path": str(path)})
