# Full fine-tuning of Qwen3-30B-A3B at 4,096 tokens, on one 910C server of 16 dies.
base_config: finetune_30b_a3b_64gb.yaml
chip: 910C
parallel: {mp: 4, pp: 1, ep: 16}
