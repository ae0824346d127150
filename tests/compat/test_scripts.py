import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest

import mindllm
from mindllm.api import legacy
from mindllm.cli import launcher
from mindllm.cli import main as mindllm_main
from mindllm.cli.scripts import main
from mindllm.compat.mindformers_keys import PET
from mindllm.result import Result
from mindllm.tokenizers import train_tokenizer
from tests.compat.kit import ANSWER_IDS, RUN, M, cloze_rows, counting_rows, cpm_record
from tests.data.test_foreign import write

pytestmark = pytest.mark.usefixtures("files")


@pytest.fixture
def script(capfd):
    def run(name, *words, code=0):
        config = "zoo.yaml" if name == "cpm" else "old.yaml"
        arguments = [word for text in words for word in (text.split() if isinstance(text, str) else text)]
        status = main(f"run_{name}.py", ["--config", config, "--json", *arguments])
        out, err = capfd.readouterr()
        assert status == code, err
        return err if code else json.loads(out)

    return run


@pytest.fixture
def dry(monkeypatch):
    """In place of running, each operation returns its config and options."""
    for name in ("train", "evaluate", "predict", "export"):

        def operation(config, overrides, name=name, **options):
            settings = mindllm.load_config(config, overrides).model_dump(mode="json")
            return Result("", operation=name, **options, **settings)

        monkeypatch.setattr(legacy, name, operation)


def test_five_modes_from_a_recipe_mindrecord_and_a_ckpt(script, read_metrics):
    counting_rows(Path("train.mindrecord"), 9, 17)
    counting_rows(Path("eval.mindrecord"), 3, 16)  # MindFormers' rows for evaluation are one shorter
    trained = script("baichuan2", "--run_mode train --train_dataset train.mindrecord profile=True profile_start_step=7")
    fresh = read_metrics("output")[0]["loss"]
    assert trained["step"] == 8 and trained["loss"] < fresh * 0.8
    [trace] = Path("output/profile").rglob("trace_view.json")  # though the run ends before profile_stop_step
    assert json.loads(trace.read_text())
    again = "--run_mode finetune --train_dataset train.mindrecord --resume True --load_checkpoint output/checkpoint"
    assert script("baichuan2", again) == trained

    mindllm.export("old.yaml", to="mindformers", out="weights")
    [ckpt] = Path("weights").glob("*.ckpt")
    ckpt = f"--load_checkpoint {ckpt.rename('toy.ckpt')}"
    tuned = script("baichuan2", f"--run_mode finetune --train_dataset train.mindrecord --mode 1 {ckpt}")
    assert tuned["step"] == 8 and read_metrics("output")[0]["loss"] < fresh * 0.8

    scores = script("baichuan2", f"--run_mode eval --eval_dataset eval.mindrecord --mode 1 {ckpt}")
    assert (scores["tokens"], scores["weights"]) == (3 * 13, ".") and tuned["loss"] < scores["loss"] < fresh * 0.8

    Path("vocabulary").mkdir()
    (tokenizer := train_tokenizer(topics["specialnames"].split("\n\n"), 400)).save(Path("vocabulary"))
    prompts = ["a class", "the name of a class"]
    flags = f"--run_mode predict --vocab_file vocabulary/tokenizer.model --max_length 14 --mode 1 {ckpt}"
    outputs = script("baichuan2", flags, ["--predict_data", *prompts])["outputs"]
    assert [len(tokenizer.encode(text) + out["token_ids"]) for text, out in zip(prompts, outputs, strict=True)] == [
        14,
        14,
    ]

    assert Path(script("baichuan2", f"--run_mode export {ckpt}")["graph"]) == Path("output/export/mindir/model.mindir")


@pytest.mark.ci
def test_a_lora_recipe_is_evaluated_from_what_it_saved(script):
    counting_rows(Path("rows.mindrecord"), 4, 17)
    lora = f"--mode 1 {PET}pet_type=lora {PET}target_modules=.*wq|.*wv --eval_dataset rows.mindrecord"
    script("baichuan2", lora, "--train_dataset rows.mindrecord")
    lines = Path("output/metrics.jsonl").read_text().splitlines()
    scores = script("baichuan2", lora, "--run_mode eval --load_checkpoint output/checkpoint_network")
    assert scores["loss"] == pytest.approx(json.loads(lines[-1])["eval_loss"], rel=1e-5)
    assert scores["loss"] < json.loads(lines[0])["loss"] - 0.1


@pytest.mark.ci
def test_cpm_is_fine_tuned_and_tested_with_no_tokenizer(script, read_metrics):
    digits = list(range(10))
    cloze_rows(Path("train.mindrecord"), digits * 20 + [0], 8)
    cloze_rows(Path("dev.mindrecord"), digits, 7)
    cloze_rows(Path("test.mindrecord"), digits, 6, answered=[1, 0, *digits[2:]])
    Path("dev.json").write_text(json.dumps([ANSWER_IDS, []]))
    dev = "--dev_dataset dev.mindrecord --dev_data_path dev.json"
    assert script("cpm", f"--dataset train.mindrecord {dev}")["best_accuracy"] == 1
    assert [line["step"] for line in read_metrics("output") if "eval_accuracy" in line] == [20, 40, 60]

    testing = f"{dev} --test_dataset test.mindrecord --ckpt_path_doc . --result_path result.txt"
    assert script("cpm", testing, "--ckpt_epoch 3")["weights"] == "output/checkpoints/step_000060"
    assert Path("result.txt").read_text().splitlines()[1] == "output/checkpoints/step_000060 1.0 0.8"

    # Of each blank's two passages, the model has learnt the one that is its second candidate.
    passages = [([11, 12, 23], 45), ([11, 12, 23], 43), ([11, 12, 27], 41), ([11, 12, 27], 47)]
    rows = [
        cpm_record(ids, [*ids[1:], last], [1] * 3, 6, sid=number // 2, cid=number % 2)
        for number, (ids, last) in enumerate(passages)
    ]
    write(Path("zero.mindrecord"), rows)
    for answers, accuracy in (("1\r\n1\r\n", 1), ("1\n0", 0.5)):
        Path("labels.txt").write_text(answers)
        flags = "--dataset zero.mindrecord --truth_labels_path labels.txt --ckpt_path_doc output"
        assert script("cpm", flags)["accuracy"] == accuracy


def test_the_files_mode_counts_unless_a_flag_gives_one(script, dry):
    assert script("baichuan2", "run_mode=eval")["operation"] == "evaluate"
    assert script("baichuan2", "context.mode=1")["train"]["mode"] == "pynative"
    assert "no weights to fine-tune" in script("baichuan2", "--run_mode finetune", code=2)
    assert "the run mode is train" in script("baichuan2", "--predict_data hello", code=2)
    with pytest.raises(SystemExit, match="2"):
        script("baichuan2", "--run_mode trian")


def test_flags_change_the_recipe_before_it_is_translated(script, dry):
    flags = "--use_parallel TRUE --dp 4 --mp 1 --pp 2 --micro_batch_num 3 --seq_length 8 --src_strategy s.ckpt"
    run = script("baichuan2", flags, ["--load_checkpoint", "{a}/b c.ckpt", "--train_dataset", ""])
    assert (run["train"]["global_batch"], run["parallel"]["dp"], run["data"]["seq_length"]) == (24, 4, 8)
    assert (run["model"]["weights"], run["model"]["strategy"]) == ("{a}/b c.ckpt", "s.ckpt")
    assert "use_parallel: expected true or false" in script("baichuan2", "--use_parallel Flase", code=2)


def test_run_mindformer_takes_dotted_keys_in_both_ways(script, dry):
    dotted = f"--options {M}num_layers=4 seed=5 --{M}num_layers 6 --lr_schedule.total_steps -1 --optimizer.eps=0.5"
    run = script("mindformer", "--epochs 3 --num_samples 11 --output_dir there", dotted)
    assert (run["model"]["layers"], run["seed"], run["optimizer"]["eps"]) == (6, 5, 0.5)
    assert (run["train"]["steps"], run["output_dir"]) == (15, "there")
    assert script("mindformer", "--run_mode predict", ["--predict_data", r"a\nb"])["prompts"] == ["a\nb"]


def test_prompts_may_have_baichuans_markers_or_be_in_a_file(script, dry):
    Path("prompts.txt").write_bytes(
        "<reserved_106>你好<reserved_107>\r\n\r\n<reserved_106>b<reserved_107>".encode("utf-8-sig")
    )
    run = script("baichuan2", "--run_mode predict --predict_data prompts.txt")
    assert (run["prompts"], run["chat"]) == (["你好", "b"], True)
    assert "must enclose" in script("baichuan2", "--run_mode predict --predict_data <reserved_106>a", code=2)


def test_a_migrated_file_means_the_same_and_the_scripts_take_it(script, dry, capfd):
    overrides = ["use_parallel=True", "train_dataset.data_loader.dataset_dir=[a, b]"]
    command = ["migrate", "--config", "old.yaml", "--out", "new.yaml", *overrides]
    assert mindllm_main(command) == 0
    assert mindllm.load_config("new.yaml") == mindllm.load_config("old.yaml", overrides)
    assert "train: [a, b]" in Path("new.yaml").read_text()
    assert mindllm_main(command) == 2 and "new.yaml already exists" in capfd.readouterr().err
    assert script("baichuan2", "--config new.yaml --dp 4")["parallel"]["dp"] == 4
    assert "--resume is for legacy files" in script("baichuan2", "--config new.yaml --resume True", code=2)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", (8, 1, 0, 8118, "output/msrun_log")),
        ("4", (4, 1, 0, 8118, "output/msrun_log")),
        ("2 9000 logs False 300", (2, 1, 0, 9000, "logs")),
        ("16 8 127.0.0.1 9000 1 logs True 7200", (16, 2, 1, 9000, "logs")),
    ],
)
def test_the_forms_of_the_launcher(arguments, expected, monkeypatch):
    started = []
    monkeypatch.setattr("mindllm.launch.Cluster._check_master", lambda cluster: None)
    monkeypatch.setattr("mindllm.launch.run_workers", lambda *given: started.extend(given))
    command = "research/baichuan2/run_baichuan2.py --config old.yaml --predict_data 'a b'"
    assert launcher.main([command, *arguments.split()]) == 0
    cluster, words, logs = started
    assert (cluster.workers, cluster.nodes, cluster.node_rank, cluster.master_port, str(logs)) == expected
    assert words == ["-m", "mindllm.cli.scripts", "run_baichuan2.py", "--config", "old.yaml", "--predict_data", "a b"]
    assert launcher.main([command, "2", "9000"]) == 2


@pytest.mark.ci
def test_the_launcher_trains_on_two_workers(free_port, read_metrics):
    counting_rows(Path("train.mindrecord"), 8, 17)
    command = "run_mindformer.py --config old.yaml --train_dataset_dir train.mindrecord --use_parallel True"
    arguments = [f"{command} --parallel.parallel_mode 0", "2", str(free_port), "logs", "False", "300"]
    subprocess.run([RUN / "msrun_launcher.sh", *arguments], env=os.environ | {"PYTHON": sys.executable}, check=True)
    assert [line["tokens"] for line in read_metrics("output")] == [4 * 16] * 4
    assert "device_id: it has no effect under msrun" in Path("logs/worker_1.log").read_text()


@pytest.mark.parametrize("name", ["baichuan2", "mindformer", "cpm"])
def test_each_script_starts(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["script", "--help"])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(RUN / f"run_{name}.py"), run_name="__main__")
    assert f"usage: run_{name}.py" in capsys.readouterr().out


def test_the_page_of_keys_is_current():
    script = runpy.run_path(str(RUN.parent / "docs" / "migration_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8").split(script["MARKER"])[1] == script["reference"](), "make docs"
