"""What a record means: a document, a conversation or ChID passages."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from mindllm import extensions
from mindllm.config.data import FORMATS, Format
from mindllm.data.formats.conversations import MESSAGES, PROMPTS, REPLIES, Conversation, read_conversation
from mindllm.data.formats.fields import BadRecord, Note, RecordFields, as_text, ignore, is_filled
from mindllm.errors import listed

KNOWN_FIELDS = frozenset({"text", "chosen", *MESSAGES, *PROMPTS, *REPLIES})


class Cloze(NamedTuple):
    passages: list[str]
    candidates: list[str]


Example = str | Conversation | Cloze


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
    if isinstance(example, Cloze):
        return example.passages + example.candidates
    return [example] if isinstance(example, str) else example.texts()


def _read(fields: RecordFields, format_: Format) -> Example:
    if format_ in ("text", "document"):
        return _document(fields.take(fields.required("text", "content")))
    if format_ in ("chid", "chid_zero_shot"):
        return _cloze(fields)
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
        if names >= {"question", "answer"} and (names >= {"a", "b"} or names & {"choices", "options"}):
            raise BadRecord(
                "this is a multiple-choice question, and mindllm has no format for those yet",
                "To train on it, write the options into `question`, and remove their own fields",
            )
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
