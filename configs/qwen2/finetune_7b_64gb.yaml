# Full fine-tuning of Qwen2.5-7B at 4,096 tokens, on one node of eight 64 GB cards.
output_dir: output/qwen2_7b
chip: 910B2
model:
  family: qwen2
  size: 7b
  weights: Qwen/Qwen2.5-7B
data:
  train: [data/conversations.jsonl]
  held_out: 0.01
  seq_length: 4096
  mask: segments
train:
  epochs: 2
  global_batch: 8
  micro_batch: 1
  precision: bf16
  eval_every: 500
optimizer:
  lr: 2e-5
  schedule: cosine
  warmup_fraction: 0.03
  final_lr: 2e-6
  weight_decay: 1e-4
parallel: {dp: 8, shard_optimizer: true}
checkpoint: {every: 500}
