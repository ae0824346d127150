import os

import pytest

from tests.data.kit import write_lines

READ = """
import json, mlflow
client = mlflow.MlflowClient()
[run] = client.search_runs(["0"])
history = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
print(json.dumps([run.info.status, {name: sorted([it.step, it.value] for it in own) for name, own in history.items()}]))
"""


@pytest.mark.ci
def test_mlflow_gets_every_step_offline(cli, tiny_recipe, read_metrics, tmp_path):
    store = {"MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    env = os.environ | store | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    held_out = [write_lines(tmp_path / name, [{"text": "A class"}]) for name in ("a (1).jsonl", "b.jsonl")]
    settings = ["train.callbacks=[mlflow]", "output_dir=run", f"data.eval=[{held_out[0]}, ./b.jsonl]"]
    cli("train", "--config", tiny_recipe, *settings, cwd=tmp_path, env=env)
    status, curves = cli("--json", program=["-c", READ], env=env).json
    assert status == "FINISHED" and curves["loss"] == [
        [it["step"], it["loss"]] for it in read_metrics(tmp_path / "run")
    ]
    assert [[step for step, _ in curves[name]] for name in curves if name.startswith("eval_losses/")] == [[0, 6]] * 2
