"""The doctor on virtual cards: sound ones, and some with faults planted in their kernels."""

import json

import pytest
import yaml

from mindllm.virtual import aclnn, aclop, mc2, other_operators
from tests.planted import with_faults
from tests.virtual.kit import MINDLLM, environment, trace_of

pytestmark = pytest.mark.prove

SECRET = "wJalrXUtnFEMI-not-a-real-key"
COLLECTIVES = {"AllReduce", "AllGather", "ReduceScatter", "AlltoAll", "AlltoAllV", "Send"}
# Modelled, but launched by no trial: simple elementwise operators, and other forms of products and of LayerNorm.
UNTRIED = {"Adds", "Subs", "Sub", "Divs", "Square", "PowTensorTensor", "ClipByValue", "InplaceFillScalar", "ZerosLike"}
UNTRIED |= {"GeScalar", "GeTensor", "GtScalar", "LeScalar", "NeScalar", "LogicalNot"}
UNTRIED |= {"Addmm", "BatchMatMul", "LayerNorm", "LayerNormGrad"}


def doctor(virtual, recipe, *settings, **options):
    command = [*MINDLLM, "doctor", "--config", recipe, "device=auto", "output_dir=out", *settings, "--json"]
    findings = virtual(*command, **options).json["findings"]
    print(*(f"{it['verdict']} {it['subject']}: {it['detail']}" for it in findings), sep="\n")
    return {finding["subject"]: finding for finding in findings}


def test_on_a_910b_it_tries_what_the_card_models_and_leaves_a_report_and_a_chip_file(
    virtual, cli, tiny_recipe, tmp_path
):
    settings = ["train.precision=bf16", "parallel.dp=2", "ascend.mc2=true"]
    env = environment(AWS_SECRET_ACCESS_KEY=SECRET, HCCL_BUFFSIZE="100", MS_NOTE=f"it is {SECRET}")
    findings = doctor(virtual, tiny_recipe, *settings, flags=["--cards=4", "--chip=910B3", "--trace=trace"], env=env)
    kernels = [subject.split()[0] for subject in findings if subject.endswith("against its composition")]
    assert kernels == ["flash_attention", "rms_norm", "rope", "swiglu", "adamw"]
    assert "after each rank" in findings["a sum over ranks in 16 bits"]["detail"]
    assert "holds its stream" in findings["a send before its receive"]["detail"]
    assert "takes 200 MiB" in findings["a group of ranks"]["detail"]

    calls = {call["call"] for call in trace_of(tmp_path / "trace")}
    modelled = {f"aclnn{name}" for name in aclnn.OPERATORS.keys() - other_operators.ACLNN.keys()}
    modelled |= {f"aclop{name}" for name in aclop.OPERATORS.keys() - other_operators.ACLOP.keys()}
    assert {name[5:] for name in modelled - calls} <= UNTRIED
    assert calls >= {f"Hccl{name}" for name in COLLECTIVES} and calls & mc2.KERNELS.keys()

    report = (tmp_path / "out/doctor/report.json").read_text()
    print(f"{json.loads(report)['seconds']} s, and a report of {len(report):,} characters")
    assert SECRET not in report and json.loads(report)["environment"]["HCCL_BUFFSIZE"] == "100"
    assert len(report) < 65_536  # what an issue on GitHub holds

    chips = tmp_path / "out/doctor/chips.yaml"
    measured = yaml.safe_load(chips.read_text())["chips"]["910B3"]
    assert list(measured) == ["runtime_mib", "tflops", "fp32_tflops", "memory_gbps", "link_gbps"]
    plan = ["plan", "--config", tiny_recipe, "output_dir=out", "train.precision=bf16", "--chip=910B3", "--cards=2"]
    named, unnamed = (
        str(cli(*plan, cwd=tmp_path, env=it).stdout) for it in (environment(MINDLLM_CHIPS=str(chips)), None)
    )
    assert named != unnamed == cli(*plan).stdout


def test_it_passes_on_a_910a(virtual, tiny_recipe):
    findings = doctor(
        virtual, tiny_recipe, "model.family=cpm", "train.precision=fp16", flags=["--chip=910A", "--cards=2"]
    )
    for subject in ("the overflow register", "forced overflow", "an overflow in a sum over ranks"):
        assert findings[subject]["verdict"] == "ok"


def test_it_names_each_kernel_and_collective_that_is_wrong(virtual, tiny_recipe, tmp_path):
    faults = ["LayerNorm's gradient with no epsilon", "a look-up's gradient in 16 bits", "a wrong SwiGLU kernel"]
    faults += ["a decoding kernel that reads past a slot's end", "a ReduceScatter that swaps its parts"]
    faulty = with_faults(tmp_path, *faults)
    findings = doctor(virtual, tiny_recipe, "train.precision=bf16", flags=["--cards=2"], env=faulty, code=1)
    failed = [subject for subject, finding in findings.items() if finding["verdict"] == "FAILED"]
    assert [subject for subject in failed if ", in " not in subject and "CPU" not in subject] == [
        "swiglu against its composition",
        "the kernels for decoding against their composition",
        "LayerNorm's gradient takes the model's epsilon",
        "a frequent token's gradient keeps its digits",
        "ReduceScatter",
    ]
    assert "dropless experts, in fp32" in failed and "experts with a capacity, in fp32" not in failed
