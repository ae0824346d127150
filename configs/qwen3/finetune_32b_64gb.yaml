# Full fine-tuning of Qwen3-32B at 4,096 tokens, on two nodes of eight 64 GB cards.
output_dir: output/qwen3_32b
chip: 910B2
model:
  family: qwen3
  size: 32b
  weights: Qwen/Qwen3-32B
data:
  train: [data/conversations.jsonl]
  held_out: 0.01
  seq_length: 4096
  mask: segments
train:
  epochs: 2
  global_batch: 64
  micro_batch: 1
  precision: bf16
  eval_every: 500
optimizer:
  lr: 1e-5
  schedule: cosine
  warmup_fraction: 0.03
  final_lr: 1e-6
  weight_decay: 1e-4
parallel: {mp: 8, pp: 2, stage_layers: [33, 31], sequence: true}
checkpoint: {every: 500}
