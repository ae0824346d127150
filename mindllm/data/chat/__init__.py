"""Chat formats, and the choice between them."""

import json

from mindllm.config.data import DataConfig
from mindllm.data.chat.base import ChatFormat
from mindllm.data.chat.marked import MarkedChat
from mindllm.data.chat.rendering import REMEDY
from mindllm.data.chat.template import TemplateChat
from mindllm.errors import UserError
from mindllm.tokenizers import Tokenizer

_BAICHUAN_MARKERS = {"user": 195, "assistant": 196}
_PLAIN = r"""
{{- start }}
{%- if tools %}
    {{- 'Tools:\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
{%- endif %}
{%- for message in messages %}
    {{- message.role | title }}{{ ':\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' ~ message.reasoning_content ~ '\n</think>\n\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first }}{{ '<tool_call>\n' }}
        {{- {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}{{ '\n</tool_call>' }}
    {%- endfor %}
    {{- end if message.role == 'assistant' else '\n' }}
{%- endfor %}
{{- 'Assistant:\n' if add_generation_prompt }}"""


def chat_format(data: DataConfig, tokenizer: Tokenizer) -> ChatFormat:
    name, parses_special = data.chat_format, data.parse_special_tokens
    if name == "auto":
        return _own_format(tokenizer, parses_special)
    if name == "template":
        if not tokenizer.chat_template:
            raise UserError(f"The tokenizer has no chat template. {REMEDY}.")
        return TemplateChat(tokenizer, parses_special, tokenizer.chat_template, tokenizer.named_template("tool_use"))
    if name == "plain":
        ends = [tokenizer.spelling("bos") if tokenizer.adds_start else "", tokenizer.spelling("eos")]
        template = f"{{%- set start, end = {json.dumps(ends, ensure_ascii=False)} %}}{_PLAIN}"
        return TemplateChat(tokenizer, parses_special, template)
    if name == "none":
        return MarkedChat(tokenizer, parses_special, {}, closes=True)
    if tokenizer.vocab_size <= max(_BAICHUAN_MARKERS.values()):
        raise UserError("data.chat_format: baichuan2 needs the ids 195 and 196, which this tokenizer lacks.")
    return MarkedChat(tokenizer, parses_special, _BAICHUAN_MARKERS, closes=False)


def _own_format(tokenizer: Tokenizer, parses_special: bool) -> ChatFormat:
    def named(name: str) -> ChatFormat:
        return chat_format(DataConfig(chat_format=name, parse_special_tokens=parses_special), tokenizer)

    reserved = {id_ for spelling, id_ in tokenizer.special_ids.items() if spelling.startswith("<reserved_")}
    is_baichuan = reserved.issuperset(_BAICHUAN_MARKERS.values())
    if not tokenizer.chat_template:
        return named("baichuan2" if is_baichuan else "plain")
    marked = map(named, ["none", "baichuan2"] if is_baichuan else ["none"])  # which an export writes as templates
    return next((chat for chat in marked if chat.template == tokenizer.chat_template), None) or named("template")
