import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import log_softmax

from mindllm import runtime
from mindllm.config import Config
from mindllm.config.model import GenerationConfig
from mindllm.errors import RunError
from mindllm.inference.generation import PREFILL_CHUNKS, Prediction, SamplingParams
from tests.checkpoint.test_references import logits_of
from tests.checkpoint.toys import REFERENCES, open_toy
from tests.inference.toys import context_of, generator_on, graphs_of

SCHEMES = ["gpt2", "llama_tied", "bloom"]  # learned positions, RoPE with grouped keys, ALiBi


@pytest.fixture(autouse=True)
def graph_mode():
    runtime.start(Config(device="cpu"))


def prompts_of(*lengths):
    return [np.random.default_rng(length).integers(37, size=length).tolist() for length in lengths]


def recording(predict, calls):
    def record(tokens):
        prediction = predict(tokens)
        calls.append((tokens, prediction.logits()))
        return prediction

    return record


@pytest.mark.parametrize("name", SCHEMES)
def test_the_cache_gives_the_logits_of_transformers(name):
    expected, calls = load_file(REFERENCES / "models" / name / "expected.safetensors"), []
    generator = generator_on(
        recording(graphs_of(name), calls), context_of(open_toy(name).architecture), max_new_tokens=1
    )
    for prompt in expected["input_ids"].tolist():
        generator.submit(prompt, SamplingParams(GenerationConfig(max_new_tokens=1), (), top_logprobs=2, echoes=True))
    events = [generator.step() for _ in expected["input_ids"].T]
    logprobs = log_softmax(expected["logits"], -1)
    for step, each in enumerate(events):
        for row, event in enumerate(each):
            assert event.token == [*expected["input_ids"][row, 1:], logprobs[row, -1].argmax()][step]
            assert event.logprobs.own == pytest.approx(logprobs[row, step, event.token], abs=1e-4)
            assert [id_ for id_, _ in event.logprobs.top] == np.argsort(-logprobs[row, step])[:2].tolist()
    np.testing.assert_allclose(np.stack([logits for _, logits in calls], 1), expected["logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize(("name", "lengths"), [("gpt2", (3, 7, 10)), ("llama_tied", (3, 42, 7)), ("bloom", (35, 3, 7))])
def test_greedy_tokens_are_the_same_batched_alone_and_with_no_cache(name, lengths):
    """The longest prompts take several pieces or fill the context, and the third reuses a row."""
    weights, prompts, calls = open_toy(name), prompts_of(*lengths), []
    context = context_of(weights.architecture)
    batched = generator_on(graphs_of(name), context).replies(prompts, ())
    for prompt, reply in zip(prompts, batched, strict=True):
        assert generator_on(recording(graphs_of(name), calls), context).replies([prompt], ()) == [reply]
        uncached = logits_of(weights, np.array([prompt + reply]))[0, len(prompt) - 1 : -1]
        runtime.start(Config(device="cpu"))
        assert uncached.argmax(1).tolist() == reply
        np.testing.assert_allclose([logits[0] for _, logits in calls[-6:]], uncached, rtol=0, atol=1e-4)


def test_unequal_prompts_stay_finite_in_fp16():
    calls = []
    generator_on(recording(graphs_of("bloom", "fp16"), calls), 48).replies(prompts_of(3, 7), ())
    assert len(calls) == 12 and all(np.isfinite(logits).all() for _, logits in calls)


def counting(tokens):
    """A model that always follows token n with n + 1."""
    following = tokens.input_ids[0, tokens.last] + 1
    return Prediction(following, following < 290, lambda: np.eye(300, dtype=np.float32)[following])


def test_three_graphs_serve_every_length():
    calls, prompts = [], [[length] * length for length in range(1, 200)]
    replies = generator_on(recording(counting, calls), 256).replies(prompts, ())
    assert replies == [list(range(length + 1, length + 7)) for length in range(1, 200)]
    assert {(len(tokens.slots), tokens.width) for tokens, _ in calls} == {
        (2, 1),
        *((1, width) for width in PREFILL_CHUNKS),
    }


def test_a_waiting_prompt_takes_a_slot_as_soon_as_one_is_free():
    calls = []
    replies = generator_on(recording(counting, calls), 32).replies([[10], [3], [2], [1]], {4})
    assert replies[1:] == [[4], [3, 4], [2, 3, 4]] and len(calls) == len(replies[0]) == 6


def test_greedy_tokens_leave_the_logits_where_they_are():
    assert generator_on(lambda tokens: counting(tokens)._replace(logits=None), 32).replies([[3]], {5}) == [[4, 5]]


def test_a_cpu_attends_only_as_far_as_the_longest_slot_is_filled():
    graphs, calls = graphs_of("llama_tied"), []
    generator_on(recording(graphs, calls), 48).replies(prompts_of(29), ())
    assert [graphs.inputs(tokens)[-1].size for tokens, _ in calls] == [32] * 4 + [48] * 2


def test_a_warm_generator_gives_a_lone_request_one_row_and_the_same_tokens():
    calls, prompts = [], prompts_of(4, 20, 5)
    generator = generator_on(recording(graphs_of("llama_tied"), calls), 48)
    generator.warm_up()
    assert generator.replies(prompts, ()) == generator_on(graphs_of("llama_tied"), 48).replies(prompts, ())
    assert calls[-1][0].input_ids.shape == (1, 1)


def test_each_reply_ends_at_its_own_stop_token():
    assert generator_on(counting, 32).replies([[1], [3], [9]], {4}) == [[2, 3, 4], [4], [10, 11, 12, 13, 14, 15]]


def test_a_continued_prompt_is_not_read_again():
    calls, (first, more) = [], prompts_of(20, 4)
    generator = generator_on(recording(graphs_of("llama_tied"), calls), 48)
    longer = first + generator.replies([first], ())[0][:3] + more
    del calls[:]
    reply = generator.replies([longer], ())
    assert calls[0][0].position_ids[0, 0] == 23
    assert reply == generator_on(graphs_of("llama_tied"), 48).replies([longer], ())


def test_the_seed_decides_the_samples_whatever_the_neighbours():
    def sampled(seed, *prompts):
        return generator_on(counting, 32, seed, temperature=1).replies([[1], *prompts], ())

    first, same_prompt = sampled(0, [1])
    assert first == sampled(0, [5, 6, 7])[0] and first != same_prompt and first != sampled(1)[0]


def test_logits_that_are_not_finite_are_an_error():
    with pytest.raises(RunError, match="not finite"):
        generator_on(counting, 32).replies([[288]], ())
