# DPO on the adapter of llama/lora_smollm2, on a CPU. `mindllm init` writes its sample pairs.
output_dir: output/smollm2_dpo
model:
  weights: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  weights: output/smollm2_lora
dpo:
  beta: 0.1
  sft_weight: 5.0
data:
  train: [output/sample_pairs/train.jsonl]
  eval: [output/sample_pairs/held_out.jsonl]
  seq_length: 160
  packing: false
train:
  steps: 24
  global_batch: 2
optimizer:
  lr: 3e-3
  schedule: linear
  warmup_steps: 2
