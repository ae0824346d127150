# Full fine-tuning of Qwen3-8B on packed rows of 131,072 tokens, on two nodes of eight 64 GB cards.
output_dir: output/qwen3_8b_128k
chip: 910B2
model:
  family: qwen3
  size: 8b
  weights: Qwen/Qwen3-8B
  rope_scaling: {kind: yarn, factor: 4, original_positions: 32768}
data:
  train: [data/conversations.jsonl]
  held_out: 0.01
  seq_length: 131072
  mask: segments
train:
  epochs: 2
  global_batch: 2
  micro_batch: 1
  precision: bf16
  eval_every: 100
optimizer:
  lr: 2e-5
  schedule: cosine
  warmup_fraction: 0.03
  final_lr: 2e-6
  weight_decay: 1e-4
parallel: {dp: 2, cp: 8, shard_optimizer: true, recompute: full}
checkpoint: {every: 100}
