# Full fine-tuning of Qwen3-30B-A3B at 4,096 tokens, on one 910C server of 16 dies.
base_config: finetune_30b_a3b_64gb.yaml
chip: 910C
train:
  micro_batch: 2
parallel: {dp: 4, mp: 4, ep: 16, sequence: true, recompute: none, loss_chunks: 8}
