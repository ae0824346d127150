"""Generation against the replies of held-out conversations: ROUGE and BLEU, in constant memory."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import IO, NamedTuple

import numpy as np

from mindllm import console
from mindllm.data import Dataset
from mindllm.data.types import IGNORE, SIDES
from mindllm.errors import UserError
from mindllm.inference.generation import Generator
from mindllm.inference.prompts import Prompter

_ROUGES = ("rouge1", "rouge2", "rougeL")
_BLEU_ORDER = 4
_PROMPTS_A_SLOT = 32  # held at a time, so that a slot seldom waits for the longest reply
_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"  # kana and Chinese characters
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
PREDICTIONS = "predictions.jsonl"


class _Words:
    """rouge-score's own tokenizer keeps only ASCII, and so gives all Chinese text a score of 0."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(text.lower())


class Overlap:
    """Each Chinese character counts as a word."""

    def __init__(self) -> None:
        try:
            from rouge_score.rouge_scorer import RougeScorer
            from sacrebleu.metrics.bleu import BLEU
        except ImportError as error:
            raise UserError(f"ROUGE and BLEU need {error.name}. Run: pip install rouge-score sacrebleu") from error
        self._rouge, self._bleu = RougeScorer(_ROUGES, tokenizer=_Words()), BLEU(tokenize="zh")
        self._pairs, self._rouge_sums = 0, np.zeros(len(_ROUGES))
        self._ngrams, self._lengths = np.zeros((2, _BLEU_ORDER), int), np.zeros(2, int)

    def add(self, reply: str, reference: str) -> None:
        rouge, bleu = self._rouge.score(reference, reply), self._bleu.corpus_score([reply], [[reference]])
        self._pairs += 1
        self._rouge_sums += [rouge[kind].fmeasure for kind in _ROUGES]
        self._ngrams += [bleu.counts, bleu.totals]
        self._lengths += [bleu.sys_len, bleu.ref_len]

    def scores(self) -> dict[str, float]:
        """From 0 to 100: the mean F-measure of each ROUGE, and the BLEU of the whole corpus."""
        (matches, totals), (length, reference_length) = self._ngrams.tolist(), self._lengths.tolist()
        bleu = self._bleu.compute_bleu(matches, totals, length, reference_length, self._bleu.smooth_method)
        rouges = (100 * self._rouge_sums / self._pairs).tolist()
        return {**dict(zip(_ROUGES, rouges, strict=True)), "bleu": bleu.score, "replies": self._pairs}


class Pair(NamedTuple):
    prompt: list[int]
    reference: list[int]
    file: str
    record: int


def pairs(rows: Dataset) -> Iterator[Pair]:
    """For each sample, its last run of targets and all that precedes it."""
    for row in map(rows.__getitem__, range(len(rows))):
        ends = row.lengths.cumsum()[:-1]
        for tokens, labels, origin in zip(
            np.split(row.tokens, ends), np.split(row.labels, ends), row.origins, strict=True
        ):
            edges = np.flatnonzero(np.diff(labels != IGNORE, prepend=False, append=False))
            if len(edges) and not (row.has_pairs and SIDES[origin.candidate] == "rejected"):
                start, end = edges[-2:]
                yield Pair(
                    tokens[: start + 1].tolist(), labels[start:end].tolist(), rows.files[origin.file], origin.record
                )


class GenerationEval:
    """Checks the sources when it is made, so that a mistake does not wait for the model."""

    def __init__(self, sources: Mapping[str, Dataset], prompter: Prompter) -> None:
        self._sources, self._prompter = sources, prompter
        self._overlaps = {name: Overlap() for name in sources}
        self.count = self.context = 0
        for name, rows in sources.items():
            longest = 0
            for pair in pairs(rows):
                context = prompter.context(len(pair.prompt), f"{pair.file}, record {pair.record}: the prompt")
                self.count, self.context = self.count + 1, max(self.context, context)
                longest = max(longest, len(pair.prompt))
            if longest <= 1:
                raise UserError(
                    f"{name} has no prompts to generate from. --generate takes instructions or conversations."
                )

    def score(self, generator: Generator, out: IO[bytes]) -> dict[str, dict[str, float]]:
        """ROUGE and BLEU for each source. `out` gets a line of JSON for each reply."""
        prompter = self._prompter
        with console.progress("Generating", self.count) as advance:
            for name, rows in self._sources.items():
                remaining = pairs(rows)
                while batch := list(itertools.islice(remaining, _PROMPTS_A_SLOT * generator.slots)):
                    replies = generator.replies([pair.prompt for pair in batch], prompter.stop_ids)
                    for pair, reply in zip(batch, replies, strict=True):
                        texts = {"preds": prompter.decode(reply), "tgts": prompter.decode(pair.reference)}
                        self._overlaps[name].add(texts["preds"], texts["tgts"])
                        line = {"file": pair.file, "record": pair.record, **texts}
                        out.write(json.dumps(line, ensure_ascii=False).encode() + b"\n")
                    advance(len(batch))
        return {name: overlap.scores() for name, overlap in self._overlaps.items()}
