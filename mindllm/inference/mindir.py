"""The forward graph with its weights, as MindIR."""

from dataclasses import replace
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindllm import console
from mindllm.checkpoint.export import filling
from mindllm.errors import RunError
from mindllm.nn.decoder import CausalLM
from mindllm.runtime.context import BuildContext
from mindllm.runtime.parameters import assign
from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import DecoderSpec, decoder_spec, parameter_count
from mindllm.spec.execution import DTYPE_BYTES, Execution
from mindllm.spec.params import TensorSource

_TOLERANCE = 1e-5  # of the largest logit


class Logits(CausalLM):
    """Token ids as [batch, seq] in, [batch, seq, vocabulary] out. Padding after a sequence's tokens changes nothing."""

    def __init__(self, spec: DecoderSpec, ctx: BuildContext) -> None:
        super().__init__(spec, ctx)
        self.shape = (ctx.batch_size, ctx.seq_length, -1)
        self.positions = Tensor(np.tile(np.arange(ctx.seq_length, dtype=np.int32), (1, ctx.batch_size)))
        self.one_segment = Tensor(np.ones((1, ctx.tokens), np.int32))

    def construct(self, input_ids: Tensor) -> Tensor:
        hidden_states = self.hidden_states(ops.reshape(input_ids, (1, -1)), self.positions, self.one_segment)
        return ops.reshape(self.logits(hidden_states), self.shape)


def loaded_logits(arch: Architecture, run: Execution, source: TensorSource) -> Logits:
    """On one device. No expert drops a token."""
    spec = decoder_spec(replace(arch, capacity_factor=max(arch.experts, 1)))
    kernels = replace(run.kernels, tiled_operands=False)  # a file would hold each tiled constant at its full size
    ctx = BuildContext.of(spec, replace(run, kernels=kernels)).for_inference()
    forward = Logits(spec, ctx)
    assign(ctx.parameters, ctx.weights(spec, source))
    return forward


def random_row(arch: Architecture, length: int) -> Tensor:
    return Tensor(np.random.default_rng(0).integers(arch.vocab, size=(1, length), dtype=np.int32))


def export_mindir(arch: Architecture, run: Execution, source: TensorSource, out: Path) -> Path:
    """Writes the graph for one row, loads it again and compares logits."""
    ids = random_row(arch, run.seq_length)
    with filling(out, parameter_count(arch) * DTYPE_BYTES[run.precision]):
        with console.phase(f"Writing {out}"):
            forward = loaded_logits(arch, run, source)
            expected = forward(ids).asnumpy()
            out.mkdir(parents=True, exist_ok=True)
            ms.export(forward, ids, file_name=str(out / "model"), file_format="MINDIR")
        [path] = out.glob("*.mindir")  # past 1 GB, MindSpore gives it another name and puts the weights in a folder
        with console.phase("Reading the export back"):
            difference = np.abs(nn.GraphCell(ms.load(str(path)))(ids).asnumpy() - expected).max()
        if not difference <= _TOLERANCE * np.abs(expected).max():
            raise RunError(f"The exported graph's logits differ from the model's by {difference:.3g}.")
    return path
