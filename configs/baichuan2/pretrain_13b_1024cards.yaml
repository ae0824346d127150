# Continued pretraining of Baichuan2-13B on 128 nodes of eight 64 GB cards, at six million tokens a step.
base_config: pretrain_13b_32cards.yaml
train:
  global_batch: 1536
  micro_batch: 4
parallel: {dp: 128, mp: 8, sequence: true, recompute: none}
