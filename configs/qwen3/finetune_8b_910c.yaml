# Full fine-tuning of Qwen3-8B at 4,096 tokens, on one 910C server of 16 dies.
base_config: finetune_8b_64gb.yaml
chip: 910C
parallel: {dp: 8, mp: 2, pp: 1, sequence: true, recompute: none}
