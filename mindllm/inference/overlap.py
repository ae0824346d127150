"""ROUGE and BLEU of replies against references, in constant memory."""

import re

import numpy as np

from mindllm.errors import UserError

_ROUGES = ("rouge1", "rouge2", "rougeL")
_BLEU_ORDER = 4
_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"  # kana and Chinese characters
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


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
