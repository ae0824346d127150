# CPM 2.6B on ChID, on four nodes of eight 32 GB cards. The settings are those of the Model Zoo's recipe.
base_config: finetune_2.6b_8cards.yaml
model:
  dropout: 0.1
train:
  global_batch: 128
  micro_batch: 4
optimizer:
  lr: 2e-5
  warmup_fraction: 0.1
parallel: {dp: 32}
