"""One rank's copy of a model, which the graphs of evaluation and generation share, and the graphs of generation."""

from dataclasses import replace

import numpy as np
from mindspore import Tensor, ops

from mindllm import console
from mindllm.config.schema import Config
from mindllm.data import Batch, Dataset
from mindllm.inference.evaluation import Evaluator
from mindllm.inference.generation import Generator, Tokens
from mindllm.nn.decoder import CausalLM
from mindllm.objectives import TokenScores
from mindllm.runtime.context import BuildContext
from mindllm.runtime.parameters import assign, compile_graph
from mindllm.runtime.world import World
from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import DecoderSpec, decoder_spec
from mindllm.spec.params import TensorSource
from mindllm.tokenizers import Tokenizer


class InferenceEngine:
    def __init__(self, config: Config, arch: Architecture, world: World, source: TensorSource) -> None:
        self.world, self._config = world, config
        self._spec, self._ctx = decoder_spec(arch, config.train.freeze), world.build_context(config, arch)
        self._evaluator = Evaluator(self._spec, self._ctx, config, world)
        # Read once, after the first graph has compiled and so has cut the parameters to this rank's shapes.
        self._unread = self._ctx.weights(self._spec, source)

    def score(self, rows: Dataset, tokenizer: Tokenizer) -> dict[str, float]:
        scoring = self._evaluator.scoring(rows, tokenizer)
        assign(self._ctx.parameters, self._unread)
        return scoring()

    def logprobs(self, batch: Batch) -> np.ndarray:
        """Of each label, as [rows, seq], and 0 where there is none. Every rank passes and gets all the rows."""
        self._evaluator.cells(TokenScores(self._ctx.mesh.pp, ()))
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
        rope = self._spec.blocks[0].attention.rope
        unscaled = rope.positions if rope and rope.is_dynamic else context
        return Generator(graphs, slots, context, settings, self._config.seed, unscaled)


class NextLogits(CausalLM):
    """`Tokens` in, [batch, padded vocabulary] out, whole on every rank."""

    def __init__(self, spec: DecoderSpec, ctx: BuildContext) -> None:
        super().__init__(spec, ctx)
        self.pick = ctx.op(ops.Gather(), "tokens hidden, batch")

    def construct(self, input_ids: Tensor, position_ids: Tensor, last: Tensor, last_positions: Tensor) -> Tensor:
        return self.logits(self.pick(self.hidden_states(input_ids, position_ids, last_positions), last, 0))


class DecodeGraphs:
    """One graph for each width of input, all on the same weights and cache. Each is compiled when first needed."""

    def __init__(self, spec: DecoderSpec, ctx: BuildContext, batch_size: int, context: int) -> None:
        # Flash attention is called only as training calls it, with as many queries as keys.
        kernels = replace(ctx.kernels, flash_attention=False, varlen_attention=False)
        mesh = replace(ctx.mesh, sequence=False)
        ctx = replace(ctx, micro_batch_size=batch_size, cache_length=context, kernels=kernels, mesh=mesh)
        attentions = ((f"{prefix}attention.", block.attention) for prefix, block in spec.named_blocks)
        self._cache = [
            param for prefix, layer in attentions for param in layer.cache(prefix, mesh, batch_size, context)
        ]
        self._spec, self._ctx = spec, ctx.for_inference("decode").with_parameters(self._cache)
        self._cells: dict[int, NextLogits] = {}

    def cell(self, width: int) -> NextLogits:
        if width not in self._cells:
            self._cells[width] = NextLogits(self._spec, replace(self._ctx, seq_length=width))
            ids = np.zeros((1, self._ctx.batch_size * width), np.int32)
            compile_graph(self._cells[width], ids, ids, np.zeros(self._ctx.batch_size, np.int32), ids)
        return self._cells[width]

    def start(self) -> None:
        """Compiles, which cuts the parameters to this rank's shapes, and then gives the cache its memory."""
        self.cell(1)
        parameters = self._ctx.parameters
        assign(parameters, ((it.name, np.zeros(parameters[it.name].shape, np.float32)) for it in self._cache))

    def __call__(self, tokens: Tokens) -> np.ndarray:
        return self.cell(tokens.width)(*map(Tensor, tokens)).asnumpy()[:, : self._spec.embedding.vocab.size]
