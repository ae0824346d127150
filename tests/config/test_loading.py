import json

import pytest

from mindllm.compat import load_config, translate
from mindllm.config import Config, dump_config
from mindllm.config.data import split_shares
from mindllm.errors import UserError
from tests.fuzzing import capped


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(content, name="run.yaml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write


def refusal(path, *overrides):
    with pytest.raises(UserError) as caught:
        load_config(path, overrides)
    return str(caught.value)


@pytest.mark.parametrize(("text", "value"), [("1e-5", 1e-5), ("1.0e5", 1e5), ("1.e-8", 1e-8), ("2", 2.0)])
def test_scientific_notation_is_a_number_in_files_and_overrides(write, text, value):
    assert load_config(write(f"optimizer: {{lr: {text}}}")).optimizer.lr == value
    assert load_config(write("seed: 0"), [f"optimizer.lr={text}"]).optimizer.lr == value


def test_the_schema_decides_what_a_scalar_is(write):
    text = "chip: 910\noutput_dir: no\ntrain: {steps: 1e4, freeze: head}\ndata: {packing: no}\nparallel:\n"
    config = load_config(write(text + "optimizer: {clip_norm: None}"))
    assert (config.chip, config.output_dir, config.data.packing) == ("910", "no", False)
    assert (config.train.steps, config.train.freeze, config.optimizer.clip_norm) == (10000, ("head",), None)
    assert config.parallel == Config().parallel


def test_a_wrong_type_gives_file_line_key_and_expectation(write):
    message = refusal(write("seed: 1\noptimizer:\n  lr: fast\n"))
    assert message == "run.yaml:3: optimizer.lr: expected a number, found `fast`."


@pytest.mark.parametrize("override", ["train.steps=true", "train.steps=1.5", "optimizer.lr=nan", "optimizer.lr=inf"])
def test_values_are_not_bent_to_fit(write, override):
    assert refusal(write("seed: 0"), override).startswith(f"override `{override}`")


@pytest.mark.parametrize(
    ("key", "nearest"),
    [
        ("optimizer.learnig_rate", "optimizer.lr"),
        ("train.lr", "optimizer.lr"),
        ("model.Layers", "model.layers"),
        ("train.loss_scale.windw", "train.loss_scale.window"),
    ],
)
def test_an_unknown_key_gets_the_nearest_valid_one(write, key, nearest):
    assert f"Did you mean `{nearest}`?" in refusal(write("seed: 0"), f"{key}=1")


def test_all_mistakes_are_listed_together_each_in_its_own_file(write):
    write("model:\n  famly: cpm\n", "base.yaml")
    path = write(
        "base_config: base.yaml\nseed: 1\nseed: 2\ntrain: {steps: 3, epochs: 1}\ndata:\n  train:\n  - {pth: a}"
    )
    lines = refusal(path, "parallel.dp=0").splitlines()[1:]
    assert sorted(line.strip().split(": ")[:2] for line in lines) == [
        ["base.yaml:2", "model.famly"],
        ["override `parallel.dp=0`", "parallel.dp"],
        ["run.yaml:3", "seed"],
        ["run.yaml:4", "train"],
        ["run.yaml:7", "data.train[0].path"],
        ["run.yaml:7", "data.train[0].pth"],
    ]


def test_later_layers_win_key_by_key(write):
    write("seed: 1\ntrain: {epochs: 2, global_batch: 4, freeze: [a, b]}", "recipes/first.yaml")
    write("seed: 2\nchip: 910A", "recipes/second.yaml")
    path = write("base_config: [first.yaml, recipes/second.yaml]\ntrain: {freeze: [c]}", "recipes/run.yaml")
    config = load_config(path, ["train.steps=7", "optimizer.betas=[0.8, 0.9]", "output_dir=runs/a: #1"])
    assert (config.seed, config.chip, config.train.global_batch, config.train.freeze) == (2, "910A", 4, ("c",))
    assert (config.train.steps, config.train.epochs) == (7, None)
    assert (config.optimizer.betas, config.output_dir) == ((0.8, 0.9), "runs/a: #1")


def test_anchors_and_merge_keys_work(write):
    config = load_config(write("data:\n  train: [&a {path: a, format: text}]\n  eval: [{<<: *a, path: b}]"))
    assert (config.data.eval[0].path, config.data.eval[0].format) == ("b", "text")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows_read_the_same(write, encoding):
    config = load_config(write("output_dir: 输出\r\nseed: 3\r\n".encode(encoding)))
    assert (config.output_dir, config.seed) == ("输出", 3)


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))
BROKEN = {
    "is empty": "# nothing\n",
    "not made of": "- a\n",
    "run.yaml:2: this is not valid YAML": "model: {layers: 2\nseed: 1\n",
    "full-width colon": "seed：1\nmodel:\n  layers: 2\n",
    "no-break space": "seed:\u00a01\nmodel:\n  layers: 2\n",
    "not tabs": "model:\n\tlayers: 2\n",
    "Save the file as UTF-8": "output_dir: 输出".encode("gbk"),
    "the tag": "seed: !!python/object/apply:os.getpid []",
    "levels deep": "seed: " + "[" * 5000 + "]" * 5000,
    "20 levels": "seed: &a [*a]",
    "aliases expanded": ALIAS_BOMB,
    "at most 1,048,576 bytes": "#" * 2_000_000,
    "inherits from this file": "base_config: run.yaml",
    "run.yaml:1: base_config: gone.yaml": "base_config: gone.yaml",
    "write nested blocks": "optimizer.lr: 1",
    "run.yaml:2: this line is not Unicode": "seed: 1\n# 注释\n".encode("gbk"),
    "is a control character": "seed: \x01",
    "in single quotes": r'output_dir: "C:\Users\me"',
    "a number out of range": r'chip: "\UFFFFFFFF"',
    r"`a\x00` is not plain": r'output_dir: "a\0"',
    r"`\ud800` is not plain": r'"\ud800": 1',
    "alias inside its anchor": "model: &a {<<: *a}",
    "1,048,576 characters": f"a: &a {'x' * 100_000}\ntrain: {{freeze: [{'*a, ' * 5000}]}}",
    "over 20 mistakes": "".join(f"key{number}: 1\n" for number in range(3000)),
    "xxx...: unknown key": f"? {'x' * 100_000}\n: 1",
    "each name in it 255": f"data: {{train: {'x' * 300}}}",
    "output_dir: expected a value, found nothing": "output_dir: ''",
    "one to three shares": "data: {split: 9 to 1}",
    "base.yaml:1: base_config: run.yaml inherits": "base_config: base.yaml",
    "at most 64 files": f"base_config: [{'fine.yaml, ' * 64}]",
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_file_is_refused_with_its_cause(write, cause):
    write("base_config: run.yaml", "base.yaml")
    write("seed: 1", "fine.yaml")
    with capped():
        message = refusal(write(BROKEN[cause]))
    assert cause in message and len(message) < 4000


@pytest.mark.prove
def test_the_largest_file_is_refused_before_its_end(write):
    with capped(seconds=8):
        assert "100,000 keys and values" in refusal(write(f"seed: [{'1,' * 500_000}]"))


def test_many_merges_take_no_time(write):
    keys = ", ".join(f"k{number}: 1" for number in range(3000))
    with capped():
        assert "unknown key" in refusal(write(f"model: {{<<: [{{{keys}}}, &e {{}}, {'*e, ' * 3000}]}}"))


def test_the_first_merged_block_wins_and_a_key_of_its_own_keeps_its_line(write):
    assert load_config(write("train: {<<: [{steps: 1}, {steps: 2, global_batch: 3}]}")).train.steps == 1
    assert refusal(write("train:\n  steps: many\n  <<: {steps: 1}")).startswith("run.yaml:2: train.steps")


def test_json_is_read_too(write):
    assert load_config(write(json.dumps({"output_dir": "𠮷"}))).output_dir == "𠮷"


@pytest.mark.parametrize("split", ["9,1", "9, 1, 0", "9，1", "9/1", "9e2,1e2"])
def test_a_split_is_read_however_it_is_spelt(write, split):
    assert split_shares(load_config(write(f"data: {{split: '{split}'}}")).data.split) == [0.9, 0.1, 0]


def test_a_malformed_url_has_its_line_and_is_not_repeated(write):
    message = refusal(write("seed: 1\noutput_dir: obs://user:hush@bucket"), "model.weights=s3://user:hush@bucket")
    assert "run.yaml:2: output_dir: Write a URL" in message and "model.weights" in message and "hush" not in message


def test_a_missing_file_and_a_malformed_override_are_named(write):
    assert refusal("gone.yaml").startswith("gone.yaml: cannot read")
    assert "key.path=value" in refusal(write("seed: 0"), "train.steps")


def test_the_resolved_config_reads_back_unchanged(write):
    config = load_config(write("output_dir: 'None'\nchip: 910\ndata: {train: 语料.txt}\noptimizer: {eps: 1e-12}"))
    assert load_config(write(dump_config(config), "resolved.yaml")) == config


def test_a_key_that_was_left_out_is_placed_at_its_block(write):
    origins = translate(write("seed: 0\nparallel:\n  mp: 3\n")).origins
    assert origins.describe("parallel.mp", "x") == "run.yaml:3: parallel.mp: x"
    assert origins.describe("parallel.dp", "x") == "run.yaml:2: parallel.dp: x"
    assert origins.describe("chip", "x") == "run.yaml: chip: x"
