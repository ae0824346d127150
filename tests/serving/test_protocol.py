"""The real `openai` client against the real app. The model says what a test puts in its mouth."""

import json
import socket
import threading
import time
from contextlib import suppress
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
import openai
import pytest

from mindllm.api.inference import prompter_of
from mindllm.api.job import Job
from mindllm.config import Config
from mindllm.errors import RunError
from mindllm.inference.generation import Generator, Prediction
from mindllm.serving import scheduler
from mindllm.serving.app import MAX_BODY_BYTES, build_app, serving
from mindllm.serving.completions import ServedModel
from tests.inference.test_replies import CALL

CONTEXT, KEY = 500, "sesame"
HELLO = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


@pytest.fixture
def server(chat_model):
    """Two slots. `say` sets the next tokens, after which the model repeats the last. It waits while `go` is clear."""
    job = Job.load(Config(device="cpu", model={"weights": str(chat_model)}))
    model = job.open_newest()
    tokenizer, vocab, script, go = model.tokenizer, model.architecture.vocab, [], threading.Event()

    def say(text, ends=True):
        script[:] = [*tokenizer.encode(text), *[tokenizer.end_id] * ends]

    def predict(tokens):
        go.wait()
        time.sleep(0.001)
        answers = (tokens.position_ids[0, tokens.last] == tokens.ends[0, tokens.last])[tokens.lengths > 1].any()
        token = script.pop(0) if answers and len(script) > 1 else script[0] if script else -1
        logits = np.tile(8 * np.eye(vocab, dtype=np.float32)[token], (len(tokens.slots), 1))
        return Prediction(logits.argmax(1), np.full(len(logits), token >= 0), lambda: logits)

    def run():
        with suppress(RunError):
            queue.run(ended.is_set)

    generator = Generator(predict, 2, CONTEXT, job.config.generation, 0)
    queue, prompters = scheduler.Scheduler(generator), (prompter_of(job, model, chat=it) for it in (False, True))
    app = build_app(ServedModel("toy", *prompters, vocab, CONTEXT, job.config.generation), queue, KEY)
    ended = threading.Event()
    go.set()
    say("Hello")
    threading.Thread(target=run, daemon=True).start()
    with socket.create_server(("127.0.0.1", 0)) as listener, serving(app, listener):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0) as client:
            chat, complete = client.chat.completions.create, client.completions.create
            yield SimpleNamespace(url=url, client=client, chat=chat, complete=complete, say=say, go=go, queue=queue)
        ended.set()
        go.set()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_model_is_listed_to_those_who_have_the_key(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("toy").id] == ["toy"]
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")
    stranger = server.client.with_options(api_key="guess")
    for call in (stranger.models.list, lambda: stranger.chat.completions.create(**HELLO)):
        with pytest.raises(openai.AuthenticationError):
            call()


@pytest.mark.parametrize(
    ("options", "text", "reason", "tokens"),
    [
        ({}, "你好, you", "stop", 12),
        ({"max_completion_tokens": 7}, "你好,", "length", 7),
        ({"stop": [", y", "zzz"], "n": 1, "user": "u", "presence_penalty": 0}, "你好", "stop", 9),
    ],
)
def test_a_chat_is_the_same_whole_and_streamed(server, options, text, reason, tokens):
    server.say("你好, you")
    whole = server.chat(**HELLO, **options)
    type(whole).model_validate(whole.to_dict())
    wait_until(lambda: not server.queue._admitted)
    time.sleep(0.05)  # for a step that was under way at the stop string
    server.say("你好, you")
    *chunks, last = server.chat(**HELLO, **options, stream=True, stream_options={"include_usage": True})
    for chunk in (*chunks, last):
        type(chunk).model_validate(chunk.to_dict())
    assert all(chunk.to_dict()["usage"] is None for chunk in chunks)
    choice, parts = whole.choices[0], [chunk.choices[0] for chunk in chunks]
    assert choice.message.content == "".join(part.delta.content for part in parts) == text
    assert [part.finish_reason for part in parts] == [*[None] * (len(parts) - 1), choice.finish_reason]
    assert (choice.finish_reason, parts[0].delta.role, parts[0].delta.content) == (reason, "assistant", "你")
    assert whole.usage == last.usage and (last.usage.prompt_tokens, last.usage.completion_tokens) == (20, tokens)


def test_tool_calls_come_whole_and_streamed_and_their_results_go_back(server):
    server.say(said := f"Let me see.\n{CALL}\n{CALL}")
    whole = server.chat(**HELLO, tools=TOOLS).choices[0]
    server.say(said)
    with server.client.chat.completions.stream(**HELLO, tools=TOOLS) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        calls = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me see.")
        assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [("add", {"a": 1})] * 2
        assert len({call.id for call in calls}) == 2
    result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "2"}
    server.say(CALL)
    reply = server.chat(
        model="toy", messages=[*HELLO["messages"], whole.message, result], tools=TOOLS, tool_choice="none"
    )
    assert reply.choices[0].message.content == CALL


def test_log_probabilities_are_the_models_own(server):
    likeliest = 8 - np.log(np.exp(8) + 261)
    content = server.chat(**HELLO, logprobs=True, top_logprobs=2, temperature=0.1).choices[0].logprobs.content
    assert [(it.token, it.bytes) for it in content] == [(letter, [ord(letter)]) for letter in "Hello"]
    assert [top.logprob for top in content[0].top_logprobs] == pytest.approx([likeliest, likeliest - 8], abs=1e-5)
    server.say("xy")
    choice = server.complete(model="toy", prompt="abx", echo=True, logprobs=1).choices[0]
    assert (choice.text, choice.logprobs.tokens[:-1], choice.logprobs.text_offset) == ("abxxy", [*"abxxy"], [*range(6)])
    assert choice.logprobs.token_logprobs[0] is None and list(choice.logprobs.top_logprobs[1]) == ["x", "b"]
    assert choice.logprobs.token_logprobs[1:] == pytest.approx([likeliest - 8, *[likeliest] * 4], abs=1e-5)


def test_a_client_that_scores_a_prompt_as_the_harness_does_finds_each_token_and_the_likeliest(server):
    server.say("")  # The end token is the likeliest everywhere.
    scored = server.complete(model="toy", prompt="你x", echo=True, logprobs=1, max_tokens=1).choices[0].logprobs
    assert len(scored.token_logprobs[1:-1]) == 3 and scored.tokens[2:4] == ["你", "x"]
    server.say("é")  # whose first byte reads as any other part of a character does
    scored = server.complete(model="toy", prompt="a你", echo=True, logprobs=1, max_tokens=1).choices[0].logprobs
    assert max(scored.top_logprobs[1].values()) == pytest.approx(scored.token_logprobs[1] + 8, abs=1e-5)


def test_several_prompts_are_choices_and_a_seed_decides_their_samples(server):
    server.say("z", ends=False)

    def sampled(prompt, seed):
        whole = server.complete(model="toy", prompt=prompt, temperature=2, seed=seed, max_tokens=8)
        return [choice.text for choice in whole.choices]

    first, same, third = sampled([[5, 6], [5, 6], [7, 8]], seed=-1)
    assert first == same == sampled([5, 6], seed=-1)[0] != sampled([5, 6], seed=2)[0] and third
    assert server.complete(model="toy", prompt="ab").choices[0].text == "z" * 16


BROKEN = {
    "no JSON": (b"{", "Invalid JSON"),
    "no object": (b"[]", "The request"),
    "deep": (b'{"messages": ' + b"[" * 10_000, "Invalid JSON"),
    "half a character": (rb'{"messages": [{"role": "user", "content": "\ud800"}]}', "Invalid JSON"),
    "huge": (b" " * (MAX_BODY_BYTES + 1), "4 MiB"),
    "no messages": ({"messages": []}, "`messages`"),
    "a role": ({"messages": [{"role": "king", "content": "Hi"}]}, "unknown role"),
    "an image": ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not text"),
    "nothing asked": ({"messages": [{"role": "assistant", "content": "Hi"}]}, "nothing to reply to"),
    "long": ({"messages": [{"role": "user", "content": "a" * CONTEXT}]}, "maximum context length is 500"),
    "a long reply": ({"max_tokens": CONTEXT}, "maximum context length is 500"),
    "no reply": ({"max_tokens": 0}, "`max_tokens`"),
    "a type": ({"temperature": "hot"}, "`temperature`"),
    "a penalty that would overflow": ({"repetition_penalty": 1e-320}, "`repetition_penalty`"),
    "a tool": ({"tools": [{"function": 1}], "tool_choice": "required"}, "`tool_choice`"),
    "several choices": ({"n": 2}, "`n`: it is not offered"),
    "a format": ({"response_format": {"type": "json_object"}}, "`response_format`: it is not offered"),
    "an empty prompt": ({"prompt": ""}, "is empty"),
    "no ids": ({"prompt": [[]]}, "token ids"),
    "an id": ({"prompt": [262]}, "from 0 to 261"),
}


def test_a_broken_request_gets_openais_400_and_the_server_goes_on(server):
    def refusal(route, content):
        with pytest.raises(HTTPError) as raised:
            urlopen(Request(f"{server.url}/{route}", content, {"Authorization": f"Bearer {KEY}"}))
        return raised.value.code, json.load(raised.value)["error"]

    for name, (body, cause) in BROKEN.items():
        is_text = isinstance(body, dict) and "prompt" in body
        content = body if isinstance(body, bytes) else json.dumps(body if is_text else HELLO | body).encode()
        status, error = refusal("completions" if is_text else "chat/completions", content)
        assert (status, error["type"]) == (400, "invalid_request_error") and cause in error["message"], name
    assert refusal("embeddings", b"{}")[0] == 404
    assert server.chat(**HELLO).choices[0].message.content == "Hello"


def test_a_full_queue_gives_429_until_clients_leave(server, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_WAITING", 1)
    server.go.clear()
    streams = [server.chat(**HELLO, stream=True) for _ in range(3)]
    with pytest.raises(openai.RateLimitError):
        server.chat(**HELLO)
    for stream in streams:
        stream.close()
    wait_until(lambda: not server.queue._admitted)
    with pytest.raises(openai.APITimeoutError):  # A client that waits for a whole reply can leave too.
        server.chat(**HELLO, timeout=0.5)
    wait_until(lambda: server.queue.served == 4 and not server.queue._admitted)
    server.say("z", ends=False)
    server.go.set()
    assert server.chat(**HELLO, max_tokens=3).choices[0].message.content == "zzz"
    assert not server.queue._running


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_that_fails_leaves_no_client_waiting(server, stream):
    server.say("", ends=False)
    with pytest.raises(openai.APIError, match="The server has stopped"):
        list(server.chat(**HELLO, stream=stream))
