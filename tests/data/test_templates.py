"""Ids and masks against transformers, over generated conversations and the published chat templates."""

import itertools
import json
import random
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from mindllm.data.chat.template import TemplateChat
from mindllm.data.formats.fields import BadRecord
from mindllm.data.formats.schemas import interpret
from mindllm.errors import UserError
from mindllm.tokenizers import load_tokenizer
from tests.data.kit import X

SCRIPT = Path(__file__).parents[1] / "references" / "transformers_chats.py"
WORDS = [
    "the",
    "message",
    "你好",
    "朋友。",
    "naïve",
    "🙂",
    "a  b",
    "line\n",
    "\n\n",
    '"so"',
    "x\\y",
    "42.",
    " ",
    "{}",
    "<b>",
]


def conversation(rng):
    numbers = itertools.count()

    def text(mark):
        words = [f"{mark}{next(numbers)}", *rng.choices(WORDS, k=rng.randint(0, 5))]
        return " ".join(rng.sample(words, len(words)))

    def reply(**fields):
        reasoning = {"reasoning_content": text("think")} if rng.random() < 0.3 else {}
        return {"role": "assistant", **reasoning, **fields}

    messages = [{"role": "system", "content": text("rule")}] if rng.random() < 0.4 else []
    has_tools = rng.random() < 0.4
    for turn in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": "" if turn and rng.random() < 0.2 else text("ask")})
        if has_tools and rng.random() < 0.7:
            functions = [{"name": "look_up", "arguments": {"query": text("arg")}} for _ in range(rng.choice([1, 1, 2]))]
            calls = [{"type": "function", "id": f"call{next(numbers):05}", "function": each} for each in functions]
            messages.append(reply(content="", tool_calls=calls))
            messages += [{"role": "tool", "tool_call_id": call["id"], "content": text("found")} for call in calls]
        messages.append(reply(content="" if rng.random() < 0.1 else text("say")))
    schema = {
        "type": "object",
        "properties": {"query": {"type": "string", "description": "什么"}},
        "required": ["query"],
    }
    tool = {"type": "function", "function": {"name": "look_up", "description": "Finds it.", "parameters": schema}}
    return {"messages": messages} | ({"tools": [tool]} if has_tools else {})


def shared(ours, theirs):
    return next((at for at, pair in enumerate(zip(ours, theirs, strict=False)) if len(set(pair)) > 1), len(theirs))


def targets(sample):
    return [label for label in sample.labels if label != X]


def check_reply(chat, asked, expected):
    """Gives the kind of case, and the sample of a conversation in which only the last reply is trained."""
    tokenizer, prompt, whole = chat.tokenizer, expected["prompt"], expected["whole"]
    context = [turn._replace(trained=False) for turn in asked.turns[:-1]]
    question = asked._replace(turns=context)
    if asked.tools and "Finds it." not in prompt["text"]:  # transformers drops the tool without a word
        with pytest.raises(BadRecord, match="leaves out the definition of a tool"):
            chat.prompt(question)
        question = question._replace(tools=())
    assert chat.prompt(question) == prompt["ids"]
    [sample] = chat.encode(asked._replace(turns=[*context, asked.turns[-1]]))
    start, count = shared(sample.tokens, prompt["ids"]), len(targets(sample))
    assert sample.labels[start : start + count] == targets(sample), "The targets do not follow the prompt."
    assert targets(sample)[:-1] == sample.tokens[start : start + count - 1]
    assert targets(sample)[-1] in chat.stop_ids
    after = sample.tokens[start + count :]
    # One of the templates always opens another reply.
    assert tokenizer.decode(after).strip() in ("", "assistant"), "A part of the reply is not trained."
    if whole["text"].startswith(prompt["text"]):
        assert sample.tokens == whole["ids"]
        return "as transformers", sample
    assert start >= len(prompt["ids"]) - 2  # Its last line ends may merge with the reply's first.
    written, turn = tokenizer.decode(targets(sample)), asked.turns[-1]
    marks = [word for text in (turn.text, *(call.arguments["query"] for call in turn.calls)) for word in text.split()]
    assert all(mark in written for mark in marks if mark[:3] in ("say", "arg") and mark in whole["text"])
    assert "ask" not in written.replace("task", "")
    return "after the prompt", sample


@pytest.mark.ci
def test_ids_and_masks_are_those_of_transformers(tmp_path, torch_python):
    rng = random.Random(16)
    records = [conversation(rng) for _ in range(211)]
    (tmp_path / "conversations.json").write_text(json.dumps(records))
    subprocess.run([torch_python, SCRIPT, tmp_path], check=True)
    expected, seen, faults = json.loads((tmp_path / "expected.json").read_text()), Counter(), []
    kinds = {name: load_tokenizer(tmp_path / name) for name in ("bytes", "metaspace", "pieces")}
    for (name, kind), cases in itertools.groupby(expected["cases"], lambda case: (case["template"], case["tokenizer"])):
        chat = None
        for case in cases:
            whole, alone = interpret(records[case["conversation"]], "auto"), []
            replies = {int(at): reply for at, reply in case["replies"].items() if reply}
            seen["refused by the template"] += len(case["replies"]) - len(replies)
            try:
                for at, reply in replies.items():
                    chat = chat or TemplateChat(kinds[kind], True, expected["templates"][name])
                    outcome, sample = check_reply(chat, whole._replace(turns=whole.turns[: at + 1]), reply)
                    seen[outcome] += 1
                    alone.append(sample)
                if len(replies) == len(case["replies"]):
                    samples = chat.encode(whole)
                    assert all(sample.tokens in [each.tokens for each in alone] for sample in samples)
                    assert sum(map(targets, samples), []) == sum(map(targets, alone), [])  # noqa: RUF017
                    seen["in one sample" if len(samples) == 1 else "in several samples"] += len(alone) > 1
            except (AssertionError, BadRecord, UserError) as error:
                faults.append(f"{name}, {kind}, conversation {case['conversation']}: {error!r:.300}")
    print(f"{len(expected['templates'])} templates: {dict(seen)}")
    assert not faults, "\n".join(faults)
    assert len(seen) == 5 and min(seen.values()) > 50
