"""The `mlflow` callback. Other trackers import the run's TensorBoard events, and MLflow cannot."""

import math
import re
from typing import Any

from mindllm import storage
from mindllm.config import Config, dump_config
from mindllm.report.runs import points
from mindllm.training.callbacks import Callback


class MLflow(Callback):
    """Each start is a run of its own, named after `output_dir`. MLflow's own variables say where it goes."""

    def on_start(self, config: Config, step: int) -> None:
        import mlflow

        self._mlflow = mlflow
        name = storage.address(storage.local_path(config.output_dir))
        mlflow.start_run(run_name=name, tags={"first_step": step + 1})
        mlflow.log_text(dump_config(config), "config.yaml")

    def on_step(self, metrics: dict[str, Any]) -> None:
        for step, values in points(metrics).items():
            # A held-out source's path may hold characters that MLflow refuses in a name.
            named = {re.sub(r"[^\w/-]|(?<=/)/", "_", name): it for name, it in values.items() if math.isfinite(it)}
            self._mlflow.log_metrics(named, step, synchronous=False)

    def on_end(self) -> None:
        self._mlflow.flush_async_logging()
        self._mlflow.end_run()
