# Full fine-tuning of Baichuan-13B at 512 tokens, on two nodes of eight first-generation 32 GB cards.
base_config: finetune_13b_64gb.yaml
chip: 910A
data:
  seq_length: 512
train:
  global_batch: 16
  micro_batch: 4
  precision: fp16
parallel: {mp: 4, pp: 4, interleave: 4}
