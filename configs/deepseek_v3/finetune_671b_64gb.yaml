# Full fine-tuning of DeepSeek-V3 at 4,096 tokens, on 64 nodes of eight 64 GB cards.
output_dir: output/deepseek_v3
chip: 910B2
model:
  family: deepseek_v3
  size: 671b
  weights: deepseek-ai/DeepSeek-V3
  mtp_depth: 1
data:
  train: [data/conversations.jsonl]
  held_out: 0.01
  seq_length: 4096
  mask: segments
train:
  epochs: 2
  global_batch: 512
  micro_batch: 1
  precision: bf16
  eval_every: 500
optimizer:
  lr: 5e-6
  schedule: cosine
  warmup_fraction: 0.03
  final_lr: 1e-6
  weight_decay: 1e-4
parallel: {dp: 16, mp: 8, pp: 4, ep: 128, stage_layers: [16, 16, 16, 13], sequence: true, shard_optimizer: true}
checkpoint: {every: 500}
