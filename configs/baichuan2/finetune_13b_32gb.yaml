# Full fine-tuning of Baichuan2-13B at 512 tokens, on two nodes of eight first-generation 32 GB cards.
base_config: finetune_13b_64gb.yaml
chip: 910A
data:
  seq_length: 512
train:
  micro_batch: 2
  precision: fp16
parallel: {dp: 1, mp: 8, pp: 2, shard_optimizer: false, shard_accumulators: false, recompute: full}
