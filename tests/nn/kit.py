"""Layers outside a graph, on fresh weights."""

import numpy as np
from mindspore import Tensor

from mindllm.checkpoint import InitialWeights
from mindllm.runtime import World
from mindllm.runtime.parameters import assign
from mindllm.runtime.setup import set_mode
from mindllm.spec.decoder import decoder_spec
from tests.jobs import toy


def toy_model(*settings):
    """A spec, and a context that holds its parameters."""
    config, arch = toy("train.mode=pynative train.global_batch=1 train.micro_batch=1", *settings)
    set_mode(config)
    ctx = World().build_context(config, arch)
    assign(ctx.parameters, ctx.weights(decoder_spec(arch), InitialWeights(arch, 0)))
    return decoder_spec(arch), ctx


def floats(values):
    return Tensor(np.array(values, np.float32))


def ids(values):
    return Tensor(np.array(values, np.int32))
