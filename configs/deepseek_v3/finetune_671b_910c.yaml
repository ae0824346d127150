# Full fine-tuning of DeepSeek-V3 at 4,096 tokens, on the 512 dies of 32 910C servers.
base_config: finetune_671b_64gb.yaml
chip: 910C
