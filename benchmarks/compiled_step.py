"""One optimizer step on rank 0, ours beside MindFormers 1.9's, from the same partitioner and counted by the same code.

python benchmarks/compiled_step.py
python benchmarks/compiled_step.py dp8 dp2mp4
python benchmarks/compiled_step.py dp8 --layers 2 --side mindllm --breakdown
"""

import argparse
import os
import pickle
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path

from harness import ROOT, Side, interpreter, place, print_table, take_turns, verdict

from mindllm.api.job import Job
from mindllm.config import Config
from mindllm.planning.chips import find_chip
from mindllm.rehearsal.compiler import compiler_environment, on_simulated_ranks
from mindllm.rehearsal.counts import count, peak_memory, unroll
from mindllm.rehearsal.graph import TensorType, from_mindir

MATMUL, SENT, TRAFFIC = "matmul, TFLOP", "sent, GB", "other operators, GB"
ACTIVATIONS, MEMORY, COMPILING = "peak activations, GiB", "peak memory, GiB", "time to compile, s"
BREAKDOWN_ROWS = 40

# Baichuan2-7B's shape with a plain head, and a plain causal mask: what MindFormers' Llama computes.
LLAMA = Config(
    model={"family": "baichuan2", "size": "7b", "head": "plain"},
    data={"seq_length": 4096, "packing": False, "mask": "segments"},
    train={"steps": 1, "micro_batch": 1, "precision": "bf16"},
    optimizer={"weight_decay": 0.1, "clip_norm": 1.0},
)
DP8 = ("parallel.dp=8", "parallel.shard_optimizer=true")
DP2_MP4 = ("parallel.dp=2", "parallel.mp=4", "parallel.sequence=true", "parallel.shard_optimizer=true")
RECIPE_7B, RECIPE_13B = (ROOT / f"configs/baichuan2/finetune_{size}_64gb.yaml" for size in ("7b", "13b"))


@dataclass(frozen=True)
class Case:
    config: Config | Path
    overrides: tuple[str, ...] = ()
    peer: dict | None = None  # MindFormers' parallel settings besides the degrees
    targets: dict = field(default_factory=dict)  # the most that each figure may be, as a share of the peer's


CASES = {
    "dp8": Case(
        LLAMA, (*DP8, "train.global_batch=8"), {}, {MATMUL: 1, SENT: 1, TRAFFIC: 0.55, ACTIVATIONS: 1, COMPILING: 0.7}
    ),
    "dp2mp4": Case(
        LLAMA, (*DP2_MP4, "train.global_batch=2"), {}, {MATMUL: 0.85, SENT: 0.85, TRAFFIC: 0.5, ACTIVATIONS: 1}
    ),
    # By default MindFormers splits neither the vocabulary nor the stream over mp. It can do both.
    "dp2mp4-split": Case(LLAMA, (*DP2_MP4, "train.global_batch=2"), {"vocab_emb_dp": False, "use_seq_parallel": True}),
    "7b": Case(RECIPE_7B, ("model.weights=null",)),
    "13b": Case(RECIPE_13B, ("model.weights=null",)),
    "7b-micro8": Case(RECIPE_7B, ("model.weights=null", "train.global_batch=16")),
    "13b-micro8": Case(RECIPE_13B, ("model.weights=null", "train.global_batch=8")),
}


@lru_cache(maxsize=1)  # two cases differ only in the peer
def compile_ours(config, arch):
    """The graph, and the seconds from the first constructor to the end of the compile, as the peer's are taken."""
    from compiled_step import _compile_rank  # under a name that the compiling process can import

    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")]))
    return on_simulated_ranks(config, [0], partial(_compile_rank, config, arch))[0]


def _compile_rank(config, arch, world):
    from mindllm.runtime._mindspore import compiled_graph
    from mindllm.training.engine import TrainEngine

    started = time.perf_counter()
    engine = TrainEngine(config, arch, world)
    engine.compile_step()
    seconds = time.perf_counter() - started
    return from_mindir(compiled_graph(engine.cell)), seconds


def compile_peer(settings, config, arch):
    import mindspore
    from mindspore.train.mind_ir_pb2 import ModelProto

    model = {
        "num_layers": arch.layers,
        "hidden_size": arch.hidden,
        "num_heads": arch.heads,
        "intermediate_size": arch.ffn,
        "vocab_size": arch.vocab,
        "seq_length": config.data.seq_length,
    }
    parallel = {"data_parallel": config.parallel.dp, "model_parallel": config.parallel.mp, **settings}
    with tempfile.TemporaryDirectory() as folder:
        # The peer's environment pins an older MindSpore. It borrows ours, so that both meet the same partitioner.
        Path(folder, "mindspore").symlink_to(mindspore.__path__[0])
        environment = compiler_environment(find_chip(config.chip))
        environment["PYTHONPATH"] = os.pathsep.join([folder, str(ROOT), environment["PYTHONPATH"]])
        out = Path(folder, "graph")
        request = {"task": "compile_step", "model": model, "parallel": parallel, "out": str(out)}
        side = Side(interpreter("MINDLLM_MINDFORMERS_PYTHON"), "mindformers_step.py", request, environment)
        compiling, _ = take_turns({"MindFormers": side}, 2)["MindFormers"]
        if compiling.result != mindspore.__version__:
            sys.exit(f"The peer compiled with MindSpore {compiling.result}, and not with {mindspore.__version__}.")
        return from_mindir(ModelProto.FromString(out.read_bytes())), compiling.seconds


def kept(path, compile_step):
    if path is None:
        return compile_step()
    if path.exists():
        print(f"The peer's graph and its time are an earlier run's, from {path}.")
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(compile_step()))
    return pickle.loads(path.read_bytes())


def counts(calls, parallel):
    counts = count(calls, parallel)
    return {
        MATMUL: counts.matmul_flops / 1e12,
        SENT: counts.sent_bytes.total() / 1e9,
        TRAFFIC: counts.traffic_bytes / 1e9,
    }


def figures(calls, parallel, seconds):
    memory = peak_memory(calls)
    peaks = {ACTIVATIONS: memory.transient / 2**30, MEMORY: memory.peak / 2**30}
    return counts(calls, parallel) | peaks | {COMPILING: seconds}


def largest_tensor(call):
    results = (call.type,) if isinstance(call.type, TensorType) else call.type or ()
    operands = [kind for operand in call.operand_types for kind in (operand if type(operand) is tuple else (operand,))]
    tensors = [kind for kind in (*results, *operands) if isinstance(kind, TensorType)]
    largest = max(tensors, key=lambda kind: kind.bytes, default=None)
    return f"{largest.dtype}{list(largest.shape)}" if largest else ""


def print_breakdown(calls, parallel):
    times, amounts = Counter(), {figure: Counter() for figure in (TRAFFIC, SENT, MATMUL)}
    for call in calls:
        key = call.node.operator, place(call.node.scope), largest_tensor(call)
        times[key] += 1
        for figure, amount in counts([call], parallel).items():
            amounts[figure][key] += amount
    by_operator = Counter()
    for (operator, *_), amount in amounts[TRAFFIC].items():
        by_operator[operator] += amount
    print(
        f"{TRAFFIC}:", ", ".join(f"{name} {size:.1f}" for name, size in by_operator.most_common() if size > 0.05), "\n"
    )
    for figure, amount in amounts.items():
        top = [(key, size) for key, size in amount.most_common(BREAKDOWN_ROWS) if size > amount.total() / 1000]
        rows = [(*key, str(times[key]), f"{size:.2f}") for key, size in top]
        print_table(("operator", "place", "largest tensor", "calls", figure), rows)


def print_comparison(name, sides, targets):
    rows = [[figure, *(f"{side[figure]:.2f}" for side in sides.values())] for figure in next(iter(sides.values()))]
    if len(sides) == 1:
        return print_table((name, *sides), rows)
    for row in rows:
        ratio = sides["mindllm"][row[0]] / sides["mindformers"][row[0]]
        row += [f"{ratio:.3f}", verdict(ratio, at_most=targets.get(row[0]))]
    print_table((name, *sides, "ratio", "target"), rows)


def run(name, arguments):
    case, layers = CASES[name], [f"model.layers={arguments.layers}"] if arguments.layers else []
    job = Job.load(case.config, [*case.overrides, *layers, *arguments.set])
    config, arch = job.config, job.architecture()
    compilers = {"mindllm": partial(compile_ours, config, arch)}
    if case.peer is not None:
        path = arguments.keep and arguments.keep / f"{name}_{arch.layers}_layers.pickle"
        compilers["mindformers"] = partial(kept, path, partial(compile_peer, case.peer, config, arch))
    sides = {}
    for side, compile_step in compilers.items():
        if arguments.side in (side, None):
            graph, seconds = compile_step()
            calls = unroll(graph, config.accumulation)
            sides[side] = figures(calls, config.parallel, seconds)
            if arguments.breakdown:
                print(f"{name}, {side}")
                print_breakdown(calls, config.parallel)
    if sides:
        title = f"{name}, {arch.layers} layers, {config.accumulation} micro-batch(es)"
        print_comparison(title, sides, {} if arguments.layers else case.targets)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--layers", type=int, help="cut the model to this many layers; the targets then do not apply")
    parser.add_argument("--side", choices=["mindllm", "mindformers"], help="compile only this one")
    parser.add_argument("--breakdown", action="store_true", help="list the costs by operator and place")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override our config")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the peer's graphs here, and reuse them")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"no case {unknown[0]}; choose from {', '.join(CASES)}")
    print(
        "Counts from the compiled graphs, before back-end fusion. Only the compile is timed; nothing ran on a card.\n"
    )
    for name in arguments.cases:
        run(name, arguments)


if __name__ == "__main__":
    main()
