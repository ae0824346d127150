"""`mindllm serve` as a process, under many clients."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest

import mindllm
from mindllm.config import Config, dump_config
from mindllm.errors import UserError
from tests.api.results import assert_as_promised

CLIENTS, NEW_TOKENS = 32, 12


@pytest.fixture
def job(chat_model):
    return Config(device="cpu", model={"weights": str(chat_model)})


def test_a_port_in_use_is_refused_before_the_model_is_opened(job):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="Choose another --host or"):
        mindllm.serve(job, ["model.weights=nowhere"], port=taken.getsockname()[1])


@pytest.mark.ci
def test_every_greedy_reply_is_predicts_among_leavers_and_broken_requests_and_memory_stays_flat(job, tmp_path):
    random = np.random.default_rng(0)
    prompts = ["".join(random.choice(list("abc 好"), size)) + "?" for size in random.integers(1, 200, 40)]
    expected = mindllm.predict(job, prompts=prompts, chat=True, max_new_tokens=NEW_TOKENS)["outputs"]
    (tmp_path / "job.yaml").write_text(dump_config(job))
    command = [sys.executable, "-m", "mindllm", "serve", "--config", "job.yaml", "--port", "0", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    server = subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"MINDLLM_API_KEY": "sesame"}, **pipes)

    def ask(number):
        messages, wanted = [{"role": "user", "content": prompts[number % 40]}], expected[number % 40]

        def chat(**options):
            return client.chat.completions.create(
                model="toy", messages=messages, **{"max_tokens": NEW_TOKENS} | options
            )

        match number % 7:
            case 0:
                with chat(stream=True, max_tokens=150, temperature=1) as stream:
                    next(stream)
            case 1:
                with pytest.raises(openai.BadRequestError):
                    chat(max_tokens=10_000)
            case 2 | 3:
                assert "".join(chunk.choices[0].delta.content for chunk in chat(stream=True)) == wanted["text"]
            case _:
                whole = chat(temperature=0)
                assert whole.choices[0].message.content == wanted["text"]
                assert whole.usage.completion_tokens == len(wanted["token_ids"])

    try:
        url = next(found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+/v1", line)))
        with (
            openai.OpenAI(base_url=url, api_key="sesame", max_retries=0) as client,
            ThreadPoolExecutor(CLIENTS) as pool,
        ):
            resident = []
            for count in (200, 500, 500):
                list(pool.map(ask, range(count)))
                resident.append(psutil.Process(server.pid).memory_info().rss / 2**20)
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="guess").models.list()
        print(f"\nResident after 200, 700 and 1,200 requests: {', '.join(f'{size:.1f}' for size in resident)} MiB")
        assert resident[-1] - resident[0] < 10
        server.send_signal(signal.SIGINT)
        printed, log = server.communicate(timeout=60)
    finally:
        server.kill()
    assert server.returncode == 0 and "Traceback" not in log
    assert_as_promised("serve", json.loads(printed))
