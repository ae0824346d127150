"""lm-evaluation-harness, with our models as `mindllm`. Import this module, or run it in place of `lm_eval`."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mindllm.api.inference import engine_of, inference_job, prompter_of
from mindllm.api.job import ConfigSource
from mindllm.config.model import GenerationConfig
from mindllm.config.section import changed
from mindllm.data.preparation.stored import InMemory
from mindllm.data.types import IGNORE, Origin, Report, Sample
from mindllm.errors import UserError, listed
from mindllm.inference.generation import Generator, SamplingParams
from mindllm.inference.prompts import check_generation_layout
from mindllm.inference.replies import Reply
from mindllm.inference.sampling import SAMPLING_KEYS
from mindllm.spec.decoder import decoder_spec

try:
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise ImportError("mindllm.harness needs lm-evaluation-harness: pip install 'mindllm[harness]'.") from error

logger = logging.getLogger("mindllm.harness")  # under `python -m` too

_APART = ("data.packing=true", "data.reset_attention_mask=true", "data.reset_position_ids=true")


@register_model("mindllm")
class _Adapter(TemplateLM):
    """`data.seq_length` is the harness's `max_length`. The config also decides the device and the batch."""

    def __init__(self, config: ConfigSource, **overrides: Any) -> None:
        super().__init__()
        settings = {
            key: value for key, value in overrides.items() if key not in ("device", "batch_size", "max_batch_size")
        }
        self._job = job = inference_job(config, [*(f"{key}={value}" for key, value in settings.items()), *_APART])
        model = job.open_newest()
        self._prompter, self._engine = prompter_of(job, model, chat=False), engine_of(job, model)
        self._tokenizer, self.max_length = model.tokenizer, min(job.config.data.seq_length, model.architecture.context)
        can_pack = not decoder_spec(model.architecture).depends_on_packing(self.max_length)
        self._data = changed(job.config.data, packing=can_pack)

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.end_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self._tokenizer.start_id is None else self._tokenizer.start_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids, start = self._tokenizer.encode_special(string), self._tokenizer.opening_id
        return ids if add_special_tokens is False or start is None or ids[:1] == [start] else [start, *ids]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        samples, results = [], [(0.0, True)] * len(requests)
        for number, (_key, context, continuation) in enumerate(requests):
            if len(continuation) > self.max_length:
                raise UserError(f"A continuation has {len(continuation)} tokens. Raise data.seq_length to that.")
            ids = np.array((context or [self.prefix_token_id]) + continuation, np.int32)[-self.max_length - 1 :]
            labels = np.where(np.arange(len(ids)) < len(ids) - len(continuation), IGNORE, ids)
            samples += [Sample(ids[:-1], labels, Origin(0, number))] * bool(continuation)
        self._warn_of_cuts([len(context + continuation) - 1 - self.max_length for _, context, continuation in requests])
        if samples:
            rows = InMemory(samples, self._data, Report(), [], self._tokenizer.pad_id)
            for row, sums in self._engine.row_scores(rows, with_gaps=True):
                for origin, (loss, gap) in zip(row.origins, sums.tolist(), strict=True):
                    results[origin.record] = (-loss, gap == 0)
        for (key, *_ids), result in zip(requests, results, strict=True):
            if key:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for number, request in enumerate(requests):
            ids = self.tok_encode(*request.args)
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1):
                owners.append(number)
                context, continuation = make_disjoint_window(window)
                windows.append((None, context, continuation))
        logprobs = [logprob for logprob, _ in self._loglikelihood_tokens(windows)]
        return np.bincount(np.array(owners, int), logprobs, len(requests)).tolist()

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        check_generation_layout(self._job.config.parallel)
        asked, replies, excesses = [], [], []
        for context, given in (request.args for request in requests):
            options = dict(normalize_gen_kwargs(given))
            stops, new_tokens, _ = (options.pop(key) for key in ("until", "max_gen_toks", "do_sample"))
            if unknown := sorted(options.keys() - SAMPLING_KEYS):
                raise UserError(f"The task's generation_kwargs have {listed(unknown)}, which mindllm does not offer.")
            if (room := self.max_length - new_tokens) < 1:
                raise UserError(f"The task asks for {new_tokens} new tokens. Raise data.seq_length above that.")
            settings = GenerationConfig(**{"temperature": 0, "max_new_tokens": new_tokens} | options)
            ids = self.tok_encode(context) or [self.prefix_token_id]
            asked.append((ids[-room:], SamplingParams(settings, self._prompter.stop_ids)))
            replies.append(Reply(self._prompter.decode, list(filter(None, stops))))
            excesses.append(len(ids) - room)
        self._warn_of_cuts(excesses)
        for index, event in self._generator.run(asked):
            replies[index].add(event.token, event.finished)
            if replies[index].is_stopped and not event.finished:
                self._generator.cancel(event.slot)
        return [reply.text for reply in replies]

    @cached_property
    def _generator(self) -> Generator:
        return self._engine.generator(self._job.config.generation.batch, self.max_length)

    def _warn_of_cuts(self, excesses: Sequence[int]) -> None:
        if count := sum(excess > 0 for excess in excesses):
            message = "%d requests lose up to %d tokens at their start, to fit %d. Raise data.seq_length."
            logger.warning(message, count, max(excesses), self.max_length)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
