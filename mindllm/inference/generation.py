"""Greedy generation."""

from collections.abc import Container

import numpy as np
from mindspore import Tensor, ops

from mindllm.config.schema import Config
from mindllm.errors import UserError
from mindllm.families.architecture import Architecture
from mindllm.families.tensors import TensorSource
from mindllm.model.builder import Builder
from mindllm.model.decoder import Decoder
from mindllm.model.feed import working_weights
from mindllm.model.layers import Layer
from mindllm.model.parameters import assign, compile_graph
from mindllm.parallel.world import World

_LENGTH_STEP = 32  # rows are padded to a multiple of this, which the fused kernels prefer


class NextToken(Layer):
    """The most likely token after position `last` of one row."""

    def __init__(self, build: Builder) -> None:
        super().__init__()
        self.decoder = Decoder(build.for_inference())
        self.positions = Tensor(np.arange(build.length, dtype=np.int32)[None])
        self.one_segment = Tensor(np.ones((1, build.length), np.int32))

    def construct(self, row: Tensor, last: Tensor) -> Tensor:
        x = self.decoder.stream(row, self.positions, self.one_segment, self.one_segment)
        return ops.argmax(self.decoder.logits(ops.gather(x, last, 0)), 1)


def generate(
    config: Config,
    arch: Architecture,
    world: World,
    source: TensorSource,
    prompts: list[list[int]],
    max_new_tokens: int,
    stop_ids: Container[int],
) -> list[list[int]]:
    """The new tokens for each prompt, up to and including a stop token. One graph serves all prompts."""
    if world.size > 1:
        raise UserError("predict runs on one device; start it without msrun, and with dp, mp and pp at 1")
    for number, prompt in enumerate(prompts, 1):
        if not prompt or len(prompt) + max_new_tokens > arch.positions:
            raise UserError(
                f"prompt {number} has {len(prompt)} tokens; with {max_new_tokens} new ones, the model's "
                f"{arch.positions} positions leave room for 1 to {max(arch.positions - max_new_tokens, 0)}. "
                "Change the prompt, or lower --max-new-tokens"
            )
    needed = max(map(len, prompts)) + max_new_tokens
    length = min(-(-needed // _LENGTH_STEP) * _LENGTH_STEP, arch.positions)
    data = config.data.model_copy(update={"seq_length": length, "mask": "segments"})
    config = config.model_copy(update={"data": data, "train": config.train.model_copy(update={"micro_batch": 1})})
    build = Builder.create(config, arch, world)
    next_token = NextToken(build)
    compile_graph(next_token, np.zeros((1, length), np.int32), np.zeros(1, np.int32))
    assign(build.parameters, working_weights(config, arch, world, source))

    def reply(prompt: list[int]) -> list[int]:
        row = np.zeros((1, length), np.int32)  # what follows a position cannot change its logits
        row[0, : len(prompt)] = prompt
        for end in range(len(prompt), len(prompt) + max_new_tokens):
            row[0, end] = next_token(Tensor(row), Tensor(np.array([end - 1], np.int32))).asnumpy()[0]
            if int(row[0, end]) in stop_ids:
                return row[0, len(prompt) : end + 1].tolist()
        return row[0, len(prompt) : len(prompt) + max_new_tokens].tolist()

    return [reply(prompt) for prompt in prompts]
