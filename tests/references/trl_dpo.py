"""Trains with TRL's DPOTrainer, on all pairs in each step. Prints its log, and saves each step's gradients.

python tests/references/trl_dpo.py MODEL PAIRS.jsonl SETTINGS_JSON
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer


class SaveGradients(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        gradients = {name: weight.grad.numpy() for name, weight in model.named_parameters()}
        np.savez(f"gradients_{state.global_step + 1}.npz", **gradients)


if __name__ == "__main__":
    name, path, settings = sys.argv[1:]
    pairs = Dataset.from_list([json.loads(line) for line in Path(path).read_text().splitlines()])
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "save_strategy": "no"}
    plain |= {"max_grad_norm": 0, "lr_scheduler_type": "constant", "logging_steps": 1}
    config = DPOConfig("trl", per_device_train_batch_size=len(pairs), **plain, **json.loads(settings))
    model, reference = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for _ in range(2))
    tokenizer, callbacks = AutoTokenizer.from_pretrained(name), [SaveGradients()]
    trainer = DPOTrainer(model, reference, config, train_dataset=pairs, processing_class=tokenizer, callbacks=callbacks)
    trainer.train()
    print(json.dumps(trainer.state.log_history[:-1]))
