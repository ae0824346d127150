"""Write the toy models that the tests compare with. Needs torch and transformers, and nothing of mindllm.

    python tests/references/make_models.py tests/references/models

Each model is a Hugging Face folder. Beside its weights, expected.safetensors holds token ids and, computed in float64,
their logits, the mean loss and every gradient.
"""

import json
import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import (
    AutoModelForCausalLM,
    BloomConfig,
    GPT2Config,
    LlamaConfig,
    LlamaModel,
    Qwen2Config,
    Qwen3Config,
)

VOCAB, LENGTH, LAYERS, FFN = 37, 12, 2, 20
Z_LOSS = 0.02


def randomise(parameters):
    """Gains and biases too, and large enough that attention is far from uniform."""
    with torch.no_grad():
        for name, parameter in parameters.items():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.copy_(torch.randn(parameter.shape, dtype=torch.float32) * 0.3 + is_gain)


def next_token_loss(logits, ids):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def save_expected(folder, ids, logits, loss, parameters):
    loss.backward()
    expected = {"logits": logits, "loss": loss.reshape(1)} | {f"gradient/{n}": p.grad for n, p in parameters.items()}
    tensors = {name: value.detach().float().contiguous() for name, value in expected.items()}
    save_file(tensors | {"input_ids": ids.int()}, folder / "expected.safetensors")


def write_model(folder, ids, config_class, **options):
    config = config_class(vocab_size=VOCAB, num_hidden_layers=LAYERS, bos_token_id=1, eos_token_id=2, **options)
    model = AutoModelForCausalLM.from_config(config).eval()
    randomise(dict(model.named_parameters()))
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    logits = model.double()(ids).logits
    save_expected(folder, ids, logits, next_token_loss(logits, ids), dict(model.named_parameters()))


def baichuan_parameters(hidden):
    shapes = {"model.embed_tokens": (VOCAB, hidden), "model.norm": (hidden,), "lm_head": (VOCAB, hidden)}
    for i in range(LAYERS):
        shapes |= {
            f"model.layers.{i}.input_layernorm": (hidden,),
            f"model.layers.{i}.self_attn.W_pack": (3 * hidden, hidden),
            f"model.layers.{i}.self_attn.o_proj": (hidden, hidden),
            f"model.layers.{i}.post_attention_layernorm": (hidden,),
            f"model.layers.{i}.mlp.gate_proj": (FFN, hidden),
            f"model.layers.{i}.mlp.up_proj": (FFN, hidden),
            f"model.layers.{i}.mlp.down_proj": (hidden, FFN),
        }
    parameters = {f"{n}.weight": torch.empty(s, dtype=torch.float64, requires_grad=True) for n, s in shapes.items()}
    randomise(parameters)
    return parameters


def llama_body(parameters, ids, hidden, heads):
    """Baichuan with RoPE is transformers' Llama with Q, K and V in one matrix."""
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=hidden,
        intermediate_size=FFN,
        num_hidden_layers=LAYERS,
        num_attention_heads=heads,
        rms_norm_eps=1e-6,
    )
    weights = {}
    for name, value in parameters.items():
        name = name.removeprefix("model.")
        if "W_pack" in name:
            weights |= {name.replace("W_pack", f"{k}_proj"): v for k, v in zip("qkv", value.chunk(3), strict=True)}
        elif name != "lm_head.weight":
            weights[name] = value
    model = LlamaModel(config).double().eval()
    assert weights.keys() == dict(model.named_parameters()).keys()
    return torch.func.functional_call(model, weights, (ids,)).last_hidden_state


def alibi_slopes(heads):
    """As in the ALiBi paper: a geometric series, filled up with every other slope of the next longer one."""
    power = 2 ** math.floor(math.log2(heads))
    series = {n: [(2 ** (-8 / n)) ** (i + 1) for i in range(n)] for n in (power, 2 * power)}
    return torch.tensor(series[power] + series[2 * power][::2][: heads - power], dtype=torch.float64)


def alibi_body(parameters, ids, hidden, heads):
    def normed(x, name):
        return F.rms_norm(x, (hidden,), parameters[f"{name}.weight"], eps=1e-6)

    def linear(x, name):
        return F.linear(x, parameters[f"{name}.weight"])

    distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    bias = (-alibi_slopes(heads)[:, None, None] * distance).masked_fill(distance < 0, -math.inf)
    x = parameters["model.embed_tokens.weight"][ids]
    for layer in (f"model.layers.{i}" for i in range(LAYERS)):
        packed = linear(normed(x, f"{layer}.input_layernorm"), f"{layer}.self_attn.W_pack")
        q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in packed.chunk(3, dim=-1))
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=bias).transpose(1, 2).flatten(2)
        x = x + linear(attended, f"{layer}.self_attn.o_proj")
        h = normed(x, f"{layer}.post_attention_layernorm")
        gated = F.silu(linear(h, f"{layer}.mlp.gate_proj")) * linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(gated, f"{layer}.mlp.down_proj")
    return normed(x, "model.norm")


def write_baichuan(folder, ids, *, rope, second):
    """`second` is Baichuan2: NormHead and the max-z loss."""
    hidden, heads = (16, 2) if rope else (18, 6)
    parameters = baichuan_parameters(hidden)
    config = {
        "model_type": "baichuan",
        "vocab_size": VOCAB,
        "hidden_size": hidden,
        "intermediate_size": FFN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": heads,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "max_position_embeddings" if rope else "model_max_length": 16,
        "z_loss_weight": Z_LOSS if second else 0,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file({name: value.detach().float() for name, value in parameters.items()}, folder / "model.safetensors")

    head = F.normalize(parameters["lm_head.weight"]) if second else parameters["lm_head.weight"]
    logits = F.linear((llama_body if rope else alibi_body)(parameters, ids, hidden, heads), head)
    max_z = logits[:, :-1].max(dim=-1).values.square().mean()
    save_expected(folder, ids, logits, next_token_loss(logits, ids) + config["z_loss_weight"] * max_z, parameters)


def main(out):
    torch.manual_seed(0)
    ids = torch.randint(VOCAB, (2, LENGTH))
    write_model(out / "gpt2", ids, GPT2Config, n_positions=16, n_embd=16, n_head=2, n_inner=FFN)
    write_model(out / "cpm", ids, GPT2Config, n_positions=16, n_embd=12, n_head=4, tokenizer_class="CpmTokenizer")
    for family in ("baichuan", "baichuan2"):
        for scheme in ("rope", "alibi"):
            write_baichuan(out / f"{family}_{scheme}", ids, rope=scheme == "rope", second=family == "baichuan2")
    shape = {"hidden_size": 32, "intermediate_size": FFN, "max_position_embeddings": 64}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    # Of the four frequencies, one is kept, one is blended and two are stretched.
    llama3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}
    llama3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    linear = {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0}
    write_model(out / "llama_tied", ids, LlamaConfig, **shape, rope_parameters=llama3, tie_word_embeddings=True)
    biases = {"attention_bias": True, "mlp_bias": True}
    write_model(out / "llama_biased", ids, LlamaConfig, **shape, rope_parameters=linear, **biases)
    write_model(out / "qwen2", ids, Qwen2Config, **shape, rope_theta=1e6)
    write_model(out / "bloom", ids, BloomConfig, hidden_size=18, n_head=6)
    # Four heads of 12 in a width of 30. Of the six frequencies, two are kept, two are blended and two are stretched.
    yarn = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 128}
    shape |= {"hidden_size": 30, "head_dim": 12, "max_position_embeddings": 512}
    write_model(out / "qwen3", ids, Qwen3Config, **shape, rope_parameters=yarn | {"beta_fast": 8.0})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
