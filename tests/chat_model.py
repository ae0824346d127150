"""A random Llama of two layers as a Hugging Face folder, with a tokenizer of bytes and a chat template."""

import json

import numpy as np
from safetensors.numpy import save_file

SPECIALS = ["<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}:"
    "{{ message.content or '' }}{{ message.tool_calls | tojson if message.tool_calls }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
POSITIONS = 512
_HIDDEN, _FFN = 32, 48


def _tokenizer():
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]  # GPT-2 spells the other bytes from U+0100 on.
    hidden = [byte for byte in range(256) if byte not in shown]
    tokens = [chr(byte if byte in shown else 256 + hidden.index(byte)) for byte in range(256)]
    merges = [["Ġ", letter] for letter in "ABCD"]
    tokens += [*map("".join, merges), *SPECIALS]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    bytes_ = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": tokens.index(it), "content": it, "special": True} | flags for it in SPECIALS],
        "pre_tokenizer": bytes_,
        "decoder": bytes_,
        "model": {"type": "BPE", "vocab": {token: id_ for id_, token in enumerate(tokens)}, "merges": merges},
    }


def write_chat_model(folder, seed=0):
    tokenizer, random = _tokenizer(), np.random.default_rng(seed)
    vocab = len(tokenizer["model"]["vocab"])
    layer = {
        f"self_attn.{name}_proj": (_HIDDEN // share, _HIDDEN) for name, share in zip("qkvo", (1, 2, 2, 1), strict=True)
    }
    layer |= {"mlp.gate_proj": (_FFN, _HIDDEN), "mlp.up_proj": (_FFN, _HIDDEN), "mlp.down_proj": (_HIDDEN, _FFN)}
    layer |= {"input_layernorm": (_HIDDEN,), "post_attention_layernorm": (_HIDDEN,)}
    shapes = {f"model.layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (vocab, _HIDDEN), "lm_head": (vocab, _HIDDEN), "model.norm": (_HIDDEN,)}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2, "vocab_size": vocab}
    config |= {"hidden_size": _HIDDEN, "intermediate_size": _FFN, "num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {
        "max_position_embeddings": POSITIONS,
        "rms_norm_eps": 1e-6,
        "eos_token_id": vocab - 1,
        "bos_token_id": None,
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIALS[1], "chat_template": TEMPLATE}
    folder.mkdir()
    tensors = {f"{name}.weight": random.normal("norm" in name, 0.3, it).astype("f4") for name, it in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name, content in {"config": config, "tokenizer": tokenizer, "tokenizer_config": settings}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def write_pairs(path, count=8):
    """In TRL's conversational layout, of uneven lengths."""

    def turn(role, text):
        return [{"role": role, "content": text}]

    pairs = [
        {"prompt": turn("user", f"{n}+{n}?"), "chosen": turn("assistant", f"{2 * n}" + "!" * (n % 4))}
        | {"rejected": turn("assistant", "no " * (n % 3) + "idea")}
        for n in range(count)
    ]
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return path
