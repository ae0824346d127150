# Full fine-tuning of Baichuan2-13B at 512 tokens, on two nodes of eight first-generation 32 GB cards.
base_config: finetune_13b_64gb.yaml
chip: 910A
data:
  seq_length: 512
train:
  global_batch: 16
  micro_batch: 8
  precision: fp16
parallel: {dp: 2, shard_optimizer: true}
