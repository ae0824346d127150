# Continued pretraining of Baichuan2-13B on 128 nodes of eight 64 GB cards, at six million tokens a step.
base_config: pretrain_13b_32cards.yaml
train:
  global_batch: 1536
# dp x mp divides the gate and up matrix's 27,392 rows, so that the optimizer is split evenly.
parallel: {dp: 128, mp: 2, pp: 4}
