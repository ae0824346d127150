"""The flags of the legacy scripts. Each one overrides a key of the file."""

import json
from dataclasses import dataclass

from mindllm.compat.mindformers_keys import M
from mindllm.compat.model_zoo import MODEL_ZOO

_TRAIN, _EVAL = "train_dataset.data_loader", "eval_dataset.data_loader"


@dataclass(frozen=True)
class Flag:
    name: str
    key: str
    native: str | None = None
    """What the flag sets when the file is one of ours."""


def _same(names: str) -> list[Flag]:
    return [Flag(name, name) for name in names.split()]


_SHARED = (
    Flag("load_checkpoint", "load_checkpoint", "model.weights"),
    Flag("remote_save_url", "remote_save_url", "output_dir"),
    Flag("mode", "context.mode"),
    Flag("device_id", "context.device_id", "ascend.device_id"),
    *_same("use_parallel auto_trans_ckpt"),
)

BAICHUAN2 = (
    *_SHARED,
    Flag("seq_length", f"{M}seq_length", "data.seq_length"),
    Flag("src_strategy", "src_strategy_path_or_dir", "model.strategy"),
    Flag("resume", "resume_training"),
    Flag("train_dataset", f"{_TRAIN}.dataset_dir", "data.train"),
    Flag("eval_dataset", f"{_EVAL}.dataset_dir", "data.eval"),
    Flag("max_length", f"{M}max_length", "generation.max_length"),
    Flag("vocab_file", "processor.tokenizer.vocab_file", "tokenizer.path"),
    Flag("dp", "parallel_config.data_parallel", "parallel.dp"),
    Flag("mp", "parallel_config.model_parallel", "parallel.mp"),
    Flag("pp", "parallel_config.pipeline_stage", "parallel.pp"),
    Flag("micro_batch_num", "parallel_config.micro_batch_num"),
)

MINDFORMER = (
    *_SHARED,
    Flag("device_target", "context.device_target"),
    Flag("epochs", "runner_config.epochs", "train.epochs"),
    Flag("batch_size", "runner_config.batch_size", "train.micro_batch"),
    Flag("gradient_accumulation_steps", "runner_config.gradient_accumulation_steps"),
    Flag("sink_mode", "runner_config.sink_mode", "ascend.sink"),
    Flag("train_dataset_dir", f"{_TRAIN}.dataset_dir", "data.train"),
    Flag("eval_dataset_dir", f"{_EVAL}.dataset_dir", "data.eval"),
    Flag("num_samples", f"{_TRAIN}.num_samples"),
    Flag("strategy_load_checkpoint", "parallel.strategy_ckpt_load_file"),
    Flag("src_strategy_path_or_dir", "src_strategy_path_or_dir", "model.strategy"),
    Flag("output_dir", "output_dir", "output_dir"),
    Flag("seed", "seed", "seed"),
    Flag("predict_batch_size", "predict_batch_size", "generation.batch"),
    *_same("transform_process_num do_eval only_save_strategy resume_training profile"),
    Flag("pretrained_model_dir", "pretrained_model_dir", "model.weights"),
    *_same("modal_type adapter_id register_path use_legacy load_ckpt_format trust_remote_code"),
)

_CPM_NATIVE = {"pretrain_ckpt_path": "model.weights", "save_checkpoint_path": "output_dir"}
CPM = tuple(Flag(key, key, _CPM_NATIVE.get(key)) for key in MODEL_ZOO if "." not in key and key != "run_mode")


def override(key: str, text: str) -> str:
    """A flag's value is never YAML, though a path such as `{home}/a.ckpt` looks it."""
    looks_like_yaml = text.startswith(("[", "{", '"', "'"))
    return f"{key}={json.dumps(text, ensure_ascii=False) if looks_like_yaml else text}"
