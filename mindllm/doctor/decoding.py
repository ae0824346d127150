"""The trial of the fused kernels for decoding, against plain attention on the same card."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mindllm.checkpoint import InitialWeights
from mindllm.config import Config
from mindllm.config.model import GenerationConfig, ModelConfig
from mindllm.config.section import changed
from mindllm.families import resolve_architecture
from mindllm.inference.engine import InferenceEngine
from mindllm.inference.generation import SamplingParams
from mindllm.rehearsal.comparison import BOUNDS
from mindllm.result import Finding
from mindllm.runtime.world import World

_MODEL = ModelConfig(family="llama", layers=2, hidden=64, heads=4, kv_heads=2, ffn=96, vocab=64)
_LENGTHS = (68, 3)  # two chunks of a prompt and then single tokens, beside a slot that is nearly empty


def try_decoding(config: Config, world: World) -> Iterator[Finding]:
    fused, plain = (
        _logprobs(changed(config, ascend={"fused": {"flash_attention": it}}), world) for it in (True, False)
    )
    error = float(np.abs(fused - plain).max() / np.ptp(plain))
    bound = BOUNDS[config.train.precision][0]
    detail = f"the log-probabilities differ by {error:.1e} of their range (bound {bound:g})"
    yield Finding.judged("the kernels for decoding against their composition", error <= bound, detail)


def _logprobs(config: Config, world: World) -> np.ndarray:
    """Of every token, after each prompt."""
    arch = replace(resolve_architecture(_MODEL), init_std=0.1)  # so that attention matters
    generator = InferenceEngine(config, arch, world, InitialWeights(arch, config.seed)).generator(len(_LENGTHS), 96)
    params = SamplingParams(GenerationConfig(max_new_tokens=1), (), top_logprobs=arch.vocab)
    prompts = [np.random.default_rng(length).integers(arch.vocab, size=length).tolist() for length in _LENGTHS]
    found = np.zeros((len(prompts), arch.vocab))
    for index, event in generator.run((prompt, params) for prompt in prompts):
        for token, logprob in event.logprobs.top if event.logprobs else ():
            found[index, token] = logprob
    return found
