# Full fine-tuning of Qwen3-32B at 4,096 tokens, on one 910C server of 16 dies.
base_config: finetune_32b_64gb.yaml
chip: 910C
