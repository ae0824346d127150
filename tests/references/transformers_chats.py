"""What transformers makes of conversations under every chat template that the trl package ships.

Given a folder, it reads conversations.json there, and writes expected.json and three tokenizers.
"""

import datetime
import importlib.util
import itertools
import json
import re
import sys
from pathlib import Path

import sentencepiece
import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers, trainers

MARKER = re.compile(r"<\|[\w:]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|<SPECIAL_\d+>")
TODAY = datetime.datetime(2025, 1, 1)


def published_templates():
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    return {file.stem: file.read_text("utf-8") for file in sorted(folder.glob("*.jinja"))}


def write_tokenizers(folder, corpus, markers):
    """Byte-level BPE as Qwen's, a tokenizer.json as Mistral's, and a SentencePiece model as Llama 2's."""
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    bytewise = tokenizers.Tokenizer(models.BPE())
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    bytewise.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet))
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, extra_special_tokens=markers, **ends)
    wrapped.save_pretrained(folder / "bytes")

    (pieces := folder / "pieces").mkdir()
    with (pieces / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(corpus),
            model_writer=file,
            model_type="bpe",
            vocab_size=900,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            minloglevel=2,
        )
    added = {str(id_): {"content": marker, "special": True} for id_, marker in enumerate(markers, 900)}
    settings = {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": added, **ends}
    (pieces / "tokenizer_config.json").write_text(json.dumps(settings | {"legacy": False}))
    transformers.AutoTokenizer.from_pretrained(pieces).save_pretrained(folder / "metaspace")
    return {
        name: transformers.AutoTokenizer.from_pretrained(folder / name) for name in ("bytes", "metaspace", "pieces")
    }


def forms(messages):
    """As transformers documents them, and then as some templates need them."""
    for in_parts, spelled in itertools.product((False, True), repeat=2):
        changed = json.loads(json.dumps(messages))
        for message in changed:
            for call in message.get("tool_calls", ()) if spelled else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            if in_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        yield changed


def rendered(tokenizer, template, messages, tools, opens):
    options = {
        "tools": tools,
        "chat_template": template,
        "add_generation_prompt": opens,
        "strftime_now": TODAY.strftime,
    }
    text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    return {"text": text, "ids": tokenizer(text, add_special_tokens=False)["input_ids"]}


def reply(tokenizer, template, messages, tools):
    """The prompt for the last message, and all with it. The form that loses least is taken. None if all are refused."""
    found = []
    for form in forms(messages):
        try:
            whole = rendered(tokenizer, template, form, tools, False)
            found.append({"prompt": rendered(tokenizer, template, form[:-1], tools, True), "whole": whole})
        except Exception:
            continue
        if all(mark in whole["text"] for mark in re.findall(r"(?:ask|arg)\d+", json.dumps(messages))):
            return found[-1]
    return found[0] if found else None


def main(folder):
    templates, conversations = published_templates(), json.loads((folder / "conversations.json").read_text())
    markers = sorted({marker for text in templates.values() for marker in MARKER.findall(text)})
    corpus = [line for text in templates.values() for line in MARKER.sub("", text).splitlines() if 0 < len(line) < 200]
    kinds, cases = write_tokenizers(folder, corpus, markers), []
    drawn = itertools.cycle(enumerate(conversations))
    for (name, template), (kind, tokenizer) in itertools.product(templates.items(), kinds.items()):
        for number, record in itertools.islice(drawn, 3):
            messages = record["messages"]
            turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
            replies = {at: reply(tokenizer, template, messages[: at + 1], record.get("tools")) for at in turns}
            cases.append({"template": name, "tokenizer": kind, "conversation": number, "replies": replies})
    (folder / "expected.json").write_text(json.dumps({"templates": templates, "cases": cases}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
