"""A rehearsal's second stage. Each case is launched in one of the runtime's modes, and resumed in the other."""

from functools import partial

import pytest

from mindllm import virtual
from mindllm.rehearsal import proof
from mindllm.rehearsal.launches import Launches, launch_and_compare
from tests.jobs import DPO, GLM4_MOE, INTERLEAVED, toy
from tests.virtual.races import assert_no_races

SEQUENCE = "parallel.mp=2 parallel.sequence=true"
EXPERTS = "model.family=gpt_moe parallel.dp=2 parallel.ep=2"
QWEN3 = "model.family=qwen3 model.kv_heads=2 model.head_dim=32"
CASES = {
    "cpm-mp": "model.family=cpm parallel.mp=2 chip=910A train.precision=fp16 model.dropout=0.1",
    "baichuan-pp": "model.family=baichuan model.position_scheme=alibi parallel.pp=2 train.precision=bf16",
    "baichuan2-pp-910a": "parallel.pp=2 chip=910A train.precision=fp16",
    "baichuan2-dp": "parallel.dp=2 parallel.shard_optimizer=true model.z_loss=0.01 model.mtp_depth=1",
    "baichuan2-accumulators": "parallel.dp=2 parallel.shard_optimizer=true parallel.shard_accumulators=true "
    "model.z_loss=0.01",
    "bloom-sequence": f"model.family=bloom {SEQUENCE} parallel.recompute=selective",
    "gpt2-pp": "model.family=gpt2 parallel.pp=2 model.dropout=0.1 parallel.recompute=full ascend.sink=false",
    "gpt2-interleaved": f"model.family=gpt2 {INTERLEAVED} parallel.dp=2 parallel.shard_optimizer=true "
    "train.global_batch=16 train.precision=bf16",
    "llama-interleaved-accumulators": f"model.family=llama {INTERLEAVED} parallel.dp=2 parallel.shard_optimizer=true "
    "parallel.shard_accumulators=true",
    "gpt_moe-ep": f"{EXPERTS} model.top_k=2",
    "gpt_moe-ep-910a": f"{EXPERTS} chip=910A train.precision=fp16",
    "gpt_moe-ep-bf16": f"{EXPERTS} train.precision=bf16",
    "llama-lora": "model.family=llama lora.rank=4 lora.dropout=0.1 parallel.dp=2 train.micro_batch=4 "
    "parallel.fp32_reduce=true train.precision=bf16",
    "llama-lora-tables": "model.family=llama lora.targets=all lora.modules_to_save=[embedding,head] parallel.mp=2",
    "gpt2-lora-tied": "model.family=gpt2 lora.modules_to_save=head model.mtp_depth=1 parallel.pp=2",
    "qwen3-sequence": f"{QWEN3} {SEQUENCE} parallel.shard_optimizer=true parallel.recompute=selective "
    "train.precision=bf16",
    "qwen3-pp": f"{QWEN3} parallel.pp=2 parallel.mp=2 parallel.recompute=full model.rope_scaling.kind=yarn "
    "model.rope_scaling.factor=4",
    "qwen3-dp": f"{QWEN3} parallel.dp=2 parallel.shard_optimizer=true",
    "mistral-band": "model.family=mistral model.sliding_window=5 model.rope_scaling.kind=dynamic model.positions=8 "
    "model.rope_scaling.factor=4 train.precision=bf16 data.mask=segments data.packing=false",
    "qwen3-packed": f"{QWEN3} parallel.dp=2 train.precision=bf16 data.mask=segments",
    "qwen3-cp": f"{QWEN3} parallel.cp=2 parallel.shard_optimizer=true parallel.loss_chunks=3",
    "qwen3-cp-one-micro-batch": f"{QWEN3} parallel.cp=2 parallel.shard_optimizer=true parallel.recompute=full "
    "train.precision=bf16 data.mask=segments train.global_batch=2",
    "qwen3-gathered-keys": f"{QWEN3} parallel.cp=4 parallel.shard_optimizer=true parallel.recompute=full "
    "train.precision=bf16 data.mask=segments parallel.loss_chunks=2",
    "dpo-dp-mp": f"{DPO} parallel.dp=2 parallel.mp=2 parallel.shard_optimizer=true",
    "dpo-pp": f"{DPO} parallel.pp=2 train.precision=bf16 data.mask=segments lora.rank=2",
    "glm4_moe-lora": f"{GLM4_MOE} lora.targets=all parallel.dp=2 train.precision=fp16",
    "qwen2-sequence": f"model.family=qwen2 model.kv_heads=2 {SEQUENCE} train.precision=bf16 chip=910C "
    "data.packing=false data.mask=segments",
}


@pytest.mark.prove
@pytest.mark.parametrize("settings", CASES.values(), ids=CASES)
def test_each_family_and_each_kind_of_parallelism(settings, monkeypatch, tmp_path):
    monkeypatch.setattr(virtual, "environment", partial(virtual.environment, trace=tmp_path))
    result = launch_and_compare(*toy(settings))
    print(f"\n{result.largest}")
    assert result.failure is None
    assert result.largest.keys() == {"loss", "gradient norm", "held-out loss", "tensor"}
    # No run is compared with itself. Norms cannot show that: in fp32 they differ in their last bit, or not at all.
    assert all(difference > 0 for kind, difference in result.largest.items() if kind != "gradient norm")
    assert_no_races(tmp_path)


@pytest.fixture
def launched(monkeypatch):
    """Gives the rehearsal's notes, and the layout that it would launch on a host that holds `most` ranks."""

    def rehearse(most, *settings):
        layouts, passed = [], Launches("", 0, "fp32")
        config, arch = toy(*settings)
        replayed = proof.Rehearsal("", config.parallel.cards, None, {}, [])
        monkeypatch.setattr(proof, "compile_and_replay", lambda *_, **__: replayed)
        monkeypatch.setattr(proof, "most_ranks", lambda: most)
        monkeypatch.setattr(proof, "launch_and_compare", lambda job, _: layouts.append(job.parallel) or passed)
        return proof.rehearse(config, arch).notes, layouts

    return rehearse


def test_a_layout_too_large_for_the_host_keeps_each_kind_and_says_so(launched):
    large = "model.family=gpt_moe model.layers=4 train.global_batch=16 parallel.ep=4 "
    large += "parallel.dp=4 parallel.mp=2 parallel.pp=2"
    (note,), (layout,) = launched(9, large)
    assert (layout.dp, layout.mp, layout.pp, layout.ep) == (2, 2, 2, 2) and note.endswith(
        "keeps each kind of parallelism."
    )
    assert launched(5, large)[0][0].endswith("which leaves out dp and ep.")
    assert launched(16, large)[0] == []


@pytest.mark.parametrize(
    ("setting", "machine", "reason"),
    [("ascend.jit_level=O1", "x86_64", "jit level O1 generates device code"), ("", "aarch64", "untried on aarch64")],
)
def test_what_is_left_out_is_named(launched, monkeypatch, setting, machine, reason):
    monkeypatch.setattr("platform.machine", lambda: machine)
    (note,), layouts = launched(8, setting)
    assert note.startswith("The launch on virtual cards is left out") and reason in note and not layouts
