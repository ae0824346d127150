"""The package as users get it: built from a clone, installed by pip into a new environment, and run outside both."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.api.results import assert_as_promised

ROOT = Path(__file__).parents[1]
WHOLE_JOB = ROOT / "tests/whole_job.py"
UV = [sys.executable, "-m", "uv"]
VERSION = "from importlib.metadata import version; print(version('mindspore'))"


def completed(*command, cwd, code=0, **variables):
    environment = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTEST_ADDOPTS")
    } | variables
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def run(*command, **options):
    done = completed(*command, **options)
    return done.stderr if done.returncode == 2 else done.stdout


class Environment:
    def __init__(self, folder):
        self.folder = folder

    def create(self, python=sys.executable):
        run(python, "-m", "venv", "--without-pip", "env", cwd=self.folder)
        (self.packages,) = self.folder.glob("env/lib/*/site-packages")
        self.interpreter = self.folder / "env/bin/python"

    def borrow_dependencies(self):
        """A folder that is added like this has its own .pth files ignored, so the checkout stays out of reach."""
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def pip_install(self, *arguments):
        pip = [sys.executable, "-m", "pip", "--python", self.interpreter]
        run(*pip, "install", "--no-compile", *arguments, cwd=self.folder)
        assert self.python("-c", "import mindllm; print(mindllm.__file__)").startswith(str(self.packages))

    def create_with_only(self, source):
        """Quick, since the dependencies are borrowed."""
        self.create()
        self.borrow_dependencies()
        self.pip_install("--no-deps", "--ignore-installed", source)

    def preinstall(self, *arguments):
        run(*UV, "pip", "install", "--python", self.interpreter, *arguments, cwd=self.folder)

    def python(self, *arguments):
        return run(self.interpreter, *arguments, cwd=self.folder)

    def mindllm(self, *arguments, code=0):
        return run(self.folder / "env/bin/mindllm", *arguments, cwd=self.folder, code=code)


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "env", ignore_errors=True)  # MindSpore takes 3 GB


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """From a clone, where no leftover of an earlier build can stand in for a file. Windows would clone no links."""
    folder = tmp_path_factory.mktemp("build")
    run("git", "clone", "--quiet", "--config", "core.symlinks=false", ROOT, "clone", cwd=folder)
    run(sys.executable, "-m", "build", "--outdir", ".", "clone", cwd=folder)
    (wheel,), (archive,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "source archive": archive, "git URL": f"git+{ROOT.as_uri()}"}


@pytest.mark.ci
@pytest.mark.parametrize("source", ["wheel", "source archive", "git URL"])
def test_an_installed_copy_trains(source, sources, environment, tiny_recipe):
    """The wheel gets the dependencies that pip chooses today. The others, which have the same metadata, borrow ours."""
    if source == "wheel":
        environment.create()
        environment.pip_install(sources[source])
    else:
        environment.create_with_only(sources[source])
    mindllm, folder = environment.mindllm, environment.folder

    recipes = json.loads(mindllm("init", "--json"))["recipes"]
    assert {ROOT / "configs" / f"{name}.yaml" for name in recipes} == set(ROOT.glob("configs/*/*.yaml"))
    mindllm("init", "baichuan2/pretrain_13b_1024cards", "--out", "large.yaml")
    mindllm("check", "--config", "large.yaml")

    trained = json.loads(mindllm("train", "--config", tiny_recipe, "--json"))
    assert trained["step"] == 6 and (folder / trained["checkpoint"] / "manifest.json").is_file()
    mindllm("report", "output")
    assert "Training loss" in (folder / "report.html").read_text()


@pytest.mark.prove
@pytest.mark.parametrize("on_cards", [False, True], ids=["CPU", "virtual cards"])
@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_the_quick_start_beats_the_unigram_entropy_and_rehearses(source, on_cards, sources, environment):
    environment.create_with_only(sources[source])
    command = ["mindllm", "virtual", "--"] * on_cards + ["mindllm", "quickstart", "--json"]
    path = f"{environment.interpreter.parent}{os.pathsep}{os.defpath}"
    done = completed(*command, cwd=environment.folder, PATH=path)
    result = json.loads(done.stdout)
    assert_as_promised("quickstart", result)
    assert ("Ascend 910B2: memory pool" in done.stderr) == on_cards
    assert "Replaying" in done.stderr and "Resuming on 4 virtual cards" in done.stderr
    assert result["passed"] and result["eval_loss"] < result["unigram_entropy"] - 1
    assert "Held-out loss" in (environment.folder / result["report"]).read_text()


@pytest.mark.ci
def test_an_unsupported_mindspore_is_left_alone_and_named(sources, environment, tiny_recipe):
    """MindSpore 2.4 is here only as its metadata, which is all that pip and mindllm go by."""
    environment.create()
    environment.borrow_dependencies()
    (metadata := environment.packages / "mindspore-2.4.10.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: mindspore\nVersion: 2.4.10\n")
    environment.pip_install("--no-index", sources["wheel"])
    assert environment.python("-c", VERSION) == "2.4.10\n"
    assert "FAILED  mindspore: found 2.4.10; mindllm requires >=2.7" in environment.mindllm("doctor", code=1)
    for command in ("train", "launch", "eval", "prepare"):
        assert "has MindSpore 2.4.10, and mindllm needs" in environment.mindllm(
            command, "--config", tiny_recipe, code=2
        )
    assert "No mistakes found" in environment.mindllm("check", "--config", tiny_recipe)


def interpreter(version):
    """The variable is for pyenv, whose stand-ins on the path run only a version that is selected."""
    command = [f"python{version}", "-c", "import sys; print(sys.executable, end='')"]
    try:
        return subprocess.check_output(command, env=os.environ | {"PYENV_VERSION": version}, text=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"python{version} is not on the path")


@pytest.fixture(scope="module")
def expected(tiny_recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    run(sys.executable, WHOLE_JOB, tiny_recipe, cwd=folder)
    return json.loads((folder / "job.json").read_text())


@pytest.mark.prove
@pytest.mark.parametrize(
    ("python", "mindspore", "others"),
    [("3.10", "2.7.0", "lowest-direct"), ("3.12", "2.8.0", "highest"), ("3.11", "2.9.0", "highest")],
)
def test_an_older_mindspore_stays_and_computes_the_same(
    python, mindspore, others, sources, environment, expected, tiny_recipe, read_metrics, free_port
):
    environment.create(interpreter(python))
    environment.preinstall(f"--resolution={others}", "-r", ROOT / "pyproject.toml", f"mindspore=={mindspore}")
    environment.preinstall("pytest")
    environment.pip_install(sources["wheel"])
    assert environment.python("-c", VERSION) == f"{mindspore}\n"
    environment.python("-m", "pytest", "--noconftest", "-c", os.devnull, ROOT / "tests/test_mindspore_api.py")

    environment.python(WHOLE_JOB, tiny_recipe)
    found = json.loads((environment.folder / "job.json").read_text())
    assert found == {
        name: pytest.approx(values, rel=1e-3 if name == "half" else 1e-5) for name, values in expected.items()
    }

    job = ["--config", tiny_recipe, "parallel.dp=2", "output_dir=two"]
    environment.mindllm("launch", *job, "ascend.compile_cache=compiled", f"--master-port={free_port}")
    losses = [line["loss"] for line in read_metrics(environment.folder / "two")]
    assert losses == pytest.approx(expected["resumed"][:6], rel=1e-5)
    environment.mindllm("predict", *job, "--prompt", "A", "--max-new-tokens=1")  # The tokenizer loads before MindSpore.

    layout = "parallel={dp: 2, mp: 2, pp: 2, shard_optimizer: true, sequence: true}"
    rehearsal = ["--config", tiny_recipe, "device=auto", "model.layers=2", "train.precision=bf16", layout]
    assert "Rehearsal passed on dp 2 x mp 2 x pp 2" in environment.mindllm("rehearse", *rehearsal)
