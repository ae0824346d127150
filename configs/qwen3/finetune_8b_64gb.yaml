# Full fine-tuning of Qwen3-8B at 4,096 tokens, on one node of eight 64 GB cards.
output_dir: output/qwen3_8b
chip: 910B2
model:
  family: qwen3
  size: 8b
  weights: Qwen/Qwen3-8B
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
  lr: 2e-5
  schedule: cosine
  warmup_fraction: 0.03
  final_lr: 2e-6
  weight_decay: 1e-4
parallel: {dp: 4, pp: 2, shard_optimizer: true, recompute: selective}
checkpoint: {every: 500}
