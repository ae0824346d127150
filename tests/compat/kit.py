"""Small legacy files of our own, and data for them."""

from pathlib import Path

import numpy as np

from tests.data.test_foreign import write

RUN = Path(__file__).parents[2] / "run"
M = "model.model_config."

# The layout, batch and schedule are a cluster's, and only count with `use_parallel`.
RECIPE = """\
seed: 3
output_dir: ./output
run_mode: train
load_checkpoint: ''
resume_training: False
use_parallel: False
trainer: {type: CausalLanguageModelingTrainer, model_name: toy}
runner_config:
  epochs: 2
  batch_size: 2
  sink_mode: False
  sink_size: 2
optimizer:
  type: FP32StateAdamWeightDecay
  beta1: 0.8
  beta2: 0.9
  eps: 1.e-3
  weight_decay: 0.1
lr_schedule:
  type: CosineWithWarmUpLR
  learning_rate: 5.e-2
  lr_end: 1.e-3
  warmup_ratio: 0.25
  total_steps: -1
train_dataset: &train
  data_loader: {type: MindDataset, dataset_dir: "", shuffle: False}
  input_columns: [input_ids, labels]
  drop_remainder: True
train_dataset_task: {type: CausalLanguageModelDataset, dataset_config: *train}
eval_dataset:
  data_loader: {type: MindDataset, dataset_dir: ""}
parallel:
  parallel_mode: 1
  enable_parallel_optimizer: True
parallel_config:
  data_parallel: 2
  model_parallel: 2
  pipeline_stage: 2
  micro_batch_num: 4
callbacks:
  - type: MFLossMonitor
  - type: CheckpointMointor
    save_checkpoint_steps: 4
context: {mode: 0, device_target: CPU, device_id: 0}
runner_wrapper:
  type: MFTrainOneStepCell
  use_clip_grad: True
  scale_sense: {type: DynamicLossScaleUpdateCell, loss_scale_value: 1024, scale_factor: 4, scale_window: 50}
model:
  arch: {type: Baichuan7BV2ForCausalLM}
  model_config:
    type: LlamaConfig
    seq_length: 16
    num_layers: 2
    hidden_size: 32
    num_heads: 2
    vocab_size: 400
    multiple_of: 32
    rms_norm_eps: 1.e-6
    compute_dtype: float32
    checkpoint_name_or_path: ""
    do_sample: False
    top_k: 3
    max_decode_length: 12
remote_save_url: Put a URL here.
"""

# A recipe of MindFormers 1.6 and later, but for its model and its data.
CURRENT = """\
use_legacy: False
run_mode: train
use_parallel: False
runner_config: {epochs: 2, batch_size: 2}
optimizer: {type: AdamW, betas: [0.9, 0.95]}
lr_schedule: {type: ConstantWarmUpLR, learning_rate: 2.e-2, warmup_ratio: 0, total_steps: -1}
context: {mode: 0, device_target: CPU}
parallel: {parallel_mode: 1, full_batch: False}
parallel_config: {data_parallel: 2, model_parallel: 2, pipeline_stage: 2, micro_batch_num: 3}
"""
HF_DATA = """\
train_dataset:
  data_loader:
    type: HFDataLoader
    path: json
    data_files: tasks.json
    handler:
      - {type: take, n: 8}
      - {type: AlpacaInstructDataHandler, seq_length: 64, padding: False, tokenizer: {trust_remote_code: True}}
      - {type: PackingHandler, seq_length: 64, pack_strategy: pack}
"""
MEGATRON_DATA = """\
train_dataset:
  data_loader:
    type: BlendedMegatronDatasetDataLoader
    datasets_type: GPTDataset
    sizes: [25, 0, 0]
    config: {seq_length: 16, split: "1, 0, 0", eod: 1, pad: -1, data_path: ['1', corpus]}
"""
FROM_FOLDER = """\
pretrained_model_dir: ./base
model:
  model_config: {compute_dtype: float32, params_dtype: float32, offset: 0}
"""
DEEPSEEK = """\
callbacks: [{type: TopkBiasBalanceCallback}]
model:
  model_config:
    model_type: deepseek_v3
    compute_dtype: float32
    vocab_size: 40
    hidden_size: 16
    intermediate_size: 24
    num_hidden_layers: 3
    num_attention_heads: 2
    max_position_embeddings: 64
    q_lora_rank: 12
    kv_lora_rank: 10
    qk_nope_head_dim: 6
    qk_rope_head_dim: 4
    v_head_dim: 8
    position_embedding_type: yarn
    scaling_factor: 4
    mscale: 1
    mscale_all_dim: 1
    n_routed_experts: 8
    num_experts_per_tok: 2
    n_group: 2
    topk_group: 1
    moe_intermediate_size: 5
    first_k_dense_replace: 1
    routed_scaling_factor: 1.5
    moe_aux_loss_coeff: 0.002
    moe_router_load_balancing_type: seq_aux_loss
    moe_router_bias_update_rate: 0.003
    mtp_loss_scaling_factor: 0.3
    initializer_range: 0.01
"""

_SHAPE = "vocab_size: 64, hidden_size: 32, num_hidden_layers: 1, num_attention_heads: 2"
ZOO = f"""\
device_target: CPU
dataset: ""
save_checkpoint_path: ./
ckpt_epoch: 4
multi_machine: False
config_train_single_machine: {{{_SHAPE}, dp: 1, mp: 1, seq_length: 8, batch_size: 5, grad_accumulation_step: 2,
  epoch: 3, lr: 0.02, eps: 0.00000001, weight_decay: 0.01, warmup_steps: 0.1, dropout: 0, power: 1.0, sink_size: 1}}
config_train_multi_machine: {{{_SHAPE}, dp: 4, mp: 2, seq_length: 8, batch_size: 32, grad_accumulation_step: 1,
  epoch: 5, lr: 0.5, warmup_steps: 0.2, dropout: 0.1}}
config_zero_shot_standalone: {{{_SHAPE}, dp: 1, mp: 1, seq_length: 6, batch_size: 2}}
finetune_dev_standalone: {{{_SHAPE}, dp: 1, mp: 2, seq_length: 7, batch_size: 2}}
finetune_test_standalone: {{{_SHAPE}, dp: 1, mp: 1, seq_length: 6, batch_size: 2}}
finetune_test_distrubute: {{{_SHAPE}, dp: 1, mp: 2, seq_length: 6, batch_size: 1}}
"""
ANSWER_IDS = list(range(40, 50))


def counting_rows(path, count, length):
    """Each row counts up from a start of its own, and its first three labels are a prompt's."""
    rows = [np.arange(start, start + length, dtype=np.int32) for start in range(300, 300 + count)]
    return write(path, [{"input_ids": ids, "labels": np.where(np.arange(length) < 3, -100, ids)} for ids in rows])


def cpm_record(ids, labels, mask, width, **task):
    def padded(values, fill, kind):
        return np.array([*values, *[fill] * (width - len(values))], kind)

    columns = {"input_ids": padded(ids, 5, np.int64), "labels": padded(labels, 5, np.int64)}
    return columns | {"loss_mask": padded(mask, 0, np.float64), "size": len(ids), **task}


def cloze_rows(path, truths, width, answered=None):
    """The last token of a row gives its answer away. `answered` are the answers on record, if they are other ones."""
    records = [
        cpm_record([11, 12, 20 + truth], [12, 20 + truth, ANSWER_IDS[answer]], [0, 0, 1], width, truth=answer)
        for truth, answer in zip(truths, answered or truths, strict=True)
    ]
    return write(path, records)
