"""Where a process stands in its job."""

import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from mindllm import host
from mindllm.config.schema import Config
from mindllm.mesh import Mesh
from mindllm.planning.chips import Chip
from mindllm.planning.kernels import execution
from mindllm.planning.search import with_loss_chunks
from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import decoder_spec
from mindllm.spec.placement import Shard, shards

if TYPE_CHECKING:
    from mindllm.runtime.context import BuildContext


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    dp_rank: int = 0
    chip: Chip | None = None  # None on CPU
    saturates: bool = False  # overflow gives the largest finite number, so only the status register shows it

    @property
    def device(self) -> Literal["cpu", "ascend"]:
        return "ascend" if self.chip else "cpu"

    @property
    def holds_shards(self) -> bool:
        """Whether the ranks share out one model. On CPU, each rank has a whole one, for its share of the batch."""
        return self.chip is not None and self.size > 1

    def mesh(self, config: Config) -> Mesh:
        """What this rank's graph is split over."""
        return Mesh.of(config.parallel) if self.holds_shards else Mesh()

    def shards(self, config: Config, arch: Architecture) -> list[Shard]:
        return shards(decoder_spec(arch, config.train.freeze), self.mesh(config), self._mesh_rank)

    def context_type(self) -> type["BuildContext"]:
        from mindllm.runtime.context import BuildContext
        from mindllm.runtime.partitioner import PartitionerContext

        return PartitionerContext if self.holds_shards else BuildContext

    def build_context(self, config: Config, arch: Architecture) -> "BuildContext":
        """What this rank's cells are built from, with the model's parameters."""
        run = execution(with_loss_chunks(config, arch, self.chip), arch, self.chip)
        run = run if self.holds_shards else replace(run, mesh=Mesh())
        place = {"rank": self._mesh_rank, "workers": self.size // run.mesh.size}
        return self.context_type().of(decoder_spec(arch, config.train.freeze), run, seed=config.seed, **place)

    @property
    def _mesh_rank(self) -> int:
        return self.rank if self.holds_shards else 0

    def sum(self, value: float) -> float:
        """The sum of `value` over all ranks, each of which must call this."""
        return float(self.sum_array(np.array([value]))[0])

    def sum_array(self, values: np.ndarray) -> np.ndarray:
        if self.size == 1:
            return values
        from mindspore import Tensor, ops

        return ops.AllReduce()(Tensor(values.astype(np.float32))).asnumpy()

    def barrier(self) -> None:
        self.sum(0.0)

    def time_matmul(self, size: int, seconds: float) -> float:
        """The time of one square product on this rank's device alone, averaged over about `seconds`."""
        import mindspore as ms

        matrix = ms.Tensor(np.ones((size, size), np.float16 if self.chip else np.float32))
        ends: list[float] = []
        while len(ends) < 2 or ends[-1] - ends[0] < seconds:  # The first also copies the matrix.
            product = ms.ops.MatMul()(matrix, matrix)
            (ms.runtime.synchronize if self.chip else product.asnumpy)()  # A CPU has no stream to wait for.
            ends.append(time.perf_counter())
        return (ends[-1] - ends[0]) / (len(ends) - 1)

    def peak_memory(self) -> int:
        """The most bytes held so far: on the card, or by this process on CPU."""
        if self.chip:
            from mindspore import runtime

            return int(runtime.max_memory_allocated())
        return host.peak_memory()
