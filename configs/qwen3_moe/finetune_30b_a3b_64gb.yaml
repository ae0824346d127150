# Full fine-tuning of Qwen3-30B-A3B at 4,096 tokens, on two nodes of eight 64 GB cards.
output_dir: output/qwen3_30b_a3b
chip: 910B2
model:
  family: qwen3_moe
  size: 30b-a3b
  weights: Qwen/Qwen3-30B-A3B
data:
  train: [data/conversations.jsonl]
  held_out: 0.01
  seq_length: 4096
  mask: segments
train:
  epochs: 2
  global_batch: 64
  micro_batch: 4
  precision: bf16
  eval_every: 500
optimizer:
  lr: 1e-5
  schedule: cosine
  warmup_fraction: 0.03
  final_lr: 1e-6
  weight_decay: 1e-4
parallel: {dp: 16, ep: 8, shard_optimizer: true, recompute: full}
checkpoint: {every: 500}
