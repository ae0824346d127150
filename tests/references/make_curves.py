"""Write curves/: 20 training steps of each family, as mindllm itself computes them. Run it from the checkout.

    python -m tests.references.make_curves

The curves show that a change moved no result, and not that a result is right. Make them again only for a change that
is meant to move one. Only the public API is used, so an earlier release can make them too.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

import mindllm

REFERENCES = Path(__file__).resolve().parent
CURVES = REFERENCES / "curves"
VOCAB, SPECIAL = 37, ["<unk>", "<s>", "</s>"]
METRICS = ("loss", "grad_norm", "lr", "eval_loss", "balance_loss", "mtp_losses")
JOB = {
    "device": "cpu",
    "tokenizer": {"path": str(CURVES / "tokenizer.json")},
    "data": {"train": [str(CURVES / "ids.txt")], "held_out": 0.1, "seq_length": 16},
    "train": {"steps": 20, "global_batch": 4, "micro_batch": 2},
    # A large epsilon keeps AdamW from blowing up the rounding of a gradient that is nearly zero.
    "optimizer": {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1, "warmup_steps": 4, "schedule": "cosine"},
}
# At the full rate, some runs move past the test's bounds when the rate changes in its last bit.
SLOWER = "optimizer.lr=3e-3"
# By name: the initial weights, and other settings.
RUNS = {
    "baichuan_rope": ("models/baichuan_rope", "model.family=baichuan"),
    "baichuan2_rope": ("models/baichuan2_rope", f"model.family=baichuan2 model.z_loss=0.02 {SLOWER}"),
    "baichuan2_alibi": ("models/baichuan2_alibi", "model.family=baichuan2 data.mask=segments"),
    "bloom": ("models/bloom", "parallel.recompute=full"),
    "cpm": ("models/cpm", "model.dropout=0.1 optimizer.bias_correction=false data.packing=false"),
    "gpt2": ("models/gpt2", "train.freeze=[embedding.positions]"),
    "gpt_moe": ("curves/gpt_moe", "model.top_k=2 model.mtp_depth=1"),
    "llama": ("models/llama_biased", "data.loss_average=sample"),
    "llama_lora": ("models/llama_tied", f"lora.weights={REFERENCES / 'adapters/llama_tied'}"),
    "qwen2": ("models/qwen2", "data.reset_attention_mask=false data.reset_position_ids=false"),
    "qwen3": ("models/qwen3", ""),
    "qwen3_moe": ("options/qwen3_moe", "model.balance_loss=0.1"),
    "deepseek_v3": ("options/deepseek_v3", f"model.mtp_depth=1 model.bias_update_rate=0.01 {SLOWER}"),
    "glm4_moe": ("options/glm4_moe", f"parallel.recompute=full {SLOWER}"),
    "mistral": ("options/mistral", "data.mask=segments"),
}


def train(name, folder):
    """For each metric, its values at the steps that have one."""
    weights, settings = RUNS[name]
    overrides = [f"model.weights={REFERENCES / weights}", f"output_dir={folder}", *settings.split()]
    mindllm.train(mindllm.Config(**JOB), overrides)
    lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return {key: values for key in METRICS if (values := [line[key] for line in lines if key in line])}


def write_data():
    """Each word is its own id. The ids of a document rise by small steps, so that there is something to learn."""
    words = [*SPECIAL, *map(str, range(len(SPECIAL), VOCAB))]
    tokenizer = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(CURVES / "tokenizer.json"), pretty=False)
    rng, plain = np.random.default_rng(0), VOCAB - len(SPECIAL)
    walks = [rng.integers(plain) + rng.integers(1, 3, rng.integers(3, 22)).cumsum() for _ in range(60)]
    (CURVES / "ids.txt").write_text("".join(" ".join(map(str, walk % plain + len(SPECIAL))) + "\n" for walk in walks))


def write_gpt_moe():
    """Hugging Face has no format for this family, so its weights are a checkpoint of ours, which records its paths."""
    shutil.copytree(CURVES, "data")
    model = "model={family: gpt_moe, layers: 2, hidden: 8, heads: 2, ffn: 12, positions: 16, top_k: 2, mtp_depth: 1}"
    trained = mindllm.train(mindllm.Config(**JOB), [model, "tokenizer.path=data", "data.train=data/ids.txt"])
    shutil.copytree(trained["checkpoint"], CURVES / "gpt_moe")


def main():
    shutil.rmtree(CURVES, ignore_errors=True)
    CURVES.mkdir()
    write_data()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_gpt_moe()
        for name in RUNS:
            lines = [f'  "{key}": {json.dumps(values)}' for key, values in train(name, name).items()]
            (CURVES / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
