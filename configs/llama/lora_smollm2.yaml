# LoRA on SmolLM2-135M-Instruct, on a CPU. `mindllm init` writes its sample conversations.
output_dir: output/smollm2_lora
model:
  weights: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  rank: 8
  alpha: 16
  targets: [query, value]
data:
  train: [output/sample_conversations/train.jsonl]
  eval: [output/sample_conversations/held_out.jsonl]
  seq_length: 80
  packing: false
train:
  steps: 40
  global_batch: 2
optimizer:
  lr: 3e-3
  schedule: linear
  warmup_steps: 3
