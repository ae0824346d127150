"""MindSpore's switches for overlapping communication with computation. They reorder a graph, and MC2 fuses in it."""

import json
import tempfile
from pathlib import Path

from mindllm.config.schema import Config
from mindllm.spec.execution import Execution

_FORWARD_AND_BACKWARD = 3


def configure_overlap(config: Config) -> None:
    """Sharded weights are gathered in the order of their use, ahead of the forward pass."""
    import mindspore as ms

    level = _FORWARD_AND_BACKWARD if config.ascend.mc2 else 0
    _switch(computation_allgather_overlap=True, computation_communication_fusion_level=level)
    if config.shards_accumulators:
        # The default order waits for no reduction until it must, and so holds a whole model's gradients in fp32.
        ms.set_context(exec_order="dfs")


def overlap_backward_pass(run: Execution, has_tied_replica: bool) -> None:
    """Each switch is off where it would make a cycle of the graph, and where no virtual card can show that it won't."""
    import mindspore as ms

    is_unfused = ms.get_context("jit_level") == "O0"
    is_last_empty = run.has_accumulators and run.micro_batches == 1  # as `AccumulatingOnce` makes it
    _switch(
        grad_matmul_communication_overlap=run.kernels.overlap_wgrad,
        # Gradients are reduced during the last micro-batch. But the sum over a tied table's replicas waits for them.
        grad_computation_allreduce_overlap=is_unfused and not (has_tied_replica or is_last_empty),
    )


def _switch(**switches: bool | int) -> None:
    import mindspore as ms

    with tempfile.TemporaryDirectory(prefix="mindllm-") as folder:  # MindSpore takes them only from a file.
        path = Path(folder, "parallel_speed_up.json")
        path.write_text(json.dumps(switches))
        ms.set_context(ascend_config={"parallel_speed_up_json_path": str(path)})
