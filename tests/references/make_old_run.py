"""Writes old_run.tar.xz: a run of commit 271f3e3, stopped at step 2, and the losses that it went on to.

Run it with that commit on PYTHONPATH. Later commits make other rows of both of its sources.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from mindllm.tokenizers import train_tokenizer

CONFIG = """\
device: cpu
model: {family: llama, layers: 1, hidden: 8, heads: 1, ffn: 8}
lora: {rank: 1}
tokenizer: {path: tokenizer}
data: {train: [texts.jsonl, chats.jsonl], held_out: 0.2, seq_length: 48, packing: false}
train: {steps: 5, global_batch: 2}
optimizer: {lr: 0.1}
checkpoint: {every: 2, keep: 3}
"""

archive = Path(__file__).resolve().with_name("old_run")
with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    texts = [f"Text {number} is short." for number in range(5)]
    Path("tokenizer").mkdir()
    train_tokenizer(texts, 300).save(Path("tokenizer"))
    Path("tokenizer/tokenizer_config.json").write_text('{"add_bos_token": true}')
    Path("texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    chats = [{"prompt": text, "response": "Yes.", "images": ["cat.png"]} for text in texts]
    Path("chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    Path("run.yaml").write_text(CONFIG)
    subprocess.run([sys.executable, "-m", "mindllm", "train", "--config", "run.yaml"], check=True)
    shutil.copy("output/metrics.jsonl", "expected.jsonl")
    for folder in [*sorted(Path("output/checkpoints").iterdir())[1:], "output/.job", "output/tensorboard"]:
        shutil.rmtree(folder)
    shutil.make_archive(str(archive), "xztar")
