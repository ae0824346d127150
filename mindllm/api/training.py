"""Preparing data and looking at it, and training, in this process or under msrun."""

import logging
from collections.abc import Sequence
from pathlib import Path

from mindllm import checkpoint, data, heartbeat, launch, planning, runtime, storage
from mindllm.api.job import ConfigSource, Job
from mindllm.checkpoint import Checkpoint, OpenModel
from mindllm.errors import Unrecoverable, UserError
from mindllm.report.goodput import GOODPUT, Goodput, read_goodput
from mindllm.result import Result

logger = logging.getLogger(__name__)


def prepare(config: ConfigSource, overrides: Sequence[str] = ()) -> Result:
    """Turn the raw files into MindRecord, unless that has been done."""
    job = Job.load(config, overrides)
    prepared = job.prepare(job.open())
    data.publish(job.config)
    return Result(prepared.summary(), **prepared.as_json())


def show(
    config: ConfigSource, overrides: Sequence[str] = (), *, rows: int | None = None, step: int | None = None
) -> Result:
    """The first rows of the training data, unshuffled, or the rows of one step."""
    with Job.load(config, overrides).read_only() as job:
        model = job.open()
        prepared = job.prepare(model)
        dataset = prepared.train or next(iter(prepared.eval.values()))
        for loss in dataset.report.losses():
            logger.info("%s", loss)
        shown = data.show(dataset, job.config, model.tokenizer, count=rows, step=step, run=job.recorded_run())
    return Result(shown.summary(), **shown.as_json())


def train(config: ConfigSource, overrides: Sequence[str] = ()) -> Result:
    """Train to the last step, from the newest checkpoint if there is one."""
    job = Job.load(config, overrides)
    job.check_trainable()  # first, because msrun waits for its scheduler, so a mistake must end that too
    if launch.is_scheduler():
        launch.serve_as_scheduler()
    try:
        return _train(job, job.start())
    except Unrecoverable:
        heartbeat.beat(is_unrecoverable=True)
        raise


def _train(job: Job, world: runtime.World) -> Result:
    from mindllm.training import resume
    from mindllm.training.run_dir import RunDir
    from mindllm.training.trainer import run_training

    settings = job.config
    with RunDir(settings.output_dir, world).held() as output:
        resumed = resume.agree_on_start(settings, output)
        model = job.open(resumed)
        job.origins.refuse(planning.check_memory(settings, model.architecture, world.chip))
        prepared = _prepare_to_resume(job, model, resumed)
        if world.rank == 0:
            data.publish(settings)
        state = run_training(settings, output, model, prepared, resumed, job.open)
    folder, way_back = output.checkpoint_address(state.step), output.good_checkpoint(state)
    if failure := state.failure():
        raise Unrecoverable(f"{failure}{way_back} The last checkpoint is {folder}")
    is_idle = resumed and resumed.step == state.step
    summary = f"{'The run ended at' if is_idle else 'Trained to'} step {state.step}. The checkpoint is {folder}"
    best = {}
    if kept := checkpoint.history.complete_folders(settings.output_dir).get(state.best_step or 0):
        best = {"best_checkpoint": storage.address(kept), "best_accuracy": state.best_accuracy}
        summary += f"\nThe best, with a held-out accuracy of {state.best_accuracy:.2%}, is {best['best_checkpoint']}"
    if way_back:
        logger.warning("The run has ended before its loss had settled.%s", way_back)
    return _with_goodput(output.path, summary, step=state.step, loss=state.loss, checkpoint=folder, **best)


def _prepare_to_resume(job: Job, model: OpenModel, resumed: Checkpoint | None) -> data.PreparedData:
    from mindllm.training import resume

    prepared = job.prepare(model)
    try:
        if resumed:
            resume.check_data_and_length(job.config, resumed, prepared)
    except UserError:
        prepared.discard_new()
        raise
    return prepared


def _with_goodput(output: Path, summary: str, **fields: object) -> Result:
    goodput = read_goodput(output / GOODPUT)
    return Result(f"{summary}\n{goodput}" if goodput else summary, **fields, **(goodput or Goodput()).as_json())


def launch_training(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    workers: int | None = None,
    nodes: int = 1,
    node_rank: int | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
    rank_table: str | None = None,
    max_restarts: int = 0,
) -> Result:
    """Prepare the data, then run this node's share of `train` under msrun. `workers` counts all nodes."""
    launch.check_host()
    if max_restarts < 0:
        raise UserError(f"--max-restarts is {max_restarts}. Give a whole number from 0 up.")
    job = Job.load(config, overrides)
    job.check_trainable()
    job.prepare_environment(workers or job.config.parallel.cards)
    cluster = launch.Cluster.resolve(job.config.parallel.cards, nodes, node_rank, master_addr, master_port, rank_table)
    output = storage.local_path(job.config.output_dir)
    _get_ready(job, output, cluster.node_rank)
    with job.as_file() as path, storage.Uploader(output / "logs", output / "profile", output / "graphs"):
        launch.run_workers(cluster, ["-m", "mindllm", "train", "--config", path], output / "logs", max_restarts)
    logs = storage.address(output / "logs")
    summary = f"The workers have finished. Their logs are in {logs}"
    return _with_goodput(output, summary, workers=cluster.workers, logs=logs)


def _get_ready(job: Job, output: Path, node_rank: int) -> None:
    """What the workers would refuse is refused here, before msrun replaces the last job's logs."""
    from mindllm.training import resume
    from mindllm.training.run_lock import RunLock

    if node_rank == 0 and (output / ".job").exists():
        with RunLock(output).held():
            pass
    if resumed := resume.starting_point(job.config, job.config.checkpoint.resume, verify=lambda _: None):
        resume.check_settings(job.config, resumed)
    _prepare_to_resume(job, job.open(resumed), resumed)
    if node_rank == 0:
        data.publish(job.config)
