"""One rank's copy of a model, which the graphs of evaluation and generation share, and the graphs of generation."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindllm import console
from mindllm.config.schema import Config
from mindllm.data import Dataset
from mindllm.inference.evaluation import Evaluator
from mindllm.inference.generation import Generator, Prediction, Tokens
from mindllm.inference.tasks import ScoredRow, Scores
from mindllm.nn.decoder import CausalLM
from mindllm.objectives import TokenScores
from mindllm.runtime.context import BuildContext
from mindllm.runtime.parameters import assign, compile_graph
from mindllm.runtime.world import World
from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import DecoderSpec, decoder_spec
from mindllm.spec.params import TensorSource
from mindllm.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_KEYS_STEP = 32  # A CPU sets up its products anew for each length of the cache, so that grows in steps.


class InferenceEngine:
    def __init__(self, config: Config, arch: Architecture, world: World, source: TensorSource) -> None:
        self.world, self._config = world, config
        self._spec, self._ctx = decoder_spec(arch, config.train.freeze), world.build_context(config, arch)
        self._evaluator = Evaluator(self._spec, self._ctx, config, world)
        self.load(source)

    def load(self, source: TensorSource) -> None:
        """The weights are read once a graph has compiled, and so has cut the parameters to this rank's shapes."""
        self._unread = self._ctx.weights(self._spec, source)

    def row_scores(self, rows: Dataset, first: int = 0, *, with_gaps: bool = False) -> Iterator[ScoredRow]:
        return self._evaluator.row_scores(rows, first, self._ready(TokenScores(self._ctx.mesh.pp, (), with_gaps)))

    def score(self, rows: Dataset, tokenizer: Tokenizer) -> Scores:
        scoring = self._evaluator.scoring(rows, tokenizer)
        assign(self._ctx.parameters, self._unread)
        return scoring()

    def generator(self, prompts: int, context: int) -> Generator:
        """For about this many prompts, each of which fits `context` with its reply."""
        settings = self._config.generation
        slots = min(prompts, settings.batch)
        if self.world.chip and not self._ctx.kernels.flash_decoding:
            logger.info(
                "Decoding with plain attention, which reads the whole cache. The fused kernels need flash attention, "
                "and take no ALiBi, sliding window or latent attention."
            )
        graphs = DecodeGraphs(self._spec, self._ctx, slots, context)
        with console.phase("Compiling and loading weights"):
            graphs.start()
            assign(self._ctx.parameters, self._unread)
        rope = self._spec.blocks[0].attention.rope
        original_positions = rope.positions if rope and rope.is_dynamic else context
        return Generator(graphs, slots, context, settings, self._config.seed, original_positions)

    def _ready(self, objective: TokenScores) -> TokenScores:
        self._evaluator.cells(objective)
        assign(self._ctx.parameters, self._unread)
        return objective


class NextToken(CausalLM):
    """For each row, on every rank: the likeliest token, the sum of the logits, and the logits themselves."""

    def __init__(self, spec: DecoderSpec, ctx: BuildContext) -> None:
        super().__init__(spec, ctx)
        self.pick = ctx.op(ops.Gather(), "tokens hidden, batch")
        self.gather = ctx.move("batch vocab -> batch all_vocab")
        self.largest, self.sum = (ctx.op(op, "batch all_vocab") for op in (ops.ArgMaxWithValue(1), ops.ReduceSum()))

    def construct(
        self, input_ids: Tensor, position_ids: Tensor, last: Tensor, ends: Tensor, slots: Tensor, filled: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        hidden_states = self.hidden_states(input_ids, position_ids, (ends, slots, filled))
        logits = self.gather(self.logits(self.pick(hidden_states, last, 0)))
        return self.largest(logits)[0], self.sum(logits, 1), logits


class DecodeGraphs:
    """One graph for each shape of input, all on the same weights and cache. Each is compiled when first needed."""

    def __init__(self, spec: DecoderSpec, ctx: BuildContext, slots: int, context: int) -> None:
        mesh = replace(ctx.mesh, sequence=False)
        ctx = replace(ctx, cache_length=context, mesh=mesh)
        attentions = ((f"{prefix}attention.", block.attention) for prefix, block in spec.named_blocks)
        length = context + ctx.kernels.cut_cache  # A slice that leaves out nothing takes a CPU 70 times as long.
        self._cache = [param for prefix, layer in attentions for param in layer.cache(prefix, mesh, slots, length)]
        self._spec, self._ctx, self._slots = spec, ctx.for_inference("decode").with_parameters(self._cache), slots
        self._cells: dict[tuple[int, int], NextToken] = {}

    def cell(self, rows: int, width: int) -> NextToken:
        if (rows, width) not in self._cells:
            cell = NextToken(self._spec, replace(self._ctx, micro_batch_size=rows, seq_length=width))
            ids, each = np.zeros((1, rows * width), np.int32), np.zeros(rows, np.int32)
            inputs = list(map(Tensor, self.inputs(Tokens(ids, ids, each, ids, each, each + width))))
            if self._ctx.kernels.cut_cache:
                inputs[-1] = Tensor(shape=(1, 1, 1, None), dtype=ms.float32)
                cell.set_inputs(*inputs)
            compile_graph(cell, *inputs)
            self._cells[rows, width] = cell
        return self._cells[rows, width]

    def inputs(self, tokens: Tokens) -> tuple[np.ndarray, ...]:
        """In place of the lengths, plain attention takes the positions of the keys that it is to look at."""
        kernels, context = self._ctx.kernels, self._ctx.cache_length
        if kernels.flash_decoding:
            return *tokens[:-1], tokens.lengths.astype(np.int64)
        seen = -(-tokens.lengths.max() // _KEYS_STEP) * _KEYS_STEP if kernels.cut_cache else context
        return *tokens[:-1], np.arange(min(seen, context), dtype=np.float32).reshape(1, 1, 1, -1)

    def start(self) -> None:
        """Compiles, which cuts the parameters to this rank's shapes, and then gives the cache its memory."""
        self.cell(self._slots, 1)
        parameters = self._ctx.parameters
        assign(parameters, ((it.name, np.zeros(parameters[it.name].shape, np.float32)) for it in self._cache))

    def __call__(self, tokens: Tokens) -> Prediction:
        best, sums, logits = self.cell(len(tokens.slots), tokens.width)(*map(Tensor, self.inputs(tokens)))
        vocab = self._spec.embedding.vocab.size
        return Prediction(best.asnumpy(), np.isfinite(sums.asnumpy()), cache(lambda: logits.asnumpy()[:, :vocab]))
