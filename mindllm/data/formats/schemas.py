"""What a record means: a document, a conversation, ChID passages or a multiple-choice question."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from mindllm import extensions
from mindllm.config.data import FORMATS, Format
from mindllm.data.formats.conversations import MESSAGES, PROMPTS, REPLIES, Conversation, read_conversation
from mindllm.data.formats.fields import BadRecord, Note, RecordFields, as_text, ignore, is_filled
from mindllm.errors import brief, listed

KNOWN_FIELDS = frozenset({"text", "chosen", *MESSAGES, *PROMPTS, *REPLIES})
LETTERS = "ABCDEFGHIJ"  # of a question's options
_QUESTION = "question"  # a format that is only ever detected


class Cloze(NamedTuple):
    passages: list[str]
    candidates: list[str]


class Question(NamedTuple):
    text: str
    choices: list[str]
    answer: int  # -1 if it is not published
    subject: str = ""
    id: str = ""


Example = str | Conversation | Cloze | Question


def interpret(record: Any, format_: Format, note: Note = ignore) -> Example:
    """Raises BadRecord. `note` is told of all that the record holds in vain."""
    if type(record) is dict and len(record) == 1 and "text" in record and format_ in ("auto", "text"):
        return _document(record["text"])  # most of a large corpus, so it is worth a short way
    if isinstance(record, BadRecord):
        raise record
    if record is None:
        return ""
    fields = RecordFields({"messages": record} if isinstance(record, list) and format_ in FORMATS else record, note)
    if format_ not in FORMATS:
        fields, format_ = RecordFields(_converted(record, format_), note), "auto"
    example = _read(fields, _detect(fields) if format_ == "auto" else format_)
    fields.close()
    return example


def texts(example: Example) -> Iterable[str]:
    if isinstance(example, Question):
        return [example.text, *example.choices]
    if isinstance(example, Cloze):
        return example.passages + example.candidates
    return [example] if isinstance(example, str) else example.texts()


def _read(fields: RecordFields, format_: Format) -> Example:
    if format_ in ("text", "document"):
        return _document(fields.take(fields.required("text", "content")))
    if format_ in ("chid", "chid_zero_shot"):
        return _cloze(fields)
    if format_ == _QUESTION:
        return _question(fields)
    return read_conversation(fields, has_messages=format_ != "alpaca")


def _converted(record: dict[str, Any], format_: Format) -> Any:
    """What an installed format makes of a record."""
    convert = extensions.load("formats", format_)
    try:
        return convert(record)
    except KeyError as error:
        raise BadRecord(f"the field {error} is missing") from None
    except ValueError as error:
        raise BadRecord(str(error).rstrip(".")) from None


def _detect(fields: RecordFields) -> Format:
    # A table that merges several formats gives every record all the fields, so the filled ones come first.
    every = fields.values.keys()
    for names in ({name for name, value in fields.values.items() if is_filled(value)}, set(every)):
        if names.intersection(MESSAGES):
            return "messages"
        if names >= {"content", "candidates"}:
            return "chid"
        has_other_reply = "answer" not in names and every & {*REPLIES, "chosen", "text"} - {"answer"}
        if "question" in every and (names >= {"a", "b"} or names & {"choices", "options"}) and not has_other_reply:
            return _QUESTION
        if names >= {"chosen", "rejected"} or (names.intersection(PROMPTS) and every & REPLIES):
            return "alpaca"
        if "text" in names:
            return "text"
    raise BadRecord(
        f"the fields {listed(list(every)) or '(none)'} fit no format",
        "Rename them to `text`, to `messages`, or to a prompt and a reply such as `instruction` and `output`",
    )


def _document(value: Any) -> str:
    text = value if type(value) is str and value.isascii() else as_text(value, "text")
    return "" if text.isspace() else text


def _cloze(fields: RecordFields) -> Cloze:
    passages, candidates = (
        [as_text(item, name) for item in fields.items(fields.required(name))] for name in ("content", "candidates")
    )
    if not 2 <= len(candidates) <= 10:
        raise BadRecord(f"`candidates` has {len(candidates)} idioms, and 2 to 10 are supported")
    if not all(map(str.strip, candidates)):
        raise BadRecord("one of the `candidates` is empty")
    return Cloze(passages, candidates)


def _question(fields: RecordFields) -> Question:
    """Options in columns have a letter for an answer. In a list they may also be numbered, from 0."""
    if not fields.filled("question"):
        raise BadRecord("`question` is empty")
    if name := fields.filled("choices", "options"):
        choices = [as_text(choice, name) for choice in fields.items(name)]
    else:
        choices = list(map(fields.text, itertools.takewhile(fields.values.__contains__, LETTERS.lower())))
        while len(choices) > 4 and not choices[-1].strip():  # A table may have more columns than this one needs.
            choices.pop()
    if not 2 <= len(choices) <= len(LETTERS):
        raise BadRecord(f"it has {len(choices)} options, and 2 to {len(LETTERS)} are supported")
    answers = {letter: index for index, letter in enumerate(LETTERS[: len(choices)])}
    numbers = {f"{index}{point}": index for index in answers.values() for point in ("", ".0")} if name else {}
    if (answer := (answers | numbers | {"": -1, "-1": -1}).get(given := fields.text("answer").strip().upper())) is None:
        raise BadRecord(f"`answer` is {brief(repr(given), 40)}, and the options are {', '.join(answers)}")
    for published in ("explanation", "", "unnamed: 0"):  # C-Eval's, and CMMLU's index as two readers name it
        fields.take(published)
    return Question(fields.text("question"), choices, answer, fields.text("subject").strip(), fields.text("id").strip())
