# Pretraining of a small Baichuan2, on a CPU. `mindllm init` writes its sample text, Python's language reference.
output_dir: output/quickstart
model:
  family: baichuan2
  layers: 2
  hidden: 64
  heads: 4
tokenizer:
  train_vocab: 1000
data:
  train: [output/sample_text/train.jsonl]
  eval: [output/sample_text/held_out.jsonl]
  seq_length: 64
train:
  steps: 300
  global_batch: 16
  micro_batch: 4
  precision: fp16
  eval_every: 50
optimizer:
  lr: 1e-2
  schedule: cosine
  warmup_steps: 20
  final_lr: 1e-3
checkpoint:
  every: 100
