# Full fine-tuning of BLOOM-7B1 at 2,048 tokens, on one node of eight 64 GB cards.
output_dir: output/bloom_7b1
chip: 910B2
model:
  family: bloom
  size: 7b1
  weights: bigscience/bloom-7b1
data:
  train: [data/conversations.jsonl]
  held_out: 0.01
  seq_length: 2048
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
