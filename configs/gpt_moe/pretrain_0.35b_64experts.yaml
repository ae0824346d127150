# Pretraining of GPT-MoE with 64 experts, 6.7B parameters in all, on one node of eight 64 GB cards.
# Each card holds eight experts of every second layer.
output_dir: output/gpt_moe_0.35b_64
chip: 910B2
model:
  family: gpt_moe
  size: 0.35b-64
  capacity_factor: 1.25
tokenizer:
  train_vocab: 51200
data:
  train: [data/corpus.jsonl]
  held_out: 0.001
  seq_length: 2048
  mask: segments
train:
  steps: 100000
  global_batch: 256
  micro_batch: 16
  precision: bf16
  eval_every: 1000
optimizer:
  lr: 2e-4
  schedule: cosine
  warmup_steps: 1000
  final_lr: 2e-6
  weight_decay: 0.1
parallel: {dp: 8, ep: 8, shard_optimizer: true, recompute: selective}
checkpoint: {every: 1000}
