"""Make adapters/: PEFT's own adapters on toy models, each with the logits that it gives. Needs torch and peft."""

from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

HERE = Path(__file__).parent
OPTIONS = {
    "gpt2": {"target_modules": ["c_attn", "mlp.c_proj"], "fan_in_fan_out": True, "use_rslora": True},
    "bloom": {"target_modules": ["query_key_value", "dense"], "rank_pattern": {"dense": 3}},
    "llama_tied": {"target_modules": r".*\.1\..*_proj", "alpha_pattern": {"up_proj": 7}},
    "llama_biased": {"target_modules": ["q_proj"]},  # on a vocabulary that is cut, so PEFT stores both tables
    "cpm": {"target_modules": ["c_attn"], "fan_in_fan_out": True, "modules_to_save": ["lm_head"]},  # which unties it
}

if __name__ == "__main__":
    for name, options in OPTIONS.items():
        torch.manual_seed(0)
        base, out = HERE / "models" / name, HERE / "adapters" / name
        config = LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=3, init_lora_weights=False, **options)
        model, is_cut = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), name == "llama_biased"
        if is_cut:
            model.resize_token_embeddings(model.config.vocab_size - 1)
        model = get_peft_model(model, config).eval()
        for key, table in model.named_parameters():
            if "modules_to_save" in key:
                table.data += 0.1 * torch.randn_like(table)
        model.peft_config["default"].base_model_name_or_path = f"models/{name}"
        model.save_pretrained(out, safe_serialization=name != "bloom", save_embedding_layers=is_cut)
        (out / "README.md").unlink()
        ids = load_file(base / "expected.safetensors")["input_ids"].long() % model.config.vocab_size
        with torch.no_grad():
            np.save(out / "logits.npy", model(ids).logits.numpy())
