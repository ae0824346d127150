"""The one type of conversation, and how OpenAI's, ShareGPT's, LLaMA-Factory's, ms-swift's and TRL's read into it."""

import json
import os
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from mindllm.data.formats.fields import BadRecord, RecordFields, as_flag, as_text, describe, is_filled, structured
from mindllm.errors import brief

Role = Literal["system", "user", "assistant", "tool"]

MESSAGES = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "query", "prompt", "question", "input")
REPLIES = ("output", "response", "completion", "answer", "content")
_SYSTEM = ("system", "system_prompt", "system_message")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_WEIGHTS = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "train", "training")
_MEDIA = ("images", "image", "videos", "video", "audios", "audio")
_CALLERS = ("function_call", "tool_call")  # roles whose whole text is a call
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "tool"),
}
_THINKING = re.compile(r"\s*(?:<think>)?(.*?)</think>", re.DOTALL)
_TEXT_ALONE = "mindllm trains on text alone. Leave such records out, or set data.skip_bad_records: true"


class ToolCall(NamedTuple):
    name: str
    arguments: Any
    id: str = ""


class Turn(NamedTuple):
    role: Role
    text: str
    trained: bool = True  # whether a reply is learned, or only context
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    parts: tuple[str, ...] = ()  # of the text, if it came in several
    extras: Mapping[str, str] = {}  # further fields that templates know, such as `name`

    @property
    def is_empty(self) -> bool:
        return not (self.text.strip() or self.calls or self.reasoning.strip())


class Conversation(NamedTuple):
    turns: list[Turn]
    tools: Sequence[dict[str, Any]] = ()  # in OpenAI's form
    rejected: Sequence[Turn] = ()  # in a preference pair, what stands in the place of the trained turns
    options: Mapping[str, Any] = {}  # variables for the chat template, such as `enable_thinking`

    @property
    def replies(self) -> list[int]:
        """The turns that are trained."""
        return [i for i, turn in enumerate(self.turns) if turn.role == "assistant" and turn.trained]

    @property
    def is_pair(self) -> bool:
        return bool(self.rejected and self.replies)

    def with_rejected_reply(self) -> "Conversation":
        return self._replace(turns=[*self.turns[: _last_reply_at(self.turns)], *self.rejected], rejected=())

    def texts(self) -> Iterator[str]:
        for turn in self.turns:
            yield turn.text
            if turn.reasoning:
                yield turn.reasoning
            yield from turn.extras.values()
            for call in turn.calls:
                yield json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
        for tool in self.tools:
            yield json.dumps(tool, ensure_ascii=False)


def read_conversation(fields: RecordFields, has_messages: bool) -> Conversation:
    """From a list of messages, or else from a prompt and a reply."""
    if media := fields.filled(*_MEDIA):
        raise BadRecord(f"its `{media}` belong to the conversation", _TEXT_ALONE)
    rejected: list[Turn] = []
    if fields.filled("chosen") and "rejected" in fields.values:
        chosen, rejected = _turns(fields, "chosen", "assistant"), _turns(fields, "rejected", "assistant")
        if any(turn.role == "user" for turn in chosen):  # Each holds the prompt too.
            prompt = []
        elif has_messages:
            prompt = _turns(fields, fields.required(*MESSAGES), "user")
        elif fields.values.keys() & PROMPTS or not len(chosen) == len(rejected) == 1:
            prompt = _prompt(fields)
        else:
            prompt, chosen, rejected = _at_first_difference(chosen[0].text, rejected[0].text)
        chosen, rejected = prompt + chosen, prompt + rejected
        if _last_reply_at(rejected) and chosen[: _last_reply_at(chosen)] != rejected[: _last_reply_at(rejected)]:
            fields.note("the two sides of a pair have different prompts, and the chosen one's serves for both", "")
        turns, rejected = _last_reply(chosen), rejected[_last_reply_at(rejected) :]
    else:
        turns = _turns(fields, fields.required(*MESSAGES), "user") if has_messages else _exchange(fields)
        if name := fields.filled("rejected_response", "rejected_messages"):
            rejected = _turns(fields, name, "assistant")
            turns, rejected = _last_reply(turns), rejected[_last_reply_at(rejected) :]
    if (name := fields.filled("label", "kto_tag")) and (is_good := as_flag(fields.values[name])) is not None:
        fields.take(name)
        at = _last_reply_at(turns)
        turns, rejected = (_last_reply(turns), rejected) if is_good else (_context(turns[:at]), turns[at:])
    if (name := fields.filled(*_SYSTEM)) and not (turns and turns[0].role == "system"):
        turns = [Turn("system", fields.text(name)), *turns]
    conversation = Conversation(turns, _tools(fields), rejected, _options(fields))
    for text in conversation.texts() if conversation.tools or any(turn.calls for turn in turns) else ():
        as_text(text, "tools")
    return conversation


def split_reasoning(text: str) -> tuple[str, str]:
    """What stands before a `</think>`, and what after."""
    found = _THINKING.match(text)
    return (found[1].strip("\n"), text[found.end() :].lstrip("\n")) if found else ("", text)


def _at_first_difference(chosen: str, rejected: str) -> tuple[list[Turn], ...]:
    """TRL's implicit prompt: what two texts share at their start, but for a word in which they part."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    if not (at := len(shared.rstrip(string.ascii_letters).rstrip())):
        raise BadRecord("it has no `prompt`, and `chosen` and `rejected` do not start with one that they share")
    return [Turn("user", shared[:at])], [Turn("assistant", chosen[at:])], [Turn("assistant", rejected[at:])]


def _exchange(fields: RecordFields) -> list[Turn]:
    prompt, reply = _prompt(fields), _turns(fields, fields.required(*REPLIES), "assistant")
    if len(reply) == 1 and not reply[0].reasoning:
        reply = [reply[0]._replace(reasoning=fields.text(fields.filled(*_REASONING)))]
    return prompt + reply


def _prompt(fields: RecordFields) -> list[Turn]:
    turns = []
    for pair in fields.items("history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord("`history` must be a list of [prompt, reply] pairs")
        turns += [Turn("user", as_text(pair[0], "history")), Turn("assistant", as_text(pair[1], "history"))]
    name = fields.required(*PROMPTS)
    if _messages_in(fields.values[name]) is not None:
        return turns + _context(_turns(fields, name, "user"))
    parts = map(fields.text, dict.fromkeys([name, "input", "context"]))
    return [*turns, Turn("user", "\n".join(filter(str.strip, parts)))]


def _context(turns: list[Turn]) -> list[Turn]:
    return [turn._replace(trained=False) if turn.role == "assistant" else turn for turn in turns]


def _last_reply_at(turns: list[Turn]) -> int:
    """Where the answer to the last user's turn starts, which may take several calls of tools."""
    return max((i + 1 for i, turn in enumerate(turns) if turn.role == "user"), default=0)


def _last_reply(turns: list[Turn]) -> list[Turn]:
    """A preference judges that alone, so the replies before it are context."""
    at = _last_reply_at(turns)
    return _context(turns[:at]) + turns[at:]


def _messages_in(value: Any) -> list[Any] | None:
    """A table's cell may spell the list. But a reply may be any JSON text, so that must look like messages."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value] if isinstance(value, dict) else None
    if not re.match(r"""\s*\[?\{\s*['"](role|from|content|value)['"]""", value):
        return None
    items = _messages_in(found) if (found := structured(value)) is not value else None
    is_chat = items and all(isinstance(it, dict) and str(it.get("role", it.get("from"))) in _ROLES for it in items)
    return items if is_chat else None


def _turns(fields: RecordFields, name: str, role: Role) -> list[Turn]:
    """A field that holds messages, or the text of one turn in this `role`."""
    messages = fields.items(name) if name in MESSAGES else _messages_in(fields.take(name))
    if messages is None:
        return [Turn(role, fields.text(name))]
    turns: list[Turn] = []
    for message in messages:
        if name not in MESSAGES and not (isinstance(message, dict) and message.keys() & {"role", "from"}):
            raise BadRecord(f"`{name}` must be text or messages, not {describe(fields.values[name])}")
        own = fields.inner(message, name)
        given = own.text(own.required("role", "from")).strip().lower()
        turn = _turn(own, given)
        own.close()
        if given == "tool_call" and turns and turns[-1].role == "assistant":  # ms-swift gives each call a message
            turns[-1] = turns[-1]._replace(
                calls=turns[-1].calls + turn.calls, trained=turns[-1].trained and turn.trained
            )
        else:
            turns.append(turn)
    return turns


def _turn(message: RecordFields, given: str) -> Turn:
    if given not in _ROLES:
        raise BadRecord(f"unknown role {brief(repr(given))}; the known ones are {', '.join(_ROLES)}")
    role = _ROLES[given]
    if len(message.values) == 2 and given not in _CALLERS and type(message.values.get("content")) is str:
        return Turn(role, message.text("content"))
    calls: list[ToolCall] = []
    reasoning, extras = "", {name: message.text(name) for name in ("name", "tool_call_id") if message.filled(name)}
    if role == "assistant":
        calls = _calls(message, message.filled("tool_calls", "function_call"))
        reasoning = message.text(message.filled(*_REASONING))
    name = message.filled("content", "value") if calls else message.required("content", "value")
    value, parts = message.take(name), []
    if given in _CALLERS:
        thought, spelled = split_reasoning(value) if isinstance(value, str) else ("", value)
        reasoning, calls = reasoning or thought, calls + _spelled_calls(message, spelled)
    elif role == "tool" and isinstance(value, dict | list) and not _is_typed(value):
        parts = [json.dumps(value, ensure_ascii=False)]
    elif isinstance(value, list):
        for part in value:
            kind, content = _part(message, {"text": part} if isinstance(part, str) else part, role)
            parts += [as_text(content, "text")] if kind == "text" else []
            reasoning += as_text(content, kind) if kind in _REASONING else ""
            calls += _spelled_calls(message, content) if kind == "tool_call" else []
    else:
        parts = [message.text(name)]
    text = " ".join(parts)  # as transformers' server joins them for a template that takes no parts
    return Turn(
        role, text, _is_trained(message, role), reasoning, tuple(calls), tuple(parts) * (len(parts) > 1), extras
    )


def _is_typed(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)


def _part(message: RecordFields, value: Any, role: Role) -> tuple[str, Any]:
    part = message.inner(value, "content")
    kind = part.text("type").removeprefix("input_").removeprefix("output_") or ("text" if "text" in part.values else "")
    if kind != "text" and not (role == "assistant" and kind in (*_REASONING, "tool_call")):
        raise BadRecord(f"a message holds a part that is not text{f', but {brief(kind)}' if kind else ''}", _TEXT_ALONE)
    content = part.take(part.required("text", "value", kind))
    part.close()
    return kind, content


def _is_trained(message: RecordFields, role: Role) -> bool:
    weights = []
    for name in filter(message.filled, _WEIGHTS):
        value = message.take(name)
        try:
            weights.append(float(flag if (flag := as_flag(value)) is not None else value))
        except (ValueError, TypeError, OverflowError):
            raise BadRecord(f"a message's `{name}` must be true, false or a number, not {brief(repr(value))}") from None
        if role != "assistant" and weights[-1]:
            message.note("only replies are trained, though other turns ask for it", f"`{name}`")
        elif weights[-1] not in (0, 1):
            message.note("a reply counts in full, or not at all if its weight is 0 or less", f"`{name}`")
    return role != "assistant" or all(weight > 0 for weight in weights)


def _calls(message: RecordFields, name: str | None) -> list[ToolCall]:
    return _spelled_calls(message, message.take(name)) if name else []


def _spelled_calls(message: RecordFields, value: Any) -> list[ToolCall]:
    """One call or a list, as JSON or its text, bare or in OpenAI's wrapping or between `<tool_call>` tags."""
    if isinstance(value, str) and re.fullmatch(r"\s*<tool_call>.*</tool_call>\s*", value, re.DOTALL):
        value = [structured(text) for text in re.split("</?tool_call>", value) if text.strip()]
    calls = []
    for item in found if isinstance(found := structured(value), list) else [found]:
        if not isinstance(item, dict):
            raise BadRecord(f"a tool call must be an object with a `name`, or the JSON of one, not {describe(item)}")
        call = message.inner(item, "tool_calls")
        function = call.inner(structured(call.take("function")), "function") if call.filled("function") else call
        name = function.text(function.required("name"))
        arguments = function.take(function.filled("arguments", "parameters"))
        calls.append(ToolCall(name, structured(arguments) if is_filled(arguments) else {}, call.text("id")))
        call.take("type")
        for each in {id(call): call, id(function): function}.values():
            each.close()
    return calls


def _tools(fields: RecordFields) -> list[dict[str, Any]]:
    tools = [structured(tool) for tool in fields.items(fields.filled("tools", "functions"))]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRecord("`tools` must be a list of objects, each the schema of a function")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _options(fields: RecordFields) -> Mapping[str, Any]:
    options = structured(fields.take(fields.filled("chat_template_kwargs"))) or {}
    if not isinstance(options, dict):
        raise BadRecord(f"`chat_template_kwargs` must be an object, not {describe(options)}")
    return options
