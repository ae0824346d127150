"""mindllm in fp32 on CPU, with the tasks of transformers_cpu.py."""

import numpy as np
from turns import peak_gib, serve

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


def profile(folder, of, **request):
    """One turn of a task, under MindSpore's profiler, after one that warms up."""
    turns = {"train": train, "decode": decode}[of](**request)
    next(turns)
    next(turns)
    yield
    import mindspore as ms

    handler = ms.profiler.tensorboard_trace_handler(folder)
    with ms.profiler.profile(activities=[ms.profiler.ProfilerActivity.CPU], on_trace_ready=handler):
        next(turns)
    yield


if __name__ == "__main__":
    serve(train, decode, profile)
