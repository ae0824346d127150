"""The data of the recipes for a CPU. It is made on the spot, so that nothing is shipped or downloaded."""

import json
import os
import random
from collections.abc import Callable
from functools import partial
from typing import Any

from mindllm import storage
from mindllm.config import Config
from mindllm.errors import UserError

_Records = list[dict[str, Any]]

_PASSAGE_CHARACTERS = 1000
_HELD_OUT_EVERY = 12

# The held-out requests name other cities, so a model must learn the task and not the answers.
_CITIES = "Berlin Boston Cairo Chicago Delhi Dublin Geneva Lima London Madrid Moscow Paris Rome Seoul Tokyo Vienna"
_OTHER_CITIES = "Athens Beijing Denver Lisbon Oslo Prague Sydney Toronto"
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_NUMBERS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6}
_REQUESTS = (
    "Book {number} seats from {origin} to {goal} on {day}.",
    "We need {number} tickets to {goal} on {day}, leaving {origin}.",
    "On {day}, {number} of us travel from {origin} to {goal}.",
    "Can you get {number} people to {goal} from {origin} this {day}?",
)


def write_missing(config: Config) -> list[str]:
    """Write the sample files that `config` names, and return their paths. One that exists may be the user's by now."""
    named = (source.path for source in config.data.train + config.data.eval)
    missing = [path for path in named if path in _FILES and not os.path.lexists(path)]
    for path in missing:
        try:
            storage.write_text(storage.local_path(path), "".join(json.dumps(line) + "\n" for line in _FILES[path]()))
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}. Run this in a folder of your own.") from None
    return missing


def _passages(held_out: bool) -> _Records:
    """Python's language reference. Some topics contain others whole, so each paragraph is used only once."""
    from pydoc_data.topics import topics

    paragraphs = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    joined = [""]
    for paragraph in filter(None, paragraphs):
        if len(joined[-1]) >= _PASSAGE_CHARACTERS:
            joined.append("")
        joined[-1] += paragraph + "\n"
    return [{"text": text} for index, text in enumerate(joined) if (index % _HELD_OUT_EVERY == 0) == held_out]


def _conversations(count: int, cities: str, seed: str) -> _Records:
    """Requests for tickets, each answered by a JSON record."""
    draw, records = random.Random(seed), []
    for _ in range(count):
        (origin, goal), day, number = draw.sample(cities.split(), 2), draw.choice(_DAYS), draw.choice(list(_NUMBERS))
        request = draw.choice(_REQUESTS).format(origin=origin, goal=goal, day=day, number=number)
        reply = json.dumps({"from": origin, "to": goal, "day": day, "seats": _NUMBERS[number]})
        records.append({"messages": [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]})
    return records


_FILES: dict[str, Callable[[], _Records]] = {
    "output/sample_text/train.jsonl": partial(_passages, held_out=False),
    "output/sample_text/held_out.jsonl": partial(_passages, held_out=True),
    "output/sample_conversations/train.jsonl": partial(_conversations, 160, _CITIES, seed="train"),
    "output/sample_conversations/held_out.jsonl": partial(_conversations, 16, _OTHER_CITIES, seed="held_out"),
}
