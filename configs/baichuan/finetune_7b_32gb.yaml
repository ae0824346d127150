# Full fine-tuning of Baichuan-7B at 512 tokens, on one node of eight first-generation 32 GB cards.
base_config: finetune_7b_64gb.yaml
chip: 910A
data:
  seq_length: 512
train:
  global_batch: 16
  micro_batch: 8
  precision: fp16
parallel: {dp: 2, mp: 4, sequence: true}
