"""The package in examples/extension, and packages that are broken."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mindllm
from mindllm import UserError, extensions, families
from mindllm.config.loading import with_overrides
from mindllm.families import find_family
from mindllm.spec.decoder import logical_tensors
from mindllm.training.callbacks import watching

EXAMPLE = Path(__file__).parents[1] / "examples" / "extension"

PHI_IN_TRANSFORMERS = """
import json, sys, torch, transformers
model, found = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
assert type(model).__name__ == "Phi3ForCausalLM" and not any(found.values()), found
ids, labels = torch.tensor(json.loads(sys.argv[2]))
print(torch.nn.functional.cross_entropy(model(ids).logits.flatten(0, 1), labels.flatten()).item())
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leaves what pip would: modules, and beside them the metadata that declares their entry points."""
    (site := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)

    def install_package(name, entry_points, code=None):
        (metadata := site / f"{name}-1.0.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(entry_points)
        if code is None:
            shutil.copytree(EXAMPLE / name, site / name)
        else:
            (site / f"{name}.py").write_text(f"from mindllm import *\n{code}")
        return site

    yield install_package
    extensions.load.cache_clear()
    families._installed.cache_clear()
    for name in [name for name in sys.modules if name.startswith(("mindllm_example", "theirs"))]:
        del sys.modules[name]


@pytest.fixture
def example(install):
    declared = (EXAMPLE / "pyproject.toml").read_text().split("[project.entry-points.")[1:]
    return install("mindllm_example", "".join(f"[{table}" for table in declared).replace('"', ""))


@pytest.fixture
def job(tiny_recipe, tmp_path, monkeypatch):
    """The example's config, on tickets made of real text."""
    monkeypatch.chdir(tmp_path)
    texts = [json.loads(line)["text"] for line in tiny_recipe.with_name("train.jsonl").read_text().splitlines()]
    tickets = [{"subject": text[:10], "body": text[10:30], "resolution": text[30:70]} for text in texts]
    Path("tickets.jsonl").write_text("".join(json.dumps(ticket) + "\n" for ticket in tickets))
    return EXAMPLE / "run.yaml"


def config(*overrides):
    return with_overrides(mindllm.Config(), overrides)[0]


def test_the_family_has_the_published_size_and_its_own_tensor_names(example):
    assert mindllm.check(config("model={family: phi, size: 14B}", "device=cpu"))["parameters"] == 14_659_507_200
    phi = find_family("phi")
    stored = phi.names["hf"].stored_tensors(phi.smallest)
    assert stored["model.layers.39.self_attn.qkv_proj.weight"].shape == (5120 + 2 * 1280, 5120)
    assert sum(len(tensor.parts) for tensor in stored.values()) == len(logical_tensors(phi.smallest))


def test_the_format_is_prepared_again_when_its_code_changes(example, job):
    def trained():
        return [row["labels"] for row in mindllm.show(job, rows=2)["rows"]]

    before, module = trained(), example / "mindllm_example/tickets.py"
    assert all(row[0] == -100 and max(row) > 0 for row in before)
    module.write_text(module.read_text().replace('"content": ticket["resolution"]', '"content": "No."'))
    extensions.load.cache_clear()
    del sys.modules["mindllm_example.tickets"]
    assert trained() != before


@pytest.mark.parametrize(
    ("ticket", "cause"), [({"resolution": None}, "the ticket is still open"), ({}, "the field 'resolution' is missing")]
)
def test_a_record_that_the_format_refuses_is_named(example, job, ticket, cause):
    Path("tickets.jsonl").write_text("\n" + json.dumps(ticket))
    with pytest.raises(UserError, match=f"tickets.jsonl, line 2: {cause}. Mend the record"):
        mindllm.check(job)


def test_the_callback_sees_the_steps_and_the_end_even_after_an_error(example, tmp_path):
    with pytest.raises(KeyError), watching(config(f"output_dir={tmp_path}", "train.callbacks=status"), 6, 0) as notify:
        notify({"step": 7, "loss": 1.5})
        assert (tmp_path / "status.txt").read_text() == "running: step 7, loss 1.500\n"
        raise KeyError
    assert (tmp_path / "status.txt").read_text() == "ended: step 7, loss 1.500\n"


def test_a_callback_that_fails_harms_neither_the_run_nor_the_others(example, install, tmp_path, caplog):
    code = "class Bad(Callback):\n    def on_step(self, metrics):\n        metrics.clear()\n        1 / 0"
    install("theirs", "[mindllm.callbacks]\nbad = theirs:Bad", code)
    with watching(config(f"output_dir={tmp_path}", "train.callbacks=[bad, status]"), 0, 0) as notify:
        notify({"step": 1, "loss": 2.0})
        notify({"step": 2, "loss": 1.0})
    assert caplog.messages == ["The callback bad failed, and gets no more steps."] and "ZeroDivision" in caplog.text
    assert (tmp_path / "status.txt").read_text() == "ended: step 2, loss 1.000\n"


@pytest.mark.parametrize("key", ["model.family", "data.format", "train.callbacks"])
@pytest.mark.parametrize("name", ["theirs", "theirs:thing", "theirs.thing"])
def test_a_config_cannot_name_a_module(install, key, name):
    install("theirs", "", "thing = 1")
    with pytest.raises(UserError, match=f"{key}.*(no family|is not among)"):
        mindllm.check(config("model={family: llama, size: 7b}", f"{key}={name}"))
    assert "theirs" not in sys.modules


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import absent", "No module named 'absent'"),
        ("X = 1", "expected a mindllm.DerivedFamily"),
        ("X = DerivedFamily(base='llama', sizes={}, model_type='x')", "`sizes` is empty"),
        ("X = DerivedFamily(base='llama', sizes={'s': {'depth': 2}}, model_type='x')", "depth"),
        ("X = DerivedFamily(base='llama', sizes=S, model_type='x', tensors={'a': ['wq']})", "has 'wq' in its name"),
        ("X = DerivedFamily(base='llama', sizes=S, model_type='x', tensors={'k_proj': ['q_proj']})", "two tensors"),
    ],
)
def test_a_broken_family_is_blamed_on_its_package(install, code, cause):
    install("theirs", "[mindllm.families]\nx = theirs:X", f"S = {{'s': {{'size': '7b'}}}}\n{code}")
    with pytest.raises(UserError, match=f"(?s){cause}.*uninstall the package theirs"):
        find_family("x")


def test_two_packages_cannot_share_a_name_and_none_replaces_ours(example, install):
    install("theirs", "[mindllm.families]\nphi = theirs:X\nllama = theirs:X", "")
    assert find_family("llama").model_type == "llama"
    with pytest.raises(UserError, match="mindllm_example and theirs each add `phi`"):
        find_family("phi")


@pytest.mark.ci
def test_the_example_installs_trains_and_computes_what_transformers_does(cli, job, torch_python, tmp_path, monkeypatch):
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    cli("install", "--target", tmp_path / "site", source, program=["-m", "pip"])
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    cli("train", "--config", job)
    assert Path("output/tickets/status.txt").read_text().startswith("ended: step 20, loss")

    cli("export", "--config", job, "--to", "hf", "--out", "hf")
    Path("few.jsonl").write_text("".join(Path("tickets.jsonl").read_text().splitlines(keepends=True)[:4]))
    reread = ["--config", job, "model={family: null, weights: hf}", "output_dir=again", "--json"]
    reread.append("data={train: [], eval: few.jsonl, packing: false}")
    rows = cli("show", *reread, "--rows", 4).json["rows"]
    batch = json.dumps([[row[key] for row in rows] for key in ("input_ids", "labels")])
    theirs = subprocess.check_output([torch_python, "-c", PHI_IN_TRANSFORMERS, "hf", batch], text=True)
    assert cli("eval", *reread).json["loss"] == pytest.approx(float(theirs), rel=1e-5)
