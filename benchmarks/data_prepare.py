"""The speed and peak memory of preparing text, beside the bare tokenizer on the same cores.

python benchmarks/data_prepare.py [--paragraphs N] [MEGABYTES ...]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

import loky
import numpy as np
import psutil
from sentencepiece import SentencePieceProcessor

from mindllm.tokenizers import train_tokenizer

PARAGRAPHS = [part for text in topics.values() for part in text.split("\n\n") if part.strip()]


def documents(megabytes, paragraphs=30):
    """Documents of one or more random paragraphs of Python's documentation."""
    choose, size = random.Random(0), 0
    while size < megabytes * 1e6:
        text = "\n\n".join(choose.choices(PARAGRAPHS, k=choose.randint(1, paragraphs)))
        size += len(text.encode())
        yield text


def clocks():
    """Seconds on the wall, and on the cores for this process and its finished children."""
    return np.array([time.perf_counter(), sum(os.times()[:4])])


def tokenize(model, texts):
    """The clocks of SentencePiece's own threads, on text that is already in memory."""
    engine, start = SentencePieceProcessor(str(model)), clocks()
    for at in range(0, len(texts), 1000):
        engine.encode(texts[at : at + 1000], num_threads=loky.cpu_count())
    return clocks() - start


def prepare(config):
    """The clocks and peak resident bytes of the whole command, with its workers."""
    command = [sys.executable, "-m", "mindllm", "prepare", "--config", str(config)]
    start, peak = clocks(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
                process.wait(timeout=0.25)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed")
    return clocks() - start, peak


def main(folder, sizes, paragraphs):
    train_tokenizer(topics.values(), 4000).save(folder)
    print(f"{loky.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    for megabytes in sizes:
        texts, corpus, config = (
            list(documents(megabytes, paragraphs)),
            folder / f"{megabytes}.jsonl",
            folder / "run.yaml",
        )
        with corpus.open("w") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
        config.write_text(
            f"output_dir: {folder}/output\n"
            "model: {family: baichuan2, layers: 1, hidden: 32, heads: 2}\n"
            f"tokenizer: {{path: {folder}/tokenizer.model}}\n"
            f"data: {{train: {corpus}, seq_length: 1024}}\n"
        )
        bare = tokenize(folder / "tokenizer.model", texts)
        ours, peak = prepare(config)
        print(f"{megabytes} MB, peak memory {peak / 1e6:.0f} MB")
        for clock, seconds, bare_seconds in zip(("wall", "CPU"), ours, bare, strict=True):
            print(f"  {clock}: {seconds:.1f} s, bare {bare_seconds:.1f} s, speed ratio {bare_seconds / seconds:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=int, nargs="*", default=[20, 200])
    parser.add_argument("--paragraphs", type=int, default=30, help="the most in one document")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), arguments.megabytes, arguments.paragraphs)
