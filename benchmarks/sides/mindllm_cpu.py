"""mindllm in fp32 on CPU, with the tasks of transformers_cpu.py."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import numpy as np
from tenacity import Retrying, stop_after_attempt, wait_fixed
from turns import peak_gib, serve

import mindllm
from mindllm import checkpoint, runtime
from mindllm.config import Config
from mindllm.data.types import Batch


def start(weights, **settings):
    """As in `train`, this comes before MindSpore is imported."""
    config = Config(device="cpu", model={"weights": weights}, **settings)
    return config, runtime.start(config), checkpoint.open_weights(weights, config.model)


def plain_batch(ids):
    inputs, labels = ids[:, :-1], ids[:, 1:]
    positions = np.indices(inputs.shape, np.int32)[1]
    return Batch(inputs, positions, np.ones_like(inputs), labels, np.full(inputs.shape, 1 / inputs.size, np.float32))


def train(weights, tokens, jit_level, **optimizer):
    tokens = np.load(tokens)
    data = {"seq_length": tokens.shape[2] - 1, "packing": False, "mask": "segments"}
    settings = {"train": {"global_batch": tokens.shape[1]}, "ascend": {"jit_level": jit_level}}
    config, world, source = start(weights, data=data, optimizer=optimizer, **settings)
    from mindllm.training.engine import TrainEngine
    from mindllm.training.step_io import StepArgs

    engine = TrainEngine(config, source.architecture, world)
    engine.compile()
    engine.load(source)
    yield
    for done, feed in enumerate(engine.prefetch(enumerate(map(plain_batch, tokens), 1))):
        result = engine.step(feed, StepArgs(done + 1, config.optimizer.lr, loss_scale=1, updates=done))
        yield {"loss": result.loss, "peak_gib": peak_gib()}


def decode(weights, prompts, new_tokens):
    config, world, source = start(weights, generation={"max_new_tokens": new_tokens})
    from mindllm.inference.engine import InferenceEngine

    _, rows, length = np.shape(prompts)
    generator = InferenceEngine(config, source.architecture, world, source).generator(rows, length + new_tokens)
    yield
    for batch in prompts:
        yield generator.replies(batch, stop_ids=())


def answer(weights, rounds):
    """Each client sends its next request once it has the last one's reply. The server is a thread of this process."""
    rounds = json.loads(Path(rounds).read_bytes())
    clients, context = len(rounds[0][0]), max(len(ids) + limit for it in rounds for each in it for ids, limit in each)
    config = Config(device="cpu", model={"weights": weights}, generation={"batch": clients, "max_length": context})
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    threading.Thread(target=mindllm.serve, args=[config], kwargs={"port": port}, daemon=True).start()

    def ask(prompt, limit):
        body = json.dumps({"prompt": prompt, "max_tokens": limit}).encode()
        reply = json.load(urlopen(f"http://127.0.0.1:{port}/v1/completions", body))
        return reply["choices"][0]["text"], reply["usage"]["completion_tokens"]

    Retrying(wait=wait_fixed(1), stop=stop_after_attempt(60))(ask, [100], 1)
    yield
    with ThreadPoolExecutor(clients) as pool:
        for batches in rounds:
            by_client = pool.map(lambda *own: [ask(*request) for request in own], *batches)
            yield [reply for batch in zip(*by_client, strict=True) for reply in batch]


def profile(folder, of, **request):
    """One turn of a task, under MindSpore's profiler, after one that warms up."""
    turns = {"train": train, "decode": decode, "answer": answer}[of](**request)
    next(turns)
    next(turns)
    yield
    import mindspore as ms

    handler = ms.profiler.tensorboard_trace_handler(folder)
    with ms.profiler.profile(activities=[ms.profiler.ProfilerActivity.CPU], on_trace_ready=handler):
        next(turns)
    yield


if __name__ == "__main__":
    serve(train, decode, answer, profile)
