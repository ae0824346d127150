import json
from pathlib import Path

import pytest

import mindllm
from mindllm.compat import translate
from mindllm.errors import UserError

pytestmark = pytest.mark.usefixtures("files")


def load(settings=""):
    return mindllm.load_config("zoo.yaml", settings.split())


def test_one_machine_or_several():
    one, several = load(), load("multi_machine=True")
    assert (one.parallel.cards, one.train.global_batch, one.micro_batch, one.optimizer.lr) == (1, 10, 5, 0.02)
    assert (several.parallel.cards, several.train.global_batch, several.micro_batch) == (8, 32, 8)
    assert (several.optimizer.schedule, several.optimizer.warmup_fraction, several.model.dropout) == ("cpm", 0.2, 0.1)
    assert (one.optimizer.bias_correction, one.train.loss_scale.initial, one.output_dir) == (False, 2**32, "output")
    assert "config_train_multi_machine" in str(translate("zoo.yaml").without_effect())


@pytest.mark.parametrize(
    ("settings", "mode", "held_out", "length", "cards"),
    [
        ("dataset=t dev_dataset=d", "train", ["d"], 8, 1),
        ("dataset=z truth_labels_path=l ckpt_path_doc=w", "zero_shot", ["z"], 6, 1),
        ("dataset=d ckpt_path_doc=w", "dev", ["d"], 7, 1),
        ("dev_dataset=d test_dataset=t ckpt_path_doc=w", "test", ["d", "t"], 7, 1),
        ("test_dataset=t ckpt_path_doc=w distribute=True", "test", ["t"], 6, 2),
    ],
)
def test_the_paths_imply_the_mode(settings, mode, held_out, length, cards):
    translation = translate("zoo.yaml", settings.split())
    config = translation.config
    found = (translation.mode, [source.path for source in config.data.eval], config.data.seq_length)
    assert (*found, config.parallel.cards) == (mode, held_out, length, cards)


def test_modelarts_folders_stand_for_their_urls():
    cloud = (
        "data_path=/cache/data data_url=obs://b/chid load_path=/cache/w checkpoint_url=obs://b/w train_url=obs://b/out"
    )
    paths = f"{cloud} dataset=/cache/data/train.mindrecord pretrain_ckpt_path=/cache/w/cpm.ckpt"
    config = load(f"{paths} enable_modelarts=True")
    found = (config.data.train[0].path, config.model.weights, config.output_dir)
    assert found == ("obs://b/chid/train.mindrecord", "obs://b/w/cpm.ckpt", "obs://b/out")
    assert load(paths).model.weights == "/cache/w/cpm.ckpt"


def test_an_epoch_is_chosen_among_the_rank_folders():
    Path("w/ckpt_rank_0").mkdir(parents=True)
    for name in ("train_strategy.ckpt", "ckpt_rank_0/cpm_rank_0-4_9.ckpt", "ckpt_rank_0/cpm_rank_0-10_9.ckpt"):
        Path("w", name).touch()
    model = load("ckpt_path_doc=w").model
    assert (model.weights, model.strategy) == ("w/ckpt_rank_0/cpm_rank_0-4_9.ckpt", "w/train_strategy.ckpt")
    with pytest.raises(UserError, match=r"no checkpoint of epoch 5\. The saved epochs are \[4, 10\]"):
        load("ckpt_path_doc=w ckpt_epoch=5")


def test_the_answer_ids_open_the_json():
    Path("dev.json").write_text(json.dumps([[9, 8, 7], [{"sent": [1] * 9999}]], indent=2), encoding="utf-8-sig")
    assert load("dev_dataset=d dev_data_path=dev.json").data.mindrecord.answer_ids == (9, 8, 7)
    Path("dev.json").write_text('{"content": []}')
    with pytest.raises(UserError, match=r"dev\.json must be the JSON that preprocessing wrote"):
        load("dev_dataset=d dev_data_path=dev.json")
