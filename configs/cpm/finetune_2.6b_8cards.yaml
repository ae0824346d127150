# CPM 2.6B on ChID, on one node of eight 32 GB cards. The settings are those of the Model Zoo's recipe.
output_dir: output/cpm_2.6b
chip: 910A
model:
  family: cpm
  size: 2.6b
  weights: weights/cpm-2.6b
  dropout: 0.2
tokenizer:
  path: weights/cpm-2.6b/chinese_vocab.model
data:
  train: [data/chid/train.json]
  seq_length: 725
  packing: false
train:
  epochs: 10
  global_batch: 64
  micro_batch: 8
  precision: fp16
  loss_scale: {initial: 4294967296}
optimizer:
  lr: 1e-5
  schedule: cpm
  warmup_fraction: 0.05
  bias_correction: false
parallel: {dp: 8, shard_optimizer: true, recompute: selective}
checkpoint: {every: epoch, keep: 10}
