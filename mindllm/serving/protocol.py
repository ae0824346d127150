"""OpenAI's requests. A field that would change the reply is either honoured or refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

MAX_PROMPTS = 64
_MAX_STOPS = 16
_MAX_LOGPROBS = 20
_IGNORED = {"model", "user", "metadata", "store", "service_tier", "safety_identifier"}
_IGNORED |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
# What is not offered, with the value that asks for nothing.
_NEUTRAL = {
    "n": 1,
    "best_of": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "suffix": "",
    "response_format": {"type": "text"},
    "parallel_tool_calls": True,
    "modalities": ["text"],
}

Count = Annotated[int, Field(ge=1)]
TopCount = Annotated[int, Field(ge=0, le=_MAX_LOGPROBS)]


class ApiError(Exception):
    """An error in OpenAI's form."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, invalid: ValidationError) -> "ApiError":
        first = invalid.errors()[0]
        param = str(first["loc"][0]) if first["loc"] else None
        cause = "it is not offered here" if first["type"] == "extra_forbidden" else first["msg"]
        return cls(
            400, f"{f'`{param}`' if param else 'The request'}: {cause.removeprefix('Value error, ')}.", param=param
        )


def _as_list(value: Any) -> Any:
    """One text, or one list of token ids, stands for a list of one."""
    return [value] if isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int) else value


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _StreamOptions(_Fields):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # which pads the events, and no client reads


class Request(_Fields):
    """What both routes take. Where it says nothing of sampling, the `generation` block decides."""

    max_tokens: Count | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: Count | None = None  # vLLM's, as the next is
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)] = Field(
        [], max_length=_MAX_STOPS
    )
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: it for name, it in fields.items() if name not in _IGNORED and it not in (None, _NEUTRAL.get(name))
        }


class CompletionRequest(Request):
    prompt: Annotated[list[str] | list[list[int]], BeforeValidator(_as_list)] = Field(
        min_length=1, max_length=MAX_PROMPTS
    )
    logprobs: TopCount | None = None
    echo: bool = False


class ChatRequest(Request):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _asks_for_logprobs(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs` to be true")
        return self
