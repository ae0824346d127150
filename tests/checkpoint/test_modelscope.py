"""`modelscope://owner/name`, through ModelScope's own client and a local stand-in for its server."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import load_file, save
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from mindllm.api.job import Job
from mindllm.checkpoint import open_start, open_weights
from mindllm.cli import main
from mindllm.config import Config
from mindllm.config.model import LoraConfig, ModelConfig
from mindllm.errors import UserError
from tests.checkpoint.modelscope_server import ModelScopeServer
from tests.checkpoint.toys import REFERENCES, assert_identical, contents, open_toy, save_adapter, toy_config

TOY = "modelscope://owner/toy-0.1B"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
UNWANTED = ["pytorch_model.bin", "model.gguf", "original/model.safetensors", "original/config.json"]


def files_of(folder):
    return {path.name: path.read_bytes() for path in (REFERENCES / folder).iterdir()}


def sharded_toy():
    tensors = load_file(REFERENCES / "models/qwen3/model.safetensors")
    homes = {name: SHARDS[place % 2] for place, name in enumerate(tensors)}
    return {
        "config.json": (REFERENCES / "models/qwen3/config.json").read_bytes(),
        **{shard: save({name: tensors[name] for name in tensors if homes[name] == shard}) for shard in SHARDS},
        "model.safetensors.index.json": json.dumps({"weight_map": homes}).encode(),
        "modeling.py": b"raise SystemExit('the code of the repository ran')",
        "tokenizer_config.json": b'{"eos_token": "<|endoftext|>"}',
        "tokenizer.json": Tokenizer(WordLevel({"<|endoftext|>": 0, "a": 1}, "a")).to_str().encode(),
    }


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ModelScopeServer() as server:
        server.models["owner/toy-0.1B"] = sharded_toy() | dict.fromkeys(UNWANTED, b"large")
        for name in ("MODELSCOPE_CACHE", "MODELSCOPE_HOME", "MINDLLM_CACHE"):
            monkeypatch.setenv(name, str(tmp_path / name.lower()))
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", server.endpoint)
        monkeypatch.setenv("MODELSCOPE_API_TOKEN", "")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("modelscope_hub.config._default_config", None)  # It reads the environment once.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_text(f"device: cpu\nmodel: {{weights: '{TOY}'}}\ndata: {{seq_length: 8}}\n")
    return "run.yaml"


@pytest.mark.ci
def test_one_form_of_the_weights_is_downloaded_and_then_needs_no_server(server):
    assert_identical(contents(open_toy("qwen3", TOY)), contents(open_toy("qwen3")))
    assert sorted(server.sent) == sorted(sharded_toy())
    server.requests.clear()
    assert_identical(contents(open_toy("qwen3", TOY)), contents(open_toy("qwen3")))
    assert not server.requests


@pytest.mark.ci
def test_a_model_that_has_only_bin_files(server):
    server.models["owner/old"] = files_of("torch_files/baichuan2_rope")
    expected = open_toy("baichuan2_rope", REFERENCES / "torch_files/baichuan2_rope")
    assert_identical(contents(open_toy("baichuan2_rope", "modelscope://owner/old")), contents(expected))


@pytest.mark.ci
@pytest.mark.parametrize("lost", [SHARDS[1], "tokenizer.json"])
def test_a_download_that_broke_off_is_finished(server, lost):
    server.withheld = {lost}
    with pytest.raises(UserError, match="ModelScope did not supply"):
        open_toy("qwen3", TOY)
    server.withheld = set()
    open_toy("qwen3", TOY)
    assert sorted(server.sent) == sorted(sharded_toy())


@pytest.mark.ci
def test_check_downloads_nothing_and_reads_the_cache(server, recipe, capfd):
    assert main(["check", "--config", recipe]) == 0
    assert "not on this machine yet" in capfd.readouterr().out
    assert not server.requests
    arch = open_toy("qwen3", TOY).architecture
    server.requests.clear()
    assert main(["check", "--config", recipe]) == 0
    assert "not on this machine yet" not in capfd.readouterr().out
    assert Job.load(recipe, []).tokenizer_at_hand(arch).vocab_size == 2
    assert not server.requests


@pytest.mark.ci
def test_an_adapter_finds_its_base_again(server, tmp_path):
    save_adapter(tmp_path / "adapter", toy_config("qwen3", LoraConfig(), weights=TOY))
    (shard,) = tmp_path.rglob(SHARDS[0])
    shard.unlink()
    assert open_start(Config(lora=LoraConfig(weights=str(tmp_path / "adapter")))).base.weights == TOY
    assert shard.exists()


@pytest.mark.ci
def test_of_processes_that_start_together_one_downloads(server, recipe, cli):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda out: cli("export", "--config", recipe, "--to", "hf", "--out", out), ("a", "b")))
    assert sorted(server.sent) == sorted(sharded_toy())
    assert sum("/repo/files" in request for request in server.requests) == 2  # the small files, then the tensors
    assert_identical(contents(open_toy("qwen3", "./a")), contents(open_toy("qwen3")))


@pytest.mark.ci
def test_a_misspelt_model(server):
    with pytest.raises(UserError, match=r"did not supply owner/tyo: .*404.*\nCheck the name"):
        open_toy("qwen3", "modelscope://owner/tyo")


@pytest.mark.ci
def test_a_server_that_is_down(server, monkeypatch):
    monkeypatch.setattr("modelscope_hub._legacy_api.REPO_TREE_PAGE_MAX_ATTEMPTS", 1)
    server.shutdown()
    server.server_close()
    with pytest.raises(UserError, match=r"Connection refused.*\n.*MODELSCOPE_ENDPOINT"):
        open_toy("qwen3", TOY)


def test_a_missing_extra(recipe, monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "modelscope", None)
    with pytest.raises(UserError, match=r"pip install 'mindllm\[modelscope\]'"):
        open_weights(TOY, ModelConfig())
    assert main(["check", "--config", recipe]) == 2
    assert "mindllm[modelscope]" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["", "toy", "owner/", "models/owner/toy", "../toy", "owner/toy@v1", "me:hush@a/b"])
def test_a_malformed_id(recipe, capfd, name):
    assert main(["check", "--config", recipe, f"model.weights=modelscope://{name}"]) == 2
    error = capfd.readouterr().err
    assert "model.weights: Write a ModelScope id as modelscope://owner/name" in error
    assert "hush" not in error
