"""Each command with URLs in place of paths, against a real S3 server."""

import json
import shutil

import numpy as np
import pytest

import mindllm
from mindllm import storage
from mindllm.api.job import Job
from mindllm.checkpoint import latest_checkpoint
from mindllm.compat.mindformers_keys import PET
from mindllm.config.data import DataConfig, Source
from mindllm.data import checks
from mindllm.data.sources import locate
from mindllm.errors import UserError
from tests.checkpoint.toys import REFERENCES, assert_identical, contents, open_toy
from tests.compat.kit import RECIPE, RUN, counting_rows

pytestmark = pytest.mark.ci


@pytest.fixture
def recipe(bucket, tiny_recipe):
    """A config in the bucket, with its base, its data and its output there too."""
    data = bucket.put_folder(tiny_recipe.parent, "data")
    bucket.write("configs/base.yaml", tiny_recipe.read_text().replace(str(tiny_recipe.parent), data).encode())
    bucket.write("configs/toy/run.yaml", f"base_config: ../base.yaml\noutput_dir: {bucket.url}/run\n".encode())
    return f"{bucket.url}/configs/toy/run.yaml"


@pytest.fixture
def lose_disk(tmp_path):
    return lambda: shutil.rmtree(tmp_path / "cache")


def downloaded(bucket):
    root = storage.local_path(bucket.url)
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())


def test_check_looks_into_small_data_and_leaves_large_data_alone(bucket, recipe, monkeypatch):
    assert mindllm.check(recipe)["notes"] == []
    bucket.write("bad.jsonl", b'{"text": "a"}\n{"text": \n')
    with pytest.raises(UserError, match=r"bad\.jsonl, line 2"):
        mindllm.check(recipe, [f"data.train={bucket.url}/bad.jsonl"])
    with pytest.raises(UserError, match="would be read as data"):
        mindllm.check(recipe, [f"data.train={bucket.url}"])
    with pytest.raises(UserError, match=f"{bucket.url}/absent.yaml: cannot read"):
        mindllm.check(f"{bucket.url}/absent.yaml")
    monkeypatch.setattr(checks, "_DOWNLOAD_BYTES", 0)
    bucket.write("large.txt", b"text")
    assert "was not looked at" in mindllm.check(recipe, [f"data.train={bucket.url}/large.txt"])["notes"][0]
    assert "large.txt" not in downloaded(bucket)


def test_prepared_rows_and_the_tokenizer_outlive_the_disk(bucket, recipe, lose_disk, monkeypatch):
    shown = mindllm.show(recipe)
    mindllm.prepare(recipe)
    assert "tokenizer.model" in bucket.names("run/tokenizer/")
    lose_disk()
    monkeypatch.setattr("mindllm.data.preparation.builder.ShardWriter", None)
    monkeypatch.setattr("mindllm.data.vocabulary.train_tokenizer", None)
    assert mindllm.show(recipe) == shown
    folder = next(key for key in bucket.names() if key.startswith("run/data/train-")).rpartition("/")[0]
    lose_disk()
    named = [f"data.train={bucket.url}/{folder}", f"tokenizer.path={bucket.url}/run/tokenizer", "data.eval=[]"]
    assert mindllm.show(recipe, [*named, f"output_dir={bucket.url}/other"]) == shown


@pytest.mark.parametrize(
    ("source", "needed"),
    [
        ("a.mindrecord", ["a.mindrecord", "a.mindrecord.db"]),
        ("m.v1", ["m.v1.bin", "m.v1.idx"]),
        ("m.v1.bin", ["m.v1.bin", "m.v1.idx"]),
        ("dev.json", ["dev.json", "dev_answer.csv"]),
    ],
)
def test_a_source_comes_with_its_companions_alone(bucket, source, needed):
    for name in ["a.mindrecord", "a.mindrecord.db", "m.v1.bin", "m.v1.idx", "m.v2.bin", "dev.json", "dev_answer.csv"]:
        bucket.write(name, b"x")
    assert len(locate(Source(path=f"{bucket.url}/{source}"), DataConfig()).files) == 1
    assert downloaded(bucket) == needed


def test_published_weights_are_sketched_converted_and_read_back(bucket, tmp_path, lose_disk):
    url = bucket.put_folder(REFERENCES / "models/gpt2", "gpt2")
    bucket.write("gpt2/pytorch_model.bin", b"a second form of the same weights")
    config = mindllm.Config(output_dir=f"{bucket.url}/run", model={"weights": url}, data={"seq_length": 8})
    assert Job.load(config).architecture() == open_toy("gpt2").architecture
    assert downloaded(bucket) == ["gpt2/config.json"]
    assert mindllm.export(config, to="hf", out=f"{bucket.url}/copy")["weights"] == url
    assert "gpt2/pytorch_model.bin" not in downloaded(bucket)
    copy = open_toy("gpt2", bucket.get_folder("copy", tmp_path / "copy"))
    assert_identical(contents(copy), contents(open_toy("gpt2")))
    with pytest.raises(UserError, match="not empty"):
        mindllm.export(config, to="hf", out=f"{bucket.url}/copy")
    with pytest.raises(UserError, match=f"nothing at {url}x"):
        mindllm.export(config, [f"model.weights={url}x"], to="hf", out=tmp_path / "none")


def test_train_adapt_evaluate_predict_and_export(bucket, recipe, cli, tmp_path, lose_disk):
    def run(*arguments):
        result = cli(*arguments, "--config", recipe, "--json").json
        lose_disk()
        return result

    assert run("train")["checkpoint"] == f"{bucket.url}/run/checkpoints/step_000006"
    base = latest_checkpoint(bucket.get_folder("run", tmp_path / "run"))
    assert str(tmp_path) not in (base.folder / "config.yaml").read_text()
    assert Job.load(recipe, [f"model.weights={bucket.url}/run"]).architecture() == base.architecture
    assert not any(name.endswith(".safetensors") for name in downloaded(bucket))

    mindllm.export(recipe, to="mindformers", out=f"{bucket.url}/ckpt")
    start = f"model.weights={bucket.url}/ckpt/model.ckpt"
    run("train", start, "lora.rank=2", f"output_dir={bucket.url}/lora")
    adapted = [f"lora.weights={bucket.url}/lora", f"output_dir={bucket.url}/unused"]
    last = json.loads(bucket.read("lora/metrics.jsonl").splitlines()[-1])
    np.testing.assert_allclose(run("eval", *adapted)["loss"], last["eval_loss"], rtol=1e-4)

    mindllm.export(recipe, adapted, to="peft", out=f"{bucket.url}/peft")
    lose_disk()
    result = run(
        "predict", f"lora.weights={bucket.url}/peft", start, adapted[1], "--prompt", "A", "--max-new-tokens", "2"
    )
    assert len(result["outputs"][0]["token_ids"]) == 2


@pytest.mark.parametrize("tuning", ["", f"{PET}pet_type=lora {PET}target_modules=.*wq|.*wv"], ids=["full", "lora"])
def test_a_mindformers_recipe_trains_resumes_and_is_evaluated_in_a_bucket(bucket, cli, tmp_path, lose_disk, tuning):
    (tmp_path / "given").mkdir()
    counting_rows(tmp_path / "given/rows.mindrecord", 8, 17)
    (tmp_path / "given/old.yaml").write_text(RECIPE.replace("Put a URL here.", f"{bucket.url}/run"))
    given = bucket.put_folder(tmp_path / "given", "given")
    (work := tmp_path / "work").mkdir()

    def script(flags):
        common = ["--config", f"{given}/old.yaml", "--mode", "1", "--json", *tuning.split()]
        result = cli(*common, *flags.split(), program=[RUN / "run_baichuan2.py"], cwd=work).json
        lose_disk()
        return result

    data = f"--train_dataset {given}/rows.mindrecord"
    trained = script(data)
    assert trained["checkpoint"] == f"{bucket.url}/run/checkpoints/step_000008"
    log = bucket.read("run/metrics.jsonl")
    # MindFormers' users name the folder that it would have written.
    saved = f"--load_checkpoint {bucket.url}/run/checkpoint"
    bucket.delete("run/checkpoints/step_000008/manifest.json")
    again = script(f"{data} --resume True {saved}")
    assert again == trained | {"lost_steps": 4, "goodput": again["goodput"]}
    assert bucket.read("run/metrics.jsonl").splitlines()[:4] == log.splitlines()[:4]  # timings and all

    scores = script(f"--run_mode eval --eval_dataset {given}/rows.mindrecord {saved}")
    assert scores["weights"] == trained["checkpoint"] and scores["loss"] < json.loads(log.splitlines()[0])["loss"] - 0.1
    assert not (work / "output").exists() and not (work / "obs:").exists()
