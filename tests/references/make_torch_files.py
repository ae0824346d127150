"""Have PyTorch save the toy models of make_models.py as pytorch_model*.bin, in the ways that published files come.

python tests/references/make_torch_files.py tests/references/models tests/references/torch_files
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import GPT2LMHeadModel


def folder_for(model, out):
    out.mkdir(parents=True, exist_ok=True)
    shutil.copy(model / "config.json", out)
    return out


def write_sharded_bf16(model, out):
    """As Baichuan is published. Each shard's tensors are views of one buffer, as DeepSpeed leaves them."""
    tensors = {name: value.bfloat16() for name, value in load_file(model / "model.safetensors").items()}
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4, dtype=torch.bfloat16)
    weight_map = {}
    for number, names in enumerate((list(tensors)[:7], list(tensors)[7:]), 1):
        file = f"pytorch_model-{number:05d}-of-00002.bin"
        views = torch.cat([tensors[name].flatten() for name in names]).split([tensors[name].numel() for name in names])
        torch.save({name: view.view_as(tensors[name]) for name, view in zip(names, views, strict=True)}, out / file)
        weight_map |= dict.fromkeys(names, file)
    (out / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}, indent=2) + "\n")


def write_legacy_fp16(model, out):
    """The format before PyTorch 1.6, with the tied head, a mask buffer, a parameter and a transposed view."""
    tensors = GPT2LMHeadModel.from_pretrained(model).half().state_dict()
    tensors["transformer.h.0.attn.bias"] = torch.ones(1, 1, 16, 16, dtype=torch.uint8).tril()
    tensors["transformer.h.0.attn.masked_bias"] = torch.tensor(-1e4)
    tensors["transformer.ln_f.bias"] = torch.nn.Parameter(tensors["transformer.ln_f.bias"])
    tensors["transformer.h.1.mlp.c_fc.weight"] = tensors["transformer.h.1.mlp.c_fc.weight"].T.contiguous().T
    torch.save(tensors, out / "pytorch_model.bin", _use_new_zipfile_serialization=False)


if __name__ == "__main__":
    models, out = map(Path, sys.argv[1:])
    write_sharded_bf16(models / "baichuan2_rope", folder_for(models / "baichuan2_rope", out / "baichuan2_rope"))
    write_legacy_fp16(models / "cpm", folder_for(models / "cpm", out / "cpm"))
