# Continued pretraining of Baichuan2-13B on 128 nodes of eight 64 GB cards, at eight million tokens a step.
base_config: pretrain_13b_32cards.yaml
train:
  global_batch: 2048
parallel: {dp: 128}
