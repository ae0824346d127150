"""Damaged legacy files and command lines are refused by name, or else checked and planned."""

import random
import re
from collections import defaultdict
from pathlib import Path

import pytest

import mindllm
from mindllm import Config, UserError
from mindllm.api import legacy as operations
from mindllm.cli import launcher, scripts
from mindllm.compat.mindformers_keys import MINDFORMERS
from mindllm.compat.model_zoo import MODEL_ZOO
from tests.compat.kit import CURRENT, DEEPSEEK, FROM_FOLDER, HF_DATA, MEGATRON_DATA, RECIPE, ZOO, M
from tests.config.kit import KEYS, any_value, as_override, check_and_plan, yaml_mutator
from tests.fuzzing import budgets, capped, fuzz, mutants

pytestmark = pytest.mark.usefixtures("files")

CLUSTER = RECIPE.replace("use_parallel: False", "use_parallel: True").replace("CPU", "Ascend")
TUNED = CLUSTER.replace("Baichuan7BV2", "Llama").replace(
    "    do_sample: False\n",
    "    offset: [0, 0]\n    extend_method: PI\n    ffn_dim_multiplier: 1.3\n"
    "    pet_config: {pet_type: lora, target_modules: .*wq}\n",
)
FILES = {
    "old.yaml": ([RECIPE, CLUSTER, TUNED, CLUSTER.replace("Baichuan7BV2ForCausalLM", "BloomLMHeadModel")], MINDFORMERS),
    "new.yaml": ([CURRENT + DEEPSEEK + MEGATRON_DATA, CURRENT + FROM_FOLDER + HF_DATA], MINDFORMERS),
    "zoo.yaml": ([ZOO, f"{ZOO}run_mode: test\ntest_dataset: a\ntest_data_path: a.json\nckpt_path_doc: b\n"], MODEL_ZOO),
}


@budgets(60, 2000)
@pytest.mark.parametrize("name", FILES)
def test_files(name, cases):
    texts, table = FILES[name]
    Path("a.json").write_text("[[40, 41], []]")
    Path("base").mkdir()
    Path("base/config.json").write_text('{"model_type": "qwen3_moe", "num_hidden_layers": 2, "num_experts": 16}')
    for text in texts:
        Path(name).write_text(text)
        check_and_plan(name)
    mutate = yaml_mutator([key for key, rule in table.items() if not rule.is_ignored])
    contents = mutants([text.encode() for text in texts], cases, mutate)
    assert fuzz(lambda: check_and_plan(name), Path(name).absolute(), contents, f"{name}|a.json|No layout")["accepted"]


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        (f"{M}num_layers=1000000000", "at most 512"),
        ("parallel_config.pipeline_stage=1000000000", "at most 65,536"),
        (f"{M}ffn_dim_multiplier=1e308", "at most 1e+30"),
        (f"load_checkpoint={'x' * 300}/checkpoint", "each name in it 255"),
        ("parallel_config.data_parallel=65536", "parallel: choose 1, 2, 4 or a multiple of 8 cards"),
        ("model=[{type: layers}]", "expected a block"),
        (f"context={{{', '.join(f'key{number}' for number in range(3000))}}}", "over 20 mistakes"),
    ],
    ids=lambda text: text[:40],
)
def test_an_absurd_value_is_refused_at_once(override, cause):
    Path("old.yaml").write_text(TUNED)
    with capped(), pytest.raises(UserError, match=re.escape(cause)):
        check_and_plan("old.yaml", [f"{M}offset=0", override])


def test_a_key_with_no_value_is_not_taken_as_unset(capsys):
    with pytest.raises(SystemExit):
        scripts.parse("run_mindformer.py", ["--config", "old.yaml", "--optimizer.eps"])
    assert "--optimizer.eps needs a value" in capsys.readouterr().err


def test_accuracies_that_cannot_be_saved_are_shown():
    with pytest.raises(UserError, match=r"cannot add `w - -` to \.: Is a directory"):
        operations._append_accuracies(".", Config(), {"weights": "w"})


def test_weights_in_the_home_of_an_unknown_user_are_only_absent():
    assert "not on this machine" in str(mindllm.check("old.yaml", ["load_checkpoint=~nobody-here/a"]))


def test_the_launcher_refuses_more_workers_than_any_cluster_has(monkeypatch):
    monkeypatch.delattr("mindllm.launch.run_workers")
    with capped(), pytest.raises(UserError, match="WORKER_NUM"):
        launcher._launch(["run_mindformer.py --config old.yaml", "1000000000"])


def command_line(rng):
    script = rng.choice(list(scripts.SCRIPTS))
    flags, modes = scripts.SCRIPTS[script]
    words = ["--config", "zoo.yaml" if script == "run_cpm.py" else "old.yaml", "--run_mode", rng.choice(modes)]
    for _ in range(rng.choice([1, 2])):
        name = rng.choice([rng.choice(flags).name] * 4 + [rng.choice(KEYS), rng.choice([*MINDFORMERS]), "predict_data"])
        value = as_override(any_value(rng))
        words += rng.choice([[f"--{name}", value], [f"--{name}={value}"]] * 4 + [[f"--{name}"], [f"{name}={value}"]])
    return script, words


@budgets(60, 2000)
def test_the_flags_of_the_scripts(monkeypatch, capsys, cases):
    def run(case):
        try:
            scripts.parse(*case)[0]()
        except SystemExit:
            raise UserError(capsys.readouterr().err) from None
        finally:  # What `--result_path` wrote must not become a later case's data.
            for path in set(filter(Path.is_file, Path().iterdir())) - {Path("old.yaml"), Path("zoo.yaml")}:
                path.unlink()

    def dry_run(config, overrides, **options):
        check_and_plan(config, overrides)
        return {"weights": "w", "sources": defaultdict(dict)}

    for name in ("train", "evaluate", "predict", "export"):
        monkeypatch.setattr(operations, name, dry_run)
    Path("old.yaml").write_text(CLUSTER)
    rng = random.Random(0)
    assert fuzz(run, None, (command_line(rng) for _ in range(cases)), r"\.yaml|override|--\w+|No layout")["accepted"]


@budgets(60, 2000)
def test_the_arguments_of_the_launcher(monkeypatch, cases):
    def arguments():
        words = ["train.py --steps 1", "16", "8", "127.0.0.1", "9000", "1", "logs", "True", "7200"]
        words[rng.choice([0, 1, 2, 4, 5, 6, 7, 8])] = as_override(any_value(rng))
        return words[: rng.choice([1, 2, 3, 9, 9, 9])]

    monkeypatch.setattr("mindllm.launch.Cluster._check_master", lambda cluster: None)
    monkeypatch.setattr("mindllm.launch.run_workers", lambda cluster, command, logs: list(cluster.local_ranks))
    Path("train.py").touch()
    rng = random.Random(0)
    assert fuzz(launcher._launch, None, (arguments() for _ in range(cases)), r"[A-Z_]{4}|--\w+")["accepted"]
