"""The speed, serial share and peak memory of `prepare`, beside a peer on the same cores.

python benchmarks/data_prepare.py documents|conversations [MEGABYTES ...]

Short documents stand beside the bare tokenizer. Conversations stand beside transformers, in MINDLLM_TORCH_PYTHON.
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
import psutil
from huggingface_hub import snapshot_download
from sentencepiece import SentencePieceProcessor

from mindllm.tokenizers import train_tokenizer

PARAGRAPHS = [part for text in topics.values() for part in text.split("\n\n") if part.strip()]
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def documents(megabytes, paragraphs=30):
    """Documents of one or more random paragraphs of Python's documentation."""
    choose, size = random.Random(0), 0
    while size < megabytes * 1e6:
        text = "\n\n".join(choose.choices(PARAGRAPHS, k=choose.randint(1, paragraphs)))
        size += len(text.encode())
        yield text


def conversations(megabytes):
    """Of one to three exchanges, with one to four paragraphs in each turn."""
    choose, texts = random.Random(0), documents(megabytes, 4)
    while messages := list(zip(("user", "assistant") * choose.randint(1, 3), texts, strict=False)):
        yield {"messages": [{"role": role, "content": text} for role, text in messages]}


def bare_tokenizer(tokenizer, corpus):
    """Seconds of SentencePiece's own threads, on text that is already in memory."""
    with corpus.open() as file:
        texts = [json.loads(line)["text"] for line in file]
    engine, start = SentencePieceProcessor(str(tokenizer / "tokenizer.model")), time.perf_counter()
    for at in range(0, len(texts), 1000):
        engine.encode(texts[at : at + 1000], num_threads=loky.cpu_count())
    return time.perf_counter() - start


def transformers(tokenizer, corpus):
    """Seconds of a process on each core, as `datasets.map` would start them."""
    command = [
        os.environ["MINDLLM_TORCH_PYTHON"],
        Path(__file__).parent / "sides/transformers_chats.py",
        tokenizer,
        corpus,
    ]
    cores, environment = loky.cpu_count(), os.environ | {"TOKENIZERS_PARALLELISM": "false"}
    sides = [
        subprocess.Popen([*command, str(core), str(cores)], stdout=subprocess.PIPE, env=environment)
        for core in range(cores)
    ]
    return max(float(side.communicate()[0]) for side in sides)


def prepare(config):
    """The whole command's seconds, the share of its processor time that is not in a worker, and its peak memory."""
    command = [sys.executable, "-m", "mindllm", "prepare", "--config", str(config)]
    start, peak, busy = time.perf_counter(), 0, {}
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in family))
                busy |= {each.pid: sum(each.cpu_times()[:2]) for each in family}
                process.wait(timeout=0.25)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed")
    return time.perf_counter() - start, busy[process.pid] / sum(busy.values()), peak


def main(folder, kind, sizes):
    if kind == "documents":
        train_tokenizer(topics.values(), 4000).save(tokenizer := folder)
    else:
        tokenizer = Path(snapshot_download(CHAT_MODEL, allow_patterns=["tokenizer*", "special*"]))
    print(f"{loky.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    for megabytes in sizes:
        corpus, config = folder / f"{megabytes}.jsonl", folder / "run.yaml"
        records = (
            ({"text": text} for text in documents(megabytes, 1)) if kind == "documents" else conversations(megabytes)
        )
        with corpus.open("w") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
        config.write_text(
            f"output_dir: {folder}/output\n"
            "model: {family: baichuan2, layers: 1, hidden: 32, heads: 2}\n"
            f"tokenizer: {{path: {tokenizer}}}\n"
            f"data: {{train: {corpus}, seq_length: {1024 if kind == 'documents' else 4096}}}\n"
        )
        peer = (bare_tokenizer if kind == "documents" else transformers)(tokenizer, corpus)
        ours, serial, peak = prepare(config)
        print(
            f"{megabytes} MB of {kind}: {ours:.1f} s, peer {peer:.1f} s, speed ratio {peer / ours:.2f}, "
            f"serial share {serial:.1%}, peak memory {peak / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["documents", "conversations"])
    parser.add_argument("megabytes", type=int, nargs="*", default=[40, 400])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), arguments.kind, arguments.megabytes)
