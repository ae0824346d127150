"""The scores of all held-out sources, as `mindllm eval` gives them."""

import math
from collections.abc import Iterator
from typing import Any

from mindllm.inference.tasks.base import Scores
from mindllm.result import Result

_PHRASES = {
    "perplexity": "loss {loss:.4f}, perplexity {perplexity:.2f}, {tokens:,} tokens",
    "pairs": "DPO loss {loss:.4f}, margin {reward_margin:.4f}, accuracy {accuracy:.2%} on {pairs:,} pairs",
    "blanks": "accuracy {accuracy:.2%} on {blanks:,} blanks",
    "questions": "accuracy {accuracy:.2%} on {questions:,} questions",
    "answers": "it has no answers to score by. The model's are in {answers_file}",
    "bleu": "ROUGE-1 {rouge1:.2f}, ROUGE-2 {rouge2:.2f}, ROUGE-L {rougeL:.2f}, BLEU {bleu:.2f} on {replies:,} replies",
}


def evaluation_result(sources: dict[str, Scores], **fields: Any) -> Result:
    """With several sources, their cross-entropy and their accuracy on questions are also given for all together."""
    sources = {name: _with_perplexity(scores) for name, scores in sources.items()}
    total = next(iter(sources.values()))
    if len(sources) > 1:
        total = _with_perplexity(_mean([it for it in sources.values() if "perplexity" in it], "loss", "tokens"))
        total |= _mean(list(sources.values()), "accuracy", "questions")
    heading = "All sources" + " but the pairs" * any("pairs" in scores for scores in sources.values())
    shown = sources | {heading: total} if len(sources) > 1 and total else sources
    lines = (line for name, scores in shown.items() for line in _lines(name, scores | fields))
    return Result("\n".join(lines), **total, sources=sources, **fields)


def _lines(name: str, scores: Scores) -> Iterator[str]:
    yield f"{name}: " + "; ".join(phrase.format(**scores) for key, phrase in _PHRASES.items() if key in scores)
    for subject, own in scores.get("subjects", {}).items():
        yield from _lines(f"  {subject}", own)


def _mean(sources: list[Scores], value: str, count: str) -> Scores:
    counted = [scores for scores in sources if count in scores]
    total = sum(scores[count] for scores in counted)
    return {value: sum(scores[value] * scores[count] for scores in counted) / total, count: total} if total else {}


def _with_perplexity(scores: Scores) -> Scores:
    if "loss" not in scores or "pairs" in scores:  # whose loss is no cross-entropy
        return scores
    return scores | {"perplexity": math.inf if scores["loss"] > 700 else math.exp(scores["loss"])}
