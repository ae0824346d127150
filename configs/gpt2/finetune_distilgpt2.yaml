# Full fine-tuning of DistilGPT2, on a CPU. It has CPM's architecture. `mindllm init` writes its sample text.
output_dir: output/distilgpt2
model:
  weights: distilbert/distilgpt2
data:
  train: [output/sample_text/train.jsonl]
  eval: [output/sample_text/held_out.jsonl]
  seq_length: 128
train:
  steps: 20
  global_batch: 4
optimizer:
  lr: 1e-4
  schedule: linear
  warmup_steps: 2
