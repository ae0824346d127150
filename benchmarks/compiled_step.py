"""One optimizer step of rank 0 on a virtual card, ours beside MindFormers 1.9's, counted from both traces alike.

python benchmarks/compiled_step.py
python benchmarks/compiled_step.py dp8 dp2mp4 --keep peers
python benchmarks/compiled_step.py dp8 --layers 2 --side mindllm --breakdown
"""

import argparse
import hashlib
import json
import os
import pickle
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

from harness import ROOT, Side, interpreter, print_table, take_turns, verdict

from mindllm.api.job import Job
from mindllm.config import Config
from mindllm.rehearsal.back_end import roomy_card, run_rank
from mindllm.virtual import trace
from mindllm.virtual.card import DTYPES

OURS, PEER, PEER_FP32 = "mindllm", "MindFormers", "with fp32 weights"
LAUNCHES, TRAFFIC, ACLOP, SYNCS = "kernel launches", "other kernels, GB", "launches by aclop", "host syncs"
PEAK, MATMUL, SENT, EXPOSED = "allocator's peak, GiB", "matmul, TFLOP", "sent, GB", "exposed, % of sent"
BREAKDOWN_ROWS = 60

# Plain causal rows, as the peer's are.
COMMON = Config(
    data={"seq_length": 4096, "packing": False, "mask": "segments"},
    train={"steps": 10, "global_batch": 8, "micro_batch": 1, "precision": "bf16"},
    optimizer={"weight_decay": 0.1, "clip_norm": 1.0},
    parallel={"shard_optimizer": True},
)
LLAMA = ("model.family=baichuan2", "model.size=7b", "model.head=plain")
QWEN3_MOE = ("model.family=qwen3_moe", "model.size=30b-a3b")


@dataclass(frozen=True)
class Case:
    overrides: tuple[str, ...]
    ratios: dict  # the most that each figure may be, as a share of the peer's
    syncs: int | None = None  # the most, as a count


CASES = {
    "dp8": Case((*LLAMA, "parallel.dp=8"), {LAUNCHES: 0.5, TRAFFIC: 0.5, ACLOP: 1, PEAK: 0.98, MATMUL: 1, SENT: 1}, 4),
    "dp2mp4": Case(
        (*LLAMA, "parallel.dp=2", "parallel.mp=4", "parallel.sequence=true"),
        {LAUNCHES: 0.55, TRAFFIC: 0.65, ACLOP: 1, PEAK: 1, MATMUL: 1, SENT: 1},
        4,
    ),
    # Eight of its 48 layers, as eight cards cannot hold them all.
    "ep8": Case(
        (*QWEN3_MOE, "model.layers=8", "parallel.dp=8", "parallel.ep=8"),
        dict.fromkeys((LAUNCHES, TRAFFIC, ACLOP, SYNCS, PEAK, MATMUL, SENT, EXPOSED), 1),
    ),
}


def peer_request(config, arch, weights):
    model = {
        "num_hidden_layers": arch.layers,
        "hidden_size": arch.hidden,
        "intermediate_size": arch.ffn,
        "num_attention_heads": arch.heads,
        "num_key_value_heads": arch.kv_heads,
        "head_dim": arch.head_dim or arch.hidden // arch.heads,
        "vocab_size": arch.vocab,
        "seq_length": config.data.seq_length,
        "max_position_embeddings": config.data.seq_length,
        "params_dtype": weights,
    }
    if arch.experts:
        model |= {
            "num_experts": arch.experts,
            "num_experts_per_tok": arch.top_k,
            "moe_intermediate_size": arch.expert_ffn,
            "norm_topk_prob": arch.normalize_top_k,
            "moe_aux_loss_coeff": arch.balance_loss,
            "routed_scaling_factor": arch.router_scale,
        }
    degrees = config.parallel.model_dump(include={"dp", "mp", "ep"})
    return {"task": "run_step", "model": model, **degrees, "micro_batches": config.accumulation}


def run_peer(config, request):
    """Its traced step, pickled."""
    mindspore = distribution("mindspore")
    with tempfile.TemporaryDirectory() as folder:
        traces, out = Path(folder, "traces"), Path(folder, "step")
        traces.mkdir()
        # The peer's environment pins an older MindSpore. It borrows ours, so that both meet the same back end.
        for path in Path(mindspore.locate_file("")).glob("mindspore*"):
            Path(folder, path.name).symlink_to(path)
        environment = roomy_card(config, traces, checks=False)  # The card has no model of some of the peer's kernels.
        environment["PYTHONPATH"] = os.pathsep.join([folder, str(ROOT), environment["PYTHONPATH"]])
        request = request | {"traces": str(traces), "out": str(out)}
        side = Side(interpreter("MINDLLM_MINDFORMERS_PYTHON"), "mindformers_step.py", request, environment)
        (turn,) = take_turns({PEER: side}, 1)[PEER]
        if turn.result != mindspore.version:
            sys.exit(f"The peer ran on MindSpore {turn.result}, and not on {mindspore.version}.")
        return out.read_bytes()


def peer_step(config, arch, weights, keep):
    request = peer_request(config, arch, weights)
    if keep is None:
        return pickle.loads(run_peer(config, request))
    recipe = [request, distribution("mindspore").version, (ROOT / "benchmarks/sides/mindformers_step.py").read_text()]
    path = keep / f"{hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:16]}.pickle"
    if path.exists():
        print(f"The peer's trace with {weights} weights is an earlier run's, from {path}.")
    else:
        keep.mkdir(parents=True, exist_ok=True)
        path.write_bytes(run_peer(config, request))
    return pickle.loads(path.read_bytes())


def figures(side, step):
    launches, cost = trace.launches(step.calls), step.cost()
    if not any("AdamW" in call["call"] for call in launches):
        sys.exit(f"{side} skipped its update, so its trace is not that of a whole step.")
    return {
        LAUNCHES: cost.launches,
        TRAFFIC: cost.kernel_bytes / 1e9,
        ACLOP: sum(call["call"].startswith("aclop") for call in launches),
        SYNCS: cost.host_syncs,
        PEAK: cost.allocator_peak_bytes / 2**30,
        MATMUL: trace.matmul_flops(launches) / 1e12,
        SENT: trace.sent_bytes(step.calls) / 1e9,
        EXPOSED: 100 * (cost.exposed_share or 0),
    }


def shown(figure):
    return f"{figure:,}" if isinstance(figure, int) else f"{figure:.2f}"


def print_comparison(title, sides, case):
    header, rows = [title, *sides], []
    for figure in next(iter(sides.values())):
        rows.append([figure, *(shown(side[figure]) for side in sides.values())])
        if OURS in sides and PEER in sides:
            # Only with fp32 weights does the peer update, and sum micro-batches, as precisely as we do.
            ours, theirs = sides[OURS][figure], sides[PEER_FP32 if figure == PEAK else PEER][figure]
            if figure == SYNCS and case.syncs:
                target = f"as a count, {verdict(ours, at_most=case.syncs)}"
            else:
                target = verdict(round(ours / theirs, 3), at_most=case.ratios.get(figure))
            rows[-1] += [f"{ours / theirs:.3f}", f"beside fp32, {target}" if figure == PEAK and target else target]
    print_table([*header, "ratio", "target"][: len(rows[0])], rows)


def largest_operand(call):
    largest = max(trace.operands(call), key=trace.tensor_bytes, default=None)
    return f"{DTYPES[largest['dtype']]}{largest['shape']}" if largest else ""


def print_breakdown(calls):
    kernels = trace.launches(calls) + [call for call in calls if call.get("way") == "D2D"]
    for describe in (lambda _: "", largest_operand):
        alike = defaultdict(list)
        for call in kernels:
            alike[f"{call['call']} {describe(call)}"].append(call)
        rows = [(name, len(same), trace.kernel_bytes(same) / 1e9) for name, same in alike.items()]
        # Those that weigh most, in launches or in bytes.
        total = trace.kernel_bytes(calls) / 1e9
        rows = sorted(rows, key=lambda row: -max(row[1] / len(kernels), row[2] / total))[:BREAKDOWN_ROWS]
        print_table(("kernel", "launches", "GB"), [(name, shown(count), shown(size)) for name, count, size in rows])
    alike, exposed = defaultdict(list), set(map(id, trace.exposed(calls)))
    for call in trace.collectives(calls):
        alike[f"{call['call']} over {call['size']}"].append(call)
    rows = []
    for name, same in alike.items():
        sizes = (trace.sent_bytes(some) / 1e9 for some in (same, [call for call in same if id(call) in exposed]))
        rows.append((name, shown(len(same)), *map(shown, sizes)))
    print_table(("collective", "calls", SENT, "exposed, GB"), rows)


def run(name, arguments):
    case, layers = CASES[name], [f"model.layers={arguments.layers}"] if arguments.layers else []
    job = Job.load(COMMON, [*case.overrides, *layers, *arguments.set])
    config, arch = job.config, job.architecture()
    steps = {}
    if arguments.side != "mindformers":
        _, steps[OURS] = run_rank(config, arch, 0)
    if arguments.side != "mindllm":
        steps[PEER] = peer_step(config, arch, "bfloat16", arguments.keep)
        steps[PEER_FP32] = peer_step(config, arch, "float32", arguments.keep)
    for side in (OURS, PEER) if arguments.breakdown else ():
        if side in steps:
            print(f"{name}, {side}")
            print_breakdown(steps[side].calls)
    title = f"{name}, {arch.layers} layers, {config.accumulation} micro-batch(es)"
    sides = {side: figures(side, step) for side, step in steps.items()}
    print_comparison(title, sides, Case(case.overrides, {}) if arguments.layers else case)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--layers", type=int, help="cut the model to this many layers; the targets then do not apply")
    parser.add_argument("--side", choices=["mindllm", "mindformers"], help="run only this one")
    parser.add_argument("--breakdown", action="store_true", help="list the costs by kernel, operand and collective")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override our config")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the peer's traces here, and reuse them")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"no case {unknown[0]}; choose from {', '.join(CASES)}")
    print("Counts from MindSpore's back end on a virtual card, with even loads on experts. Nothing is timed or")
    print("extrapolated, and nothing ran on a real card.\n")
    for name in arguments.cases:
        run(name, arguments)


if __name__ == "__main__":
    main()
