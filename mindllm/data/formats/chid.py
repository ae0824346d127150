"""ChID, the Chinese idiom cloze, as CPM lays it out."""

import functools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from mindllm import storage
from mindllm.data.formats.fields import BadRecord
from mindllm.data.formats.schemas import Cloze
from mindllm.data.sources import stem
from mindllm.data.types import IGNORE, Origin, Sample
from mindllm.errors import UserError
from mindllm.tokenizers import Tokenizer

MAX_BLANKS = 100  # in a passage; each makes a sample of all of it
_BLANK = re.compile(r"#idiom(\d{1,18})#")


def answer_ids(tokenizer: Tokenizer) -> list[int]:
    """The token that stands for each of the ten options."""
    return [tokenizer.encode(f"选项{option}")[-1] for option in range(10)]


def fine_tuning_samples(cloze: Cloze, path: Path, tokenizer: Tokenizer, origin: Origin) -> Iterator[Sample]:
    """For each blank: the passage, the options, and the number of the right one as the only target."""
    mask, separator = tokenizer.token_id("<mask>"), tokenizer.token_id("<sep>")
    if mask is None or separator is None:
        raise UserError(f"{path}: ChID's fine-tuning rows need <mask> and <sep>. Set tokenizer.path to CPM's model.")
    encode = tokenizer.encode
    options = [
        id_ for k, idiom in enumerate(cloze.candidates) for id_ in (*encode(f"选项{k}:"), *encode(idiom), separator)
    ]
    for before, after, question, answer in _blanks(cloze, path):
        passage = [*encode("上下文:"), *encode(before.strip()), mask, *encode(after.strip()), tokenizer.end_id]
        tokens = np.array([*passage, *options, mask, *encode("答案是:")], np.int32)
        labels = np.array([IGNORE] * len(tokens) + [answer_ids(tokenizer)[answer]], np.int32)
        yield Sample(tokens, labels, origin._replace(question=question, answer=answer))


def zero_shot_samples(cloze: Cloze, path: Path, tokenizer: Tokenizer, origin: Origin) -> Iterator[Sample]:
    """For each blank and candidate: the passage with that idiom filled in, every token a target."""
    for before, after, question, answer in _blanks(cloze, path):
        for candidate, idiom in enumerate(cloze.candidates):
            ids = tokenizer.encode(before + idiom + after)
            labels = np.array([IGNORE, *[*ids, tokenizer.end_id][1:]], np.int32)
            choice = origin._replace(question=question, candidate=candidate, answer=answer)
            yield Sample(np.array(ids, np.int32), labels, choice)


def answers_file(path: Path) -> Path | None:
    names = (f"{stem(path)}_answer{ending}" for ending in (".json", ".csv"))
    return next(filter(Path.is_file, map(path.with_name, names)), None)


def _blanks(cloze: Cloze, path: Path) -> Iterator[tuple[str, str, int, int]]:
    """The text on each side of every blank, without the other blanks; its number; and its answer."""
    file = answers_file(path)
    if file is None:
        raise UserError(f"{path} is ChID data, and needs {path.stem}_answer.json or {path.stem}_answer.csv beside it.")
    answers = _answers(file, file.stat().st_mtime_ns)
    for passage in cloze.passages:
        if len(blanks := list(_BLANK.finditer(passage))) > MAX_BLANKS:
            raise BadRecord(f"a passage has {len(blanks):,} blanks, and the limit is {MAX_BLANKS}")
        for blank in blanks:
            answer = str(answers.get(blank[0]))
            if not (answer.isdecimal() and len(answer) < 10 and int(answer) < len(cloze.candidates)):
                raise BadRecord(f"{file.name} has no answer from 0 to {len(cloze.candidates) - 1} for {blank[0]}")
            before, after = passage[: blank.start()], passage[blank.end() :]
            yield _BLANK.sub("", before), _BLANK.sub("", after), int(blank[1]), int(answer)


@functools.lru_cache(maxsize=1)
def _answers(file: Path, version: int) -> Mapping[str, object]:
    if file.suffix == ".json":
        return storage.read_json(file)
    return dict(re.findall(r'(#idiom\d+#)"?\s*[,;\t]\s*"?(\d+)', file.read_text("utf-8", "replace").replace("\0", "")))
