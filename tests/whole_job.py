"""A toy job from text to export, for any interpreter that has mindllm. It writes what it computed to `job.json`."""

import json
import sys
from pathlib import Path

import mindllm

FROM_EXPORT = ["model.weights=exported", "tokenizer.train_vocab=null"]
VARIANTS = {
    "lora": ["lora.rank=2", *FROM_EXPORT],
    "experts": ["model={family: gpt_moe, layers: 2, dropout: 0.1}", "data.mask=segments", "parallel.recompute=full"],
    "dpo": [
        "dpo.sft_weight=0.5",
        "optimizer.lr=1e-4",
        "data.train=pairs.jsonl",
        "data.eval=[]",
        "data.chat_format=none",
        *FROM_EXPORT,
    ],
    "half": ["model.family=bloom", "train.precision=fp16", "train.loss_scale.initial=1024"],
}


def losses(folder):
    return [json.loads(line)["loss"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def main(recipe):
    mindllm.train(recipe, ["train.steps=3"])
    mindllm.train(recipe)
    found = {"resumed": [*losses("output"), mindllm.evaluate(recipe)["loss"]]}
    found["reply"] = mindllm.predict(recipe, prompts=["A class"], max_new_tokens=8)["outputs"][0]["token_ids"]
    mindllm.export(recipe, to="hf", out="exported")
    mindllm.export(recipe, to="mindir", out="graph")
    Path("pairs.jsonl").write_text(json.dumps({"prompt": "A class", "chosen": "is an object", "rejected": "is not"}))
    for name, settings in VARIANTS.items():
        mindllm.train(recipe, [*settings, f"output_dir={name}"])
        found[name] = losses(name)
    Path("job.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
