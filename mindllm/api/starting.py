"""First steps: the recipes that come with the package, the demo, and their data, which is made on the spot."""

import json
import logging
import math
import os
import random
import re
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from mindllm import storage
from mindllm.api.inference import evaluate, predict
from mindllm.api.rehearsal import rehearse
from mindllm.api.reporting import write_report
from mindllm.api.training import show, train
from mindllm.compat import load_config
from mindllm.config import Config
from mindllm.config.loading import dump_values, read_with_bases
from mindllm.data.types import IGNORE
from mindllm.errors import UserError
from mindllm.result import Result

logger = logging.getLogger(__name__)


_PACKAGE = Path(__file__).parents[1]
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"  # in a checkout
_PROMPT = "A class definition"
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


def init(recipe: str | None = None, *, out: str | os.PathLike[str] | None = None) -> Result:
    """List the recipes, or write one to a new file that needs no other, with its sample data if it has any."""
    paths = {f"{path.parent.name}/{path.stem}": path for path in sorted(RECIPES.glob("*/*.yaml"))}
    if not paths:
        raise UserError(f"{RECIPES} holds no recipes. Install mindllm again, or copy the whole checkout.")
    if recipe is None:
        if out is not None:
            raise UserError(f"Name the recipe to write to {out}. `mindllm init` lists them.")
        recipes = {name: _heading(path).removeprefix("# ").split(". ")[0].rstrip(".") for name, path in paths.items()}
        lines = [f"{name:{max(map(len, recipes))}}  {text}" for name, text in recipes.items()]
        return Result("\n".join([*lines, "", "To write one out: mindllm init NAME"]), recipes=recipes)
    if (name := recipe.removeprefix("configs/").removesuffix(".yaml")) not in paths:
        nearest = "".join(f"Did you mean {match}? " for match in get_close_matches(name, paths, n=1, cutoff=0.4))
        raise UserError(f"There is no recipe {recipe!r}. {nearest}`mindllm init` lists them.")
    target = os.fspath(out or paths[name].name)
    storage.write_new(target, _standing_alone(paths[name]))
    written = [f"Wrote {path}" for path in (target, *write_missing(load_config(paths[name])))]
    return Result(
        "\n".join([*written, f"Edit {target}, then run: mindllm check --config {shlex.quote(target)}"]), out=target
    )


def quickstart(overrides: Sequence[str] = ()) -> Result:
    """Train a tokenizer and a small Baichuan2 under `output/`, sample from it, draw it and rehearse it on 4 cards."""
    recipe = RECIPES / "baichuan2" / "quickstart.yaml"
    config = load_config(recipe, overrides)
    write_missing(config)
    logger.info("[1/3] Training a tokenizer and a small Baichuan2 on Python's language reference")
    trained = train(recipe, overrides)
    logger.info("[2/3] Scoring the checkpoint, and sampling from it")
    loss, entropy = evaluate(recipe, overrides)["loss"], _unigram_entropy(recipe, overrides)
    sample = predict(recipe, overrides, prompts=[_PROMPT], max_new_tokens=40)["outputs"][0]["text"]
    report = write_report([config.output_dir], out=os.path.join(config.output_dir, "report.html"))
    logger.info("[3/3] Rehearsing the same job on four virtual cards")
    try:
        rehearsal = rehearse(recipe, ["parallel.dp=2", "parallel.mp=2", *overrides])
    except UserError as error:  # This machine cannot rehearse, which says nothing against the training.
        rehearsal = Result(f"There was no rehearsal: {error}")
    lines = [
        trained,
        f"The held-out loss is {loss:.3f}, {'below' if loss < entropy else 'NOT below'} the {entropy:.3f} of the best "
        "model that ignores context.",
        f"A sample: {_PROMPT}{sample}".rstrip(),
        "",
        rehearsal,
        "",
        report,
        "For a run of your own, `mindllm init` lists the recipes.",
    ]
    passed = loss < entropy and rehearsal.passed
    fields = {"checkpoint": trained["checkpoint"], "report": report["out"]}
    return Result("\n".join(map(str, lines)), passed=passed, eval_loss=loss, unigram_entropy=entropy, **fields)


def _heading(path: Path) -> str:
    return path.read_text("utf-8").partition("\n")[0]


def _standing_alone(path: Path) -> str:
    if len(read_with_bases(path)) == 1:
        return path.read_text("utf-8")
    return f"{_heading(path)}\n{dump_values(load_config(path).model_dump(mode='json', exclude_unset=True))}"


def _unigram_entropy(recipe: Path, overrides: Sequence[str]) -> float:
    """The best held-out loss of any model that ignores context."""
    rows = show(recipe, [*overrides, "data.train=[]"], rows=sys.maxsize)["rows"]  # with no others, the held-out rows
    counts = Counter(label for row in rows for label in row["labels"] if label != IGNORE)
    return -sum(count * math.log(count / counts.total()) for count in counts.values()) / counts.total()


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


def _pairs(count: int, cities: str, seed: str) -> _Records:
    """Every other request names no day, and the reply that invents one is rejected. For the rest, the opposite."""
    pairs = []
    for number, record in enumerate(_conversations(count, cities, seed)):
        prompt, chosen = (message["content"] for message in record["messages"])
        rejected = json.dumps(json.loads(chosen) | {"day": None})
        if number % 2:
            prompt, chosen, rejected = re.sub(r" (on|this) \w+day|On \w+day, ", "", prompt), rejected, chosen
        pairs.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return pairs


_FILES: dict[str, Callable[[], _Records]] = {
    "output/sample_text/train.jsonl": partial(_passages, held_out=False),
    "output/sample_text/held_out.jsonl": partial(_passages, held_out=True),
    "output/sample_conversations/train.jsonl": partial(_conversations, 160, _CITIES, seed="train"),
    "output/sample_conversations/held_out.jsonl": partial(_conversations, 16, _OTHER_CITIES, seed="held_out"),
    "output/sample_pairs/train.jsonl": partial(_pairs, 48, _CITIES, seed="pairs"),
    "output/sample_pairs/held_out.jsonl": partial(_pairs, 8, _OTHER_CITIES, seed="held_out"),
}
