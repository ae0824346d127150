# Full fine-tuning of DeepSeek-V3 at 4,096 tokens, on the 512 dies of 32 910C servers.
base_config: finetune_671b_64gb.yaml
chip: 910C
# The last stage is shorter, to make room for the head.
parallel:
  dp: 32
  mp: 2
  pp: 8
  ep: 32
  interleave: 4
  stage_layers: [2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 2, 2, 2, 2, 2, 2, 2, 1, 2, 2, 2, 2, 2, 2, 2, 1]
  recompute: full
