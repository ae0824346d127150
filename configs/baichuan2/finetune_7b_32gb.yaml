# Full fine-tuning of Baichuan2-7B at 512 tokens, on two nodes of eight first-generation 32 GB cards.
base_config: finetune_7b_64gb.yaml
chip: 910A
data:
  seq_length: 512
train:
  micro_batch: 2
  precision: fp16
parallel: {dp: 2, mp: 4, pp: 2, shard_optimizer: true, recompute: full}
