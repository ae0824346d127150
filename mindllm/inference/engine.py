"""One rank's copy of a model, which the graphs of evaluation and generation share."""

import numpy as np

from mindllm import console
from mindllm.config.schema import Config
from mindllm.data import Batch, Dataset
from mindllm.inference.evaluation import Evaluator
from mindllm.inference.generation import Generator
from mindllm.inference.next_token import DecodeGraphs
from mindllm.objectives import TokenScores
from mindllm.runtime.parameters import assign
from mindllm.runtime.world import World
from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import decoder_spec
from mindllm.spec.params import TensorSource
from mindllm.tokenizers import Tokenizer


class InferenceEngine:
    def __init__(self, config: Config, arch: Architecture, world: World, source: TensorSource) -> None:
        self.world, self._config = world, config
        self._spec, self._ctx = decoder_spec(arch), world.build_context(config, arch)
        self._evaluator = Evaluator(self._spec, self._ctx, config, world)
        # Read once, after the first graph has compiled and so has cut the parameters to this rank's shapes.
        self._unread = self._ctx.weights(self._spec, source)

    def score(self, rows: Dataset, tokenizer: Tokenizer) -> dict[str, float]:
        scoring = self._evaluator.scoring(rows, tokenizer)
        assign(self._ctx.parameters, self._unread)
        return scoring()

    def logprobs(self, batch: Batch) -> np.ndarray:
        """Of each label, as [rows, seq], and 0 where there is none. Every rank passes and gets all the rows."""
        self._evaluator.cell(TokenScores(self._ctx.mesh.pp, ()))
        assign(self._ctx.parameters, self._unread)
        return -self._evaluator.token_scores(batch)[..., 0]

    def generator(self, prompts: int, context: int) -> Generator:
        """For about this many prompts, each of which fits `context` with its reply."""
        settings = self._config.generation
        slots = min(prompts, settings.batch)
        graphs = DecodeGraphs(self._spec, self._ctx, slots, context)
        with console.phase("Compiling and loading weights"):
            graphs.start()
            assign(self._ctx.parameters, self._unread)
        return Generator(graphs, slots, context, settings, self._config.seed)
