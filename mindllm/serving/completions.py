"""From a request to its prompts, and from their tokens to OpenAI's objects, whole or in chunks."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from mindllm.config.model import GenerationConfig
from mindllm.inference.generation import SamplingParams, TokenEvent
from mindllm.inference.prompts import Prompter, new_conversation
from mindllm.inference.replies import Reply
from mindllm.inference.sampling import SAMPLING_KEYS, Logprobs
from mindllm.serving.protocol import ApiError, ChatRequest, CompletionRequest, Request

Json = dict[str, Any]

_COMPLETION_TOKENS = 16  # OpenAI's default


@dataclass(frozen=True)
class ServedModel:
    name: str
    plain: Prompter
    chat: Prompter
    vocab: int
    context: int
    settings: GenerationConfig


class _Token(NamedTuple):
    text: str
    offset: int  # in the texts of a choice's tokens, end to end
    logprob: float | None  # A prompt's first token has none.
    top: list[tuple[str, float]]


@dataclass
class _Choice:
    prompt: list[int]
    params: SamplingParams
    reply: Reply
    echo: str = ""
    seen: list[int] = field(default_factory=list)  # the tokens before the next event's
    tokens: list[_Token] = field(default_factory=list)  # if log-probabilities are wanted
    sent_tokens: int = 0
    has_begun: bool = False
    finish_reason: str | None = None


class Completion(ABC):
    """One request, with a choice for each of its prompts."""

    whole_object: str
    chunk_object: str
    id_prefix: str

    def __init__(self, request: Request, model: ServedModel, prompter: Prompter) -> None:
        self.request, self._model, self._prompter = request, model, prompter
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model.name}
        self.choices: list[_Choice] = []

    @property
    def is_finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    def add(self, index: int, event: TokenEvent) -> Json | None:
        """The chunk that this token completes, if any. Those that were on their way at a stop string are dropped."""
        choice = self.choices[index]
        if choice.finish_reason:
            return None
        is_prompt, is_stop = len(choice.seen) < len(choice.prompt), event.token in choice.params.stop_ids
        if event.logprobs and (choice.params.echoes or not is_stop):  # Clients that score a prompt drop the last entry.
            choice.tokens.append(self._token(choice, event.token, event.logprobs))
        choice.seen.append(event.token)
        if is_prompt:
            return None
        text = choice.reply.add(event.token, event.finished)
        if choice.reply.is_stopped or event.finished:
            has_stopped = is_stop or choice.reply.is_stopped
            choice.finish_reason = ("tool_calls" if choice.reply.calls else "stop") if has_stopped else "length"
        elif not text:
            return None
        part = self._choice(
            index, choice.echo * (not choice.has_begun) + text, choice.tokens[choice.sent_tokens :], True
        )
        choice.sent_tokens, choice.has_begun = len(choice.tokens), True
        usage = {"usage": None} if self.request.stream_options.include_usage else {}
        return self._head | {"object": self.chunk_object, "choices": [part]} | usage

    def whole(self) -> Json:
        choices = [self._choice(at, it.echo + it.reply.text, it.tokens, False) for at, it in enumerate(self.choices)]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [], "usage": self._usage()}

    @abstractmethod
    def _fields(self, choice: _Choice, text: str, is_chunk: bool) -> Json:
        """Those that hold a choice's text."""

    @abstractmethod
    def _logprobs(self, tokens: Sequence[_Token]) -> Json: ...

    def _choice(self, index: int, text: str, tokens: Sequence[_Token], is_chunk: bool) -> Json:
        choice = self.choices[index]
        logprobs = None if choice.params.top_logprobs is None else self._logprobs(tokens)
        ending = {"logprobs": logprobs, "finish_reason": choice.finish_reason}
        return {"index": index} | self._fields(choice, text, is_chunk) | ending

    def _usage(self) -> Json:
        read, made = sum(len(it.prompt) for it in self.choices), sum(len(it.reply.ids) for it in self.choices)
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}

    def _params(self, length: int, asked: int | None, default: int, **more: Any) -> SamplingParams:
        """`default` is the most new tokens where neither the request nor the config says."""
        context, own = self._model.context, self._model.settings
        if length + (asked or 1) > context:
            raise ApiError(
                400,
                f"The maximum context length is {context} tokens, and the prompt has {length}, before "
                f"{asked or 'any'} of the reply. Shorten one, or start the server with a larger generation.max_length.",
                code="context_length_exceeded",
            )
        is_set = own.max_new_tokens != GenerationConfig().max_new_tokens
        limit = asked or min(own.max_new_tokens if is_set else default, context - length)
        changes = self.request.model_dump(include=SAMPLING_KEYS, exclude_none=True)
        settings = own.model_copy(update=changes | {"max_new_tokens": limit, "max_length": None})
        seed = None if self.request.seed is None else [self.request.seed % 2**64]
        return SamplingParams(settings, self._prompter.stop_ids, seed, **more)

    def _token(self, choice: _Choice, id_: int, logprobs: Logprobs | None) -> _Token:
        def spelled(token: int) -> str:
            tokenizer = self._prompter.tokenizer
            return tokenizer.special_spellings.get(token) or tokenizer.decode_after(choice.seen, [token])

        offset = choice.tokens[-1].offset + len(choice.tokens[-1].text) if choice.tokens else 0
        top = [(spelled(token), value) for token, value in logprobs.top] if logprobs else []
        return _Token(spelled(id_), offset, logprobs.own if logprobs else None, top)


class TextCompletion(Completion):
    whole_object = chunk_object = "text_completion"
    id_prefix = "cmpl"

    def __init__(self, request: CompletionRequest, model: ServedModel) -> None:
        super().__init__(request, model, model.plain)
        scores_prompt = request.echo and request.logprobs is not None
        for prompt in request.prompt:
            ids = model.plain.encode(prompt, "`prompt`") if isinstance(prompt, str) else prompt
            if not ids or not 0 <= min(ids) <= max(ids) < model.vocab:
                raise ApiError(400, f"`prompt` needs token ids, from 0 to {model.vocab - 1}.", param="prompt")
            wanted = {"top_logprobs": request.logprobs, "echoes": scores_prompt}
            params = self._params(len(ids), request.max_tokens, _COMPLETION_TOKENS, **wanted)
            echo = (prompt if isinstance(prompt, str) else model.plain.decode(ids)) * request.echo
            reply = Reply(partial(model.plain.decode, prompt=ids), request.stop)
            self.choices.append(choice := _Choice(ids, params, reply, echo))
            choice.tokens += [self._token(choice, ids[0], None)] * scores_prompt
            choice.seen += ids[: 1 if scores_prompt else None]

    def _fields(self, choice: _Choice, text: str, is_chunk: bool) -> Json:
        return {"text": text}

    def _logprobs(self, tokens: Sequence[_Token]) -> Json:
        def top(token: _Token) -> Json:
            """As in OpenAI's, the one that came joins the likeliest. Of those that read alike, the likeliest stays."""
            entries: Json = {}
            for text, logprob in (*token.top, (token.text, token.logprob)):
                entries.setdefault(text, logprob)
            return entries

        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if token.logprob is None else top(token) for token in tokens],
            "text_offset": [token.offset for token in tokens],
        }


class ChatCompletion(Completion):
    whole_object, chunk_object, id_prefix = "chat.completion", "chat.completion.chunk", "chatcmpl"

    def __init__(self, request: ChatRequest, model: ServedModel) -> None:
        super().__init__(request, model, model.chat)
        earlier = new_conversation(None, request.tools)._replace(options=request.chat_template_kwargs)
        ids = model.chat.encode(request.messages, "`messages`", earlier)
        asked, count = request.max_completion_tokens or request.max_tokens, request.top_logprobs
        params = self._params(len(ids), asked, model.context, top_logprobs=count if request.logprobs else None)
        reply = Reply(model.chat.decode, request.stop, bool(request.tools) and request.tool_choice == "auto")
        self.choices.append(_Choice(ids, params, reply, seen=list(ids)))

    def _fields(self, choice: _Choice, text: str, is_chunk: bool) -> Json:
        message: Json = {} if is_chunk and choice.has_begun else {"role": "assistant"}
        message["content"] = text or (None if choice.reply.calls else "")
        for index, call in enumerate(choice.reply.calls):
            spelled = (
                call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments, ensure_ascii=False)
            )
            fields = {"id": f"call_{uuid.uuid4().hex}", "type": "function"} | ({"index": index} if is_chunk else {})
            message.setdefault("tool_calls", []).append(
                fields | {"function": {"name": call.name, "arguments": spelled}}
            )
        return {"delta" if is_chunk else "message": message}

    def _logprobs(self, tokens: Sequence[_Token]) -> Json:
        def entry(text: str, logprob: float | None) -> Json:
            is_whole = "\N{REPLACEMENT CHARACTER}" not in text
            return {"token": text, "logprob": logprob, "bytes": list(text.encode()) if is_whole else None}

        return {
            "content": [entry(it.text, it.logprob) | {"top_logprobs": [entry(*top) for top in it.top]} for it in tokens]
        }
