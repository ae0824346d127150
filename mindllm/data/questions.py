"""Multiple-choice benchmarks as MMLU, C-Eval and CMMLU publish them: a file for each subject and split.

They are small, and their rows depend on the shots, so they are laid out in memory and never stored.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mindllm import storage
from mindllm.config.data import DataConfig
from mindllm.data.formats.schemas import LETTERS, Question
from mindllm.data.preparation import reading
from mindllm.data.preparation.stored import InMemory
from mindllm.data.sources import Located, stem
from mindllm.data.types import IGNORE, Origin, Report, Sample
from mindllm.errors import UserError, listed
from mindllm.tokenizers import Tokenizer

_SPLIT = "(?P<split>dev|val|valid|validation|test)"
_FILE_NAME = re.compile(rf"(?:(?P<subject>.+)[_-])?{_SPLIT}(?:-\d+-of-\d+)?", re.IGNORECASE)
_HAN = re.compile("[\u4e00-\u9fff]")
# The heading, and what asks for the answer. The English ones are MMLU's own.
_ENGLISH = "The following are multiple choice questions (with answers) about {}.\n\n", "Answer:"
_CHINESE = "以下是关于{}的单项选择题，请选出其中的正确答案。\n\n", "答案："


class Questions(InMemory):
    """Each origin's `question` indexes `questions`. A sample's one target is the letter of its answer, or else A."""

    def __init__(self, source: Located, data: DataConfig, tokenizer: Tokenizer) -> None:
        report = Report()
        _require_one_split(source)
        asked = list(_read(source, data, report))
        self.questions = [question for _, _, question in asked]
        self.has_answers = any(question.answer >= 0 for question in self.questions)
        if self.has_answers and (open_ := [place for _, place, question in asked if question.answer < 0]):
            raise UserError(f"{open_[0]} has no answer, and other questions in {source.path} do. Give it one.")
        prompts = _Prompts(self.questions, data, tokenizer)
        self.options = prompts.options
        shots = [_shots(file, source, data, report) for file in source.files]
        samples = []
        for number, (origin, place, question) in enumerate(asked):
            examples = [it for it in shots[origin.file][question.subject] if it[:2] != question[:2]]
            if sample := prompts.sample(question, examples, origin._replace(question=number), report, place):
                samples.append(sample)
        if not samples:
            raise UserError("\n  ".join([f"No question of {source.path} can be asked.", *report.losses()]))
        super().__init__(samples, data, report, list(map(storage.address, source.files)), tokenizer.pad_id)


class _Prompts:
    """In the language of most of the questions."""

    def __init__(self, questions: Sequence[Question], data: DataConfig, tokenizer: Tokenizer) -> None:
        is_chinese = 2 * sum(bool(_HAN.search(it.text)) for it in questions) > len(questions)
        self._heading, self._cue = _CHINESE if is_chinese else _ENGLISH
        self._data, self._tokenizer = data, tokenizer
        letters = LETTERS[: max((len(it.choices) for it in questions), default=2)]
        for gap in (" ", "", "\n"):  # A small vocabulary may join the space to only some of the letters.
            endings = [tokenizer.encode(self._cue + gap + letter) for letter in letters]
            self._gap, self.options = gap, tuple(ids[-1] for ids in endings)
            if len({tuple(ids[:-1]) for ids in endings}) == 1 and len(set(self.options)) == len(letters):
                return
        raise UserError(f"The tokenizer has no token of its own for each of {listed(letters)}, so it cannot choose.")

    def sample(
        self, question: Question, examples: list[Question], origin: Origin, report: Report, place: str
    ) -> Sample | None:
        """As in MMLU's own code, examples give way until the prompt fits."""
        wanted, start = self._data.eval_shots, [] if (id_ := self._tokenizer.opening_id) is None else [id_]
        for count in range(min(wanted, len(examples)), -1, -1):
            text = self._heading.format(question.subject.replace("_", " "))
            text += "\n\n".join(map(self._answered, [*examples[:count], question]))
            *tokens, target = start + self._tokenizer.encode(text)
            if len(tokens) <= self._data.seq_length:
                if count < wanted:
                    lack = "the dev split has" if count == len(examples) else "data.seq_length has room for"
                    report.cut(f"{lack} fewer than {wanted} shots", place)
                return Sample(np.array(tokens, np.int32), np.array([IGNORE] * len(tokens) + [target], np.int32), origin)
        report.drop("the question alone fills data.seq_length", place)
        return None

    def _answered(self, question: Question) -> str:
        choices = "".join(f"{letter}. {choice}\n" for letter, choice in zip(LETTERS, question.choices, strict=False))
        return f"{question.text.strip()}\n{choices}{self._cue}{self._gap}{LETTERS[max(question.answer, 0)]}"


def _read(source: Located, data: DataConfig, report: Report) -> Iterator[tuple[Origin, str, Question]]:
    """Each with its subject, and with its number in that subject for want of an id."""
    seen = defaultdict[str, int](int)
    for chunk in reading.chunks([source], data, report, math.inf):
        for stretch, record, question in reading.examples(chunk, "all", data, report, "questions"):
            assert isinstance(question, Question)
            subject = question.subject or _subject(stretch.path)
            question = question._replace(subject=subject, id=question.id or str(seen[subject]))
            seen[subject] += 1
            yield Origin(stretch.file, record.number), record.place(stretch.path), question


def _shots(file: Path, source: Located, data: DataConfig, report: Report) -> dict[str, list[Question]]:
    """The answered questions of the dev split that belongs to a file, by subject."""
    by_subject = defaultdict[str, list[Question]](list)
    if data.eval_shots:
        dev = storage.fetch(_dev_file(file))
        if not (_split(file) and dev.is_file()):
            lack = f"{storage.address(dev)} is missing" if _split(file) else "neither its name nor its folder's has one"
            raise UserError(
                f"{storage.address(file)}: shots come from the file whose path has `dev` in place of this one's split, "
                f"and {lack}. Add it, or ask for no shots."
            )
        for _, _, question in _read(source._replace(files=[dev], limit=None), data, report):
            by_subject[question.subject] += [question] * (question.answer >= 0)
    return by_subject


def _require_one_split(source: Located) -> None:
    if len(splits := {_split(file): file for file in source.files}) > 1:
        raise UserError(
            f"{source.path} holds several splits, as in {listed(list(map(storage.address, splits.values())))}. "
            "Name the one to score, by its folder or with a glob. The dev split is then found for the shots."
        )


def _split(file: Path) -> str | None:
    found = _FILE_NAME.fullmatch(stem(file)) or re.fullmatch(_SPLIT, file.absolute().parent.name, re.IGNORECASE)
    return found["split"].lower() if found else None


def _subject(file: Path) -> str:
    """From `test/law_test.csv`, `test/law.csv` or `law/test-00000-of-00001.parquet`."""
    found = _FILE_NAME.fullmatch(stem(file))
    return (found["subject"] or file.absolute().parent.name) if found else stem(file)


def _dev_file(file: Path) -> Path:
    folder, name = file.absolute().parent, file.name
    if found := _FILE_NAME.fullmatch(stem(file)):
        name = f"{name[: found.start('split')]}dev{name[found.end('split') :]}"
    return (folder.with_name("dev") if re.fullmatch(_SPLIT, folder.name, re.IGNORECASE) else folder) / name
