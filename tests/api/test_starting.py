from pathlib import Path

import pytest

import mindllm

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_recipe_is_listed_and_means_the_same_when_written_out_alone():
    recipes = mindllm.init()["recipes"]
    assert {CONFIGS / f"{name}.yaml" for name in recipes} == set(CONFIGS.rglob("*.yaml"))
    for name, description in recipes.items():
        written = Path(mindllm.init(name, out=f"{name.replace('/', '-')}/run.yaml")["out"])
        assert mindllm.load_config(written) == mindllm.load_config(CONFIGS / f"{name}.yaml")
        assert written.read_text().startswith(f"# {description}") and len(written.read_text().splitlines()) < 50


def test_the_command_writes_a_recipe_once(cli, tmp_path):
    assert cli("init", "baichuan2/quickstart", "--json").json == {"out": "quickstart.yaml"}
    (tmp_path / "quickstart.yaml").write_text("mine")
    assert "already exists" in cli("init", "baichuan2/quickstart", code=2).stderr
    assert "unrecognized arguments: seed=1" in cli("init", "baichuan2/quickstart", "seed=1", code=2).stderr
    assert (tmp_path / "quickstart.yaml").read_text() == "mine"


@pytest.mark.parametrize("name", ["baichuan2/quickstart", "gpt2/finetune_distilgpt2", "llama/lora_smollm2"])
def test_a_recipe_for_a_cpu_comes_with_its_data_and_overwrites_none(name):
    data = mindllm.load_config(mindllm.init(name)["out"]).data
    train, held_out = Path(data.train[0].path), Path(data.eval[0].path)
    trained, unseen = (set(path.read_text().splitlines()) for path in (train, held_out))
    assert len(trained) > 5 * len(unseen) > 50 and not trained & unseen
    train.write_text("mine")
    mindllm.init(name, out="again.yaml")
    assert train.read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "message"),
    [("qwen/finetune_7b", "Did you mean qwen2/finetune_7b_64gb"), ("../setup", "no recipe"), (None, "Name the recipe")],
)
def test_a_wrong_name_writes_nothing(tmp_path, name, message):
    with pytest.raises(mindllm.UserError, match=message):
        mindllm.init(name, out="run.yaml")
    assert list(tmp_path.iterdir()) == []
