# Full fine-tuning of DeepSeek-V3 at 4,096 tokens, on the 512 dies of 32 910C servers.
base_config: finetune_671b_64gb.yaml
chip: 910C
# The experts' all-to-alls stay within a server. The last stage is shorter, to make room for the head.
parallel:
  dp: 64
  mp: 1
  pp: 8
  ep: 16
  interleave: 4
  stage_layers: [2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 2, 2, 2, 2, 2, 2, 2, 1, 2, 2, 2, 2, 2, 2, 2, 1]
  sequence: false
  shard_accumulators: true
  recompute: full
