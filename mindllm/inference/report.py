"""The scores of each held-out source, as `eval` reports them."""

import math
from typing import Any

from mindllm.result import Result

Scores = dict[str, float]

_PHRASES = {
    "loss": "loss {loss:.4f}, perplexity {perplexity:.2f}, {tokens:,} tokens",
    "accuracy": "accuracy {accuracy:.2%} on {blanks:,} blanks",
    "bleu": "ROUGE-1 {rouge1:.2f}, ROUGE-2 {rouge2:.2f}, ROUGE-L {rougeL:.2f}, BLEU {bleu:.2f} on {replies:,} replies",
}


def evaluation_result(sources: dict[str, Scores], **fields: Any) -> Result:
    """Each source has at least `loss` and `tokens`, which are also given for all together."""
    tokens = sum(scores["tokens"] for scores in sources.values())
    loss = sum(scores["loss"] * scores["tokens"] for scores in sources.values()) / tokens
    sources = {name: _with_perplexity(scores) for name, scores in sources.items()}
    total = _with_perplexity({"loss": loss, "tokens": tokens}) if len(sources) > 1 else next(iter(sources.values()))
    shown = sources | {"All sources": total} if len(sources) > 1 else sources
    lines = [
        f"{name}: " + "; ".join(phrase.format(**scores) for key, phrase in _PHRASES.items() if key in scores)
        for name, scores in shown.items()
    ]
    return Result("\n".join(lines), **total, sources=sources, **fields)


def _with_perplexity(scores: Scores) -> Scores:
    return scores | {"perplexity": math.inf if scores["loss"] > 700 else math.exp(scores["loss"])}
