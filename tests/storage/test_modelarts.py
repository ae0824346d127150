"""The boot file, started in each of the platform's three ways."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from mindllm.api import modelarts as api
from mindllm.api.job import Job
from mindllm.checkpoint import latest_checkpoint
from mindllm.cli.modelarts import main
from mindllm.launch import modelarts
from mindllm.result import Result
from mindllm.spec.params import STATE_KINDS
from tests.checkpoint.toys import assert_identical, contents
from tests.compat.kit import RECIPE
from tests.ports import free_ports
from tests.storage.buckets import KEY, LOOPBACK, SECRET

BOOT = Path(__file__).parents[2] / "run/run_modelarts.py"
SETTINGS = ["--parallel.dp=2", "--train.steps", "8", "checkpoint.every=2", "model.dropout=0.1", "--world_size=2"]


def node(rank, nodes, cards):
    hosts = ",".join([LOOPBACK] * nodes)
    return {"MA_NUM_HOSTS": nodes, "VC_TASK_INDEX": rank, "MA_NUM_GPUS": cards, "VC_WORKER_HOSTS": hosts}


def card(rank, size, cards):
    return {"RANK_ID": rank, "RANK_SIZE": size, "ASCEND_DEVICE_ID": rank % cards, "RANK_TABLE_FILE": "/absent/folder"}


@pytest.fixture
def boot(confined, tiny_recipe, monkeypatch):
    """Runs the boot file up to the command that it chooses. Returns its name, config, options and environment."""
    calls = []

    def record(name):
        def command(config, overrides, **options):
            calls.append((name, Job.load(config, overrides).config, options, dict(os.environ)))
            return Result("")

        return command

    monkeypatch.setattr(api, "train", record("train"))
    monkeypatch.setattr(api, "launch_training", record("launch"))

    def run(*arguments, code=0, **variables):
        calls.clear()
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            assert main(["--config", str(tiny_recipe), *map(str, arguments)]) == code
        return calls[0] if calls else None

    return run


def test_once_a_node_starts_msrun(boot):
    name, _, options, _ = boot(**node(1, nodes=2, cards=8))
    assert (name, options) == (
        "launch",
        {"workers": 16, "nodes": 2, "node_rank": 1, "master_addr": LOOPBACK, "max_restarts": 0},
    )
    assert [boot(*flag)[2]["max_restarts"] for flag in (["--max_restarts=3"], ["--max-restarts", "3"])] == [3, 3]
    assert boot("--max_restarts=many", code=2) is None


@pytest.mark.parametrize("counts_cards", [True, False])
def test_once_a_card_starts_msrun_once_a_node(boot, counts_cards):
    started = [boot(**node(rank // 4, 2, 4 if counts_cards else ""), **card(rank, 8, 4)) for rank in range(8)]
    assert [(call[2]["node_rank"], call[2]["workers"]) for call in started if call] == [(0, 8), (1, 8)]
    assert not {"RANK_ID", "ASCEND_DEVICE_ID", "RANK_TABLE_FILE"} & started[4][3].keys()


def test_under_msrun_every_process_trains_and_none_starts_another(boot):
    started = [boot(**node(0, 1, 2), **card(rank, 2, 2), MS_ROLE="MS_WORKER") for rank in range(2)]
    assert [(call[0], call[3]["RANK_ID"]) for call in started] == [("train", "0"), ("train", "1")]


def test_the_masters_name_is_retried(boot, monkeypatch, capfd):
    asked = []

    def resolve(name, *_, **__):
        asked.append(name)
        if len(asked) != 3:
            raise socket.gaierror
        return [(0, 0, 0, "", (LOOPBACK, 0))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(modelarts, "_RETRY_SECONDS", 0)
    variables = {"MA_NUM_HOSTS": 2, "VC_TASK_INDEX": 1, "MA_VJ_NAME": "job"}
    assert boot(**variables)[2]["master_addr"] == LOOPBACK and asked == ["job-worker-0.job"] * 3
    monkeypatch.setattr(modelarts, "NAME_SECONDS", 0)
    boot(**variables, code=1)
    assert "job-worker-0.job did not resolve" in capfd.readouterr().err


def test_hyper_parameters_are_settings_and_the_platforms_extras_are_ignored(boot, capfd):
    extras = ["--init_method", "tcp://x:6666", "--rank=0", "--token", "hush", "--verbose"]
    arguments = [*extras, "train.steps=7", "--optimizer.lr", "1e-4", "--seed=3", "--checkpoint_url", ""]
    _, config, _, _ = boot(*arguments, "checkpoint.resume=never", train_url="obs://b/a: #1")
    assert (config.train.steps, config.optimizer.lr, config.seed) == (7, 1e-4, 3)
    assert (config.output_dir, config.model.weights, config.checkpoint.resume) == ("obs://b/a: #1", None, "latest")
    assert "Ignoring --token" in (errors := capfd.readouterr().err) and "hush" not in errors


def test_a_mindformers_recipe_that_never_resumes_does_so_after_pre_emption(boot, moxing):
    (recipe := moxing.root / "b/legacy.yaml").write_text(RECIPE)
    assert Job.load(recipe).config.checkpoint.resume == "never"
    urls = ["--data_url=obs://b/data", "--train_url=obs://b/run", "--checkpoint_url=obs://b/base.ckpt"]
    _, config, _, _ = boot("--config=obs://b/legacy.yaml", *urls)
    assert (config.checkpoint.resume, config.output_dir) == ("latest", "obs://b/run")
    assert (config.data.train[0].path, config.model.weights) == ("obs://b/data", "obs://b/base.ckpt")


@pytest.mark.parametrize("in_bucket", [False, True])
def test_data_url_holds_the_configs_files_or_is_the_data(boot, moxing, in_bucket):
    folder = moxing.root / "b/data"
    url = "obs://b/data" if in_bucket else str(folder)
    (folder / "sub").mkdir(parents=True)
    for name in ("train.jsonl", "held_out.jsonl", "sub/more.txt", "tokenizer.model"):
        (folder / name).touch()

    def paths(*arguments):
        config = boot(*arguments)[1]
        return [source.path.removeprefix(url) for source in config.data.train + config.data.eval]

    assert paths("--data_url", f"{url}/") == ["/train.jsonl", "/held_out.jsonl"]
    assert paths("--data_url", url, "data.train=sub/*.txt", "data.eval=[]") == ["/sub/*.txt"]
    assert paths("--data_url", f"{url}/sub", "data.eval=[]") == ["/sub"]
    assert paths("--data_url", f"{url}/sub/more.txt", "data.train=[]", "data.eval=[]") == ["/sub/more.txt"]
    assert boot("--data_url", url, "tokenizer.path=/x/tokenizer.model")[1].tokenizer.path == f"{url}/tokenizer.model"
    assert boot("--data_url", url, "data.train=mistyped.jsonl", code=2) is None  # It would train on held-out data.


def test_an_output_that_each_node_uploads_separately_is_refused(boot, capfd):
    output = ["--train_url", "/home/ma-user/modelarts/outputs/train_url_0"]
    assert boot(*output, **node(0, 1, 8))
    assert boot(*output, **node(1, 2, 8), code=2) is None
    assert "add a hyper-parameter train_url with the value obs://" in capfd.readouterr().err


@pytest.mark.parametrize(
    "variables", [{"MA_NUM_HOSTS": 2}, {"MA_NUM_GPUS": "x"}, {"MA_NUM_HOSTS": 2, "VC_TASK_INDEX": 0}]
)
def test_variables_that_describe_no_job(boot, variables):
    assert boot(**variables, code=2) is None


class Platform(ExitStack):
    """Starts real boot files, and leaves none of them running."""

    def __init__(self, recipe):
        super().__init__()
        self.arguments = [BOOT, "--config", recipe, *SETTINGS]

    def start(self, disk, variables, *arguments, program=(sys.executable,)):
        disk.mkdir(exist_ok=True)
        variables = variables | {"MINDLLM_CACHE": disk, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        process = subprocess.Popen(
            [*program, *self.arguments, *arguments],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            cwd=disk,
            stdout=self.enter_context((log := disk / f"console_{variables.get('RANK_ID', '')}.log").open("w")),
            stderr=subprocess.STDOUT,
        )
        process.log = log
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def start_two_nodes(self, folder, *arguments):
        port = {"MASTER_PORT": free_ports(1)[0]}
        return [self.start(folder / f"node{rank}", node(rank, 2, 1) | port, *arguments) for rank in range(2)]


def finish(*processes):
    for process in processes:
        assert process.wait(timeout=300) == 0, process.log.read_text()


@pytest.fixture(scope="module")
def unbroken(tiny_recipe, tmp_path_factory):
    """One node of two cards, started once a card, with local paths."""
    disk, port = tmp_path_factory.mktemp("unbroken"), {"MASTER_PORT": free_ports(1)[0]}
    paths = ["--data_url", tiny_recipe.parent, "--train_url", disk / "out"]
    with Platform(tiny_recipe) as platform:
        finish(*[platform.start(disk, node(0, 1, 2) | card(rank, 2, 2) | port, *paths) for rank in range(2)])
    assert ["Starting 2 workers" in (disk / f"console_{rank}.log").read_text() for rank in range(2)] == [True, False]
    return disk / "out"


@pytest.fixture
def assert_same_as_unbroken(unbroken, read_metrics):
    def check(folder):
        ours, theirs = ([(line["step"], line["loss"]) for line in read_metrics(run)] for run in (folder, unbroken))
        assert ours == theirs and len(ours) == 8
        assert_identical(*(contents(latest_checkpoint(run), STATE_KINDS) for run in (folder, unbroken)))

    return check


@pytest.mark.ci
def test_under_the_platforms_own_msrun(tiny_recipe, tmp_path, free_port, assert_same_as_unbroken):
    msrun = [Path(sys.executable).with_name("msrun"), "--worker_num=2", "--local_worker_num=2", "--join=True"]
    with Platform(tiny_recipe) as platform:
        msrun += [f"--master_addr={LOOPBACK}", f"--master_port={free_port}"]
        finish(platform.start(tmp_path, node(0, 1, 2), "--train_url=out", program=msrun))
    assert not (tmp_path / "out/logs").exists()
    assert_same_as_unbroken(tmp_path / "out")


@pytest.mark.prove
def test_two_nodes_are_killed_lose_their_disks_and_resume(bucket, line, tiny_recipe, tmp_path, assert_same_as_unbroken):
    urls = ["--data_url", bucket.put_folder(tiny_recipe.parent, "data"), "--train_url", f"{bucket.url}/run"]
    in_mid_save = threading.Event()

    def hold_back_a_part(request):
        if is_it := request.startswith("PUT") and "step_000006/part-00001" in request:
            in_mid_save.set()
        return is_it

    line.watch = hold_back_a_part
    with Platform(tiny_recipe) as platform:
        master, other = platform.start_two_nodes(tmp_path, *urls)
        while not (in_mid_save.wait(0.1) and bucket.names("run/checkpoints/step_000004/manifest.json")):
            assert master.poll() is None and other.poll() is None, master.log.read_text() + other.log.read_text()
        next(
            child for child in psutil.Process(master.pid).children() if child.environ()["MS_ROLE"] == "MS_WORKER"
        ).kill()
        other.kill()
        assert master.wait(timeout=60) == 128 + 9
    assert b"Step 1/8" in bucket.read("run/logs/worker_0.log")
    assert "manifest.json" not in bucket.names("run/checkpoints/step_000006/")

    line.watch = lambda _: False
    line.requests.clear()
    for disk in ("node0", "node1"):
        shutil.rmtree(tmp_path / disk)
    with Platform(tiny_recipe) as platform:
        finish(*platform.start_two_nodes(tmp_path, *urls))
    assert f"Resuming from {bucket.url}/run/checkpoints/step_000004" in bucket.read("run/logs/worker_1.log").decode()
    for key in ("data/train.jsonl", "run/checkpoints/step_000004/manifest.json"):
        assert line.requests.count(f"GET /{bucket.name}/{key}") == 2
    run = bucket.get_folder("run", tmp_path / "run")
    assert sorted(path.name for path in run.glob("checkpoints/*")) == ["step_000006", "step_000008"]
    assert_same_as_unbroken(run)
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        assert SECRET.encode() not in path.read_bytes() and KEY.encode() not in path.read_bytes(), path
