import json
import logging
import os
from pathlib import Path

import pytest

import mindllm
from mindllm import storage
from mindllm.api.job import Job
from mindllm.cli import main
from mindllm.formats.hubs import cached_config
from tests.fuzzing import capped

CONFIGS = Path(__file__).parents[2] / "configs"
BAICHUAN_13B = "model: {family: baichuan2, size: 13b}\nparallel:\n  mp: 3\ntrain:\n  micro_batch: 3\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(text, *arguments, code):
        Path("run.yaml").write_text(text)
        assert main([arguments[0], "--config", "run.yaml", *arguments[1:]]) == code
        return capfd.readouterr()

    return run


@pytest.mark.parametrize("recipe", sorted(CONFIGS.rglob("*.yaml")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_recipe_passes_before_its_files_exist(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert mindllm.check(recipe)["notes"]
    assert list(tmp_path.iterdir()) == []


def test_check_loads_nothing_slow(cli, tiny_recipe):
    done = cli("check", "--config", tiny_recipe, "--json", "seed=7", program=("-X", "importtime", "-m", "mindllm"))
    assert done.json["config"]["seed"] == 7
    assert "mindllm.api.job" in done.stderr
    assert [name for name in ("mindspore", "httpx", "mindllm.launch", "jinja2") if name in done.stderr] == []


def test_json_has_the_resolved_config_and_the_published_size(run):
    result = json.loads(run(BAICHUAN_13B, "check", "parallel.mp=8", "--json", "train.micro_batch=2", code=0).out)
    assert (result["config"]["parallel"]["mp"], result["parameters"]) == (8, 13_896_668_160)


@pytest.mark.parametrize("command", ["check", "train", "rehearse"])
def test_an_impossible_layout_is_refused_with_its_lines_and_the_valid_choices(run, command):
    out, err = run(BAICHUAN_13B, command, "--json", code=2)
    assert out == "" and "Traceback" not in err
    assert "run.yaml:3: parallel.mp: 3 does not divide the model's 40 heads; choose 1, 2, 4 or 8" in err
    assert "run.yaml:5: train.micro_batch:" in err


def test_workers_must_equal_the_layout(run):
    recipe = "model: {family: cpm, size: small}\nparallel: {dp: 4}\ndata: {train: a.txt}"
    Path("a.txt").write_text("Some text.")
    err = run(recipe, "launch", "--workers", "8", code=2).err
    assert (
        "run.yaml:2: parallel: dp 4 x mp 1 x pp 1 needs 4 workers, but this job has 8" in err and "parallel.dp=8" in err
    )


def test_missing_data_is_found_before_the_weights_are_fetched(run):
    recipe = "model: {weights: some/model}\ndata:\n  train: gone.jsonl"
    with capped():
        assert "run.yaml:3: data.train: No data is at gone.jsonl" in run(recipe, "train", code=2).err
    assert "in what could be checked" in run(recipe, "check", code=0).out


@pytest.mark.parametrize("command", ["check", "plan"])
@pytest.mark.parametrize(
    "override",
    [
        *("model.layers=1e9", "model.hidden=1e9", "model.experts=1e6", "model.vocab=1e300", "data.seq_length=1e300"),
        *(
            "train.global_batch=1000000007",
            "parallel.dp=1e9",
            "ascend.max_memory_gb=1e308",
            "chip=none",
            "model.heads=7",
        ),
    ],
)
def test_an_absurd_size_is_refused_at_once(run, command, override):
    with capped():
        err = run("model: {family: gpt_moe, layers: 2, hidden: 8, heads: 2}", command, override, code=2).err
    assert f"override `{override}`: {override.partition('=')[0]}" in err


def test_a_terminal_that_lacks_a_character_gets_its_escape(cli, tiny_recipe):
    done = cli("check", "--config", tiny_recipe, "data.eval=语.txt", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert r"\u8bed.txt does not exist yet" in done.stdout


def test_a_model_in_the_hubs_cache_is_found_where_the_hub_finds_it(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for name, text in (("refs/main", "abc"), ("snapshots/abc/config.json", "{}")):
        storage.write_text(tmp_path / "models--some--model" / name, text)
    assert cached_config("some/model") == tmp_path / "models--some--model/snapshots/abc/config.json"
    assert cached_config("some/not--an--id") is None
    assert cached_config("other/model") is None


@pytest.mark.parametrize(
    ("key", "scheme"),
    [
        *(("model.weights", scheme) for scheme in ("hf", "ms", "https", "modelscop")),
        *((key, "modelscope") for key in ("lora.weights", "tokenizer.path", "data.train")),
        *((key, "hdfs") for key in ("output_dir", "model.strategy", "data.eval", "data.mindrecord.answers")),
    ],
)
def test_an_unknown_scheme_is_refused(run, key, scheme):
    err = run("model: {family: cpm, size: small}", "check", f"{key}={scheme}://me:hush@owner/name", code=2).err
    assert f": {key}" in err and f"'{scheme}://' does not work here" in err
    assert all(known in err for known in ("obs://", "s3://", "modelscope://")) and "hush" not in err


def test_the_compile_cache_takes_no_unknown_scheme(run):
    err = run("model: {family: cpm, size: small}", "check", "ascend.compile_cache=nfs://cache", code=2).err
    assert "ascend.compile_cache: the scheme 'nfs://' does not work here. Name a folder on a disk" in err


def test_a_folder_whose_name_looks_like_a_scheme_is_still_a_folder(run):
    Path("oss:/bucket/run").mkdir(parents=True)
    run("model: {family: cpm, size: small}", "check", "output_dir=oss://bucket/run", code=0)


def test_overrides_keep_their_order_around_flags(run):
    assert (
        json.loads(run("model: {family: cpm, size: small}", "check", "seed=1", "--json", "seed=2", code=0).out)[
            "config"
        ]["seed"]
        == 2
    )


def test_with_no_command_the_help_says_where_to_start(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "Start with `mindllm quickstart`" in capsys.readouterr().err


def test_a_mistake_in_the_model_block_has_its_line(run):
    assert "run.yaml:3: model.size: cpm has no size" in run("model:\n  family: cpm\n  size: 9b", "check", code=2).err


def test_there_is_nothing_to_predict_with_before_training(run):
    err = run("model: {family: cpm, size: small}", "predict", "--prompt", "a", code=2).err
    assert "holds no checkpoint. Train first" in err


def test_a_missing_adapter_is_noted(tiny_recipe, tmp_path):
    (note,) = mindllm.check(tiny_recipe, [f"lora.weights={tmp_path}/typo"])["notes"]
    assert note.startswith(f"the adapter {tmp_path}/typo, in lora.weights, is not")


def test_a_recipe_that_is_named_as_in_a_checkout_points_to_init(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mindllm.UserError, match="`mindllm init` writes the recipes"):
        mindllm.check("configs/baichuan2/quickstart.yaml")


def test_weights_from_before_the_run_come_with_a_warning(chat_model, tmp_path, caplog):
    config = mindllm.Config(output_dir=str(tmp_path), model={"weights": str(chat_model)})
    for overrides in ([], ["data.train=train.jsonl"]):
        Job.load(config, overrides).newest_weights()
        assert ("so this is the model before that run" in caplog.text) == bool(overrides)


def test_a_flag_in_place_of_an_override_is_explained(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--config", "run.yaml", "--lr", "1"])
    assert "key.path=value" in capsys.readouterr().err


def test_a_command_leaves_the_logger_as_it_found_it(run, caplog):
    with caplog.at_level(logging.ERROR, "mindllm"):
        run(BAICHUAN_13B, "check", code=2)
        assert logging.getLogger("mindllm").level == logging.ERROR
