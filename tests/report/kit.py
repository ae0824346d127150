"""Runs' folders with made-up figures."""

import json

from mindllm.result import finite


def line(step, **fields):
    usual = {"loss": 2 + 8 / step, "lr": 1e-4, "grad_norm": 1.5, "loss_scale": 1024.0, "tokens": 100}
    return {"step": step, "overflow": False, "skipped": False, "tokens_per_second": 50.0} | usual | fields


def write_run(folder, lines, config="seed: 0\n"):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(finite(each)) + "\n" for each in lines))
    (folder / "config.yaml").write_text(config, encoding="utf-8")
    return folder
