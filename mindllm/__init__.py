"""Train and fine-tune decoder language models with MindSpore.

`__all__` is the whole public API, and each name is imported on first use. Every module is private, except that
importing `mindllm.compat.bridge` registers our models with MindFormers, and `mindllm.harness` with
lm-evaluation-harness.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "Callback": "training.callbacks",
    "Config": "config",
    "DerivedFamily": "families.family",
    "RunError": "errors",
    "UserError": "errors",
    "chat": "api.inference",
    "check": "api.checking",
    "compile_graphs": "api.rehearsal",
    "diagnose": "api.checking",
    "evaluate": "api.inference",
    "export": "api.exporting",
    "init": "api.starting",
    "launch_training": "api.training",
    "load_config": "compat",
    "migrate": "api.legacy",
    "plan": "api.checking",
    "predict": "api.inference",
    "prepare": "api.training",
    "quickstart": "api.starting",
    "rehearse": "api.rehearsal",
    "run_virtual": "api.rehearsal",
    "serve": "api.serving",
    "show": "api.training",
    "train": "api.training",
    "write_report": "api.reporting",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mindllm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mindllm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
