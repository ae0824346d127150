# Continued pretraining of Baichuan2-13B on four nodes of eight 64 GB cards, at a quarter of a million tokens a step.
output_dir: output/baichuan2_13b_pretrain
chip: 910B2
model:
  family: baichuan2
  size: 13b
  weights: baichuan-inc/Baichuan2-13B-Base
  z_loss: 2e-4
data:
  train: [data/corpus]
  held_out: 0.001
  seq_length: 4096
  mask: segments
train:
  steps: 20000
  global_batch: 64
  micro_batch: 2
  precision: bf16
  eval_every: 1000
optimizer:
  lr: 3e-5
  schedule: cosine
  warmup_steps: 500
  final_lr: 3e-6
  weight_decay: 0.1
parallel: {dp: 32, shard_optimizer: true, recompute: full}
checkpoint: {every: 500, keep_every: 5000}
