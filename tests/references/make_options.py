"""Write toy models that have each option of today's families on and off. Needs torch and transformers alone.

    python tests/references/make_options.py tests/references/options

Each is a Hugging Face folder, with an expected.safetensors as make_models.py describes it. That also holds the greedy
reply, from the cache, to the first row.
"""

import sys
from pathlib import Path

import torch
from make_models import VOCAB, next_token_loss, randomise
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

LENGTH, REPLY = 19, 8
SHAPE = {"vocab_size": VOCAB, "hidden_size": 14, "intermediate_size": 10, "max_position_embeddings": 512}
SHAPE |= {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 4}
SHAPE |= {"bos_token_id": 1, "eos_token_id": None, "rms_norm_eps": 1e-3}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 128}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}}
DYNAMIC |= {"max_position_embeddings": 8}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
SOFTMAX = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 3}
SIGMOID = {"n_routed_experts": 9, "num_experts_per_tok": 4, "moe_intermediate_size": 3, "n_group": 3, "topk_group": 2}
SIGMOID |= {"first_k_dense_replace": 1, "routed_scaling_factor": 2.5}
PLAIN = {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "routed_scaling_factor": 1.0, "n_shared_experts": 2}
LATENT = {"num_attention_heads": 3, "num_key_value_heads": 3, "q_lora_rank": 7, "kv_lora_rank": 5}
LATENT |= {"qk_nope_head_dim": 5, "qk_rope_head_dim": 6, "v_head_dim": 3, "head_dim": 6}

# By name: the model type, and its options.
MODELS = {
    "qwen3-window": ("qwen3", WINDOW | {"max_window_layers": 1, "attention_bias": True, "tie_word_embeddings": True}),
    "qwen3-dynamic": ("qwen3", DYNAMIC),
    "qwen3_moe": ("qwen3_moe", SOFTMAX | {"norm_topk_prob": True}),
    "qwen3_moe-window": ("qwen3_moe", SOFTMAX | WINDOW | {"mlp_only_layers": [1], "attention_bias": True}),
    "qwen3_moe-sparse": (
        "qwen3_moe",
        SOFTMAX | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "num_experts_per_tok": 1, "rope_parameters": YARN},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        SIGMOID | LATENT | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}},
    ),
    "deepseek_v3-plain": (
        "deepseek_v3",
        SIGMOID | LATENT | PLAIN | {"q_lora_rank": None, "rope_interleave": False, "first_k_dense_replace": 0},
    ),
    "deepseek_v3-biased": (
        "deepseek_v3",
        SIGMOID | LATENT | {"attention_bias": True, "n_shared_experts": 0, "rope_parameters": YARN, "v_head_dim": 12},
    ),
    "deepseek_v3-dense": ("deepseek_v3", SIGMOID | LATENT | {"first_k_dense_replace": 3, "tie_word_embeddings": True}),
    "glm4_moe": ("glm4_moe", SIGMOID | {"head_dim": 8, "attention_bias": True, "use_qk_norm": True}),
    "glm4_moe-plain": ("glm4_moe", SIGMOID | PLAIN | {"head_dim": 6, "partial_rotary_factor": 0.7}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "mistral-whole": ("mistral", {"sliding_window": None, **DYNAMIC}),
}


def gradients(model):
    """Under the names of the files, which hold each expert apart."""
    for name, parameter in model.named_parameters():
        experts, _, kind = name.rpartition(".")
        if parameter.grad is None:
            continue
        if not experts.endswith(".experts"):
            yield name, parameter.grad
            continue
        parts = ("gate", "up") if kind == "gate_up_proj" else ("down",)
        for index, gradient in enumerate(parameter.grad):
            for part, rows in zip(parts, gradient.chunk(len(parts)), strict=True):
                yield f"{experts}.{index}.{part}_proj.weight", rows


def write(folder, model_type, options):
    torch.manual_seed(0)
    ids = torch.randint(VOCAB, (2, LENGTH))
    config = AutoConfig.for_model(model_type, **SHAPE | options)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    randomise(dict(model.named_parameters()) | {n: b for n, b in model.named_buffers() if "correction_bias" in n})
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    logits = model.double()(ids).logits
    loss = next_token_loss(logits, ids)
    loss.backward()
    expected = {"logits": logits, "loss": loss.reshape(1)} | {f"gradient/{n}": value for n, value in gradients(model)}
    tensors = {name: value.detach().float().clone() for name, value in expected.items()}
    reply = model.generate(ids[:1], attention_mask=torch.ones_like(ids[:1]), do_sample=False, max_new_tokens=REPLY)
    save_file(tensors | {"input_ids": ids.int(), "reply": reply[0, LENGTH:].int()}, folder / "expected.safetensors")


if __name__ == "__main__":
    for name, (model_type, options) in MODELS.items():
        write(Path(sys.argv[1], name), model_type, options)
