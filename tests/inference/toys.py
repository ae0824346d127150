"""Toy models as generation and evaluation take them."""

import json
import subprocess
from dataclasses import replace
from functools import cache

from mindllm import runtime
from mindllm.config import Config
from mindllm.config.model import GenerationConfig
from mindllm.inference.engine import DecodeGraphs
from mindllm.inference.generation import Generator
from mindllm.rehearsal.interpreter import Interpreter
from mindllm.runtime.parameters import assign
from mindllm.spec.decoder import decoder_spec
from mindllm.spec.params import WEIGHTS
from tests.checkpoint.toys import REFERENCES, open_toy

ROWS = 2


def context_of(arch):
    return arch.positions if arch.position_scheme == "learned" else 48


@cache
def graphs_of(name, precision="fp32"):
    weights, config = open_toy(name), Config(device="cpu", train={"precision": precision})
    arch, world = replace(weights.architecture, dropout=0.5), runtime.start(config)
    ctx = world.build_context(config, arch)
    graphs = DecodeGraphs(decoder_spec(arch), ctx, ROWS, context_of(arch))
    graphs.start()
    assign(ctx.parameters, ctx.weights(decoder_spec(arch), weights))
    return graphs


def loaded_interpreter(config, weights, world):
    interpreter = Interpreter(world.rank, saturates=False)
    interpreter.parameters |= {
        shard.param.name: shard.read(weights, WEIGHTS) for shard in world.shards(config, weights.architecture)
    }
    return interpreter


def run_transformers(torch_python, task, model, **request):
    command = [torch_python, REFERENCES / "transformers_runs.py", task, model]
    return json.loads(subprocess.check_output(command, input=json.dumps(request), text=True))


def generator_on(next_logits, context, seed=0, **settings):
    return Generator(next_logits, ROWS, context, GenerationConfig(**{"max_new_tokens": 6} | settings), seed)
