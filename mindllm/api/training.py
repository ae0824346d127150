"""Preparing data and looking at it, and training, in this process or under msrun."""

from collections.abc import Sequence

from mindllm import checkpoint, data, launch, planning, storage
from mindllm.api.job import ConfigSource, Job
from mindllm.errors import RunError
from mindllm.result import Result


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
    job = Job.load(config, overrides)
    model = job.open()
    prepared = job.prepare(model)
    shown = data.show(
        prepared.train or next(iter(prepared.eval.values())),
        job.config,
        model.tokenizer,
        count=rows,
        step=step,
        run=job.recorded_run(),
    )
    return Result(shown.summary(), **shown.as_json())


def train(config: ConfigSource, overrides: Sequence[str] = ()) -> Result:
    """Train to the last step, from the newest checkpoint if there is one."""
    job = Job.load(config, overrides)
    job.check_trainable()  # first, because msrun waits for its scheduler, so a mistake must end that too
    if launch.is_scheduler():
        launch.serve_as_scheduler()
    settings = job.config
    world = job.start()
    from mindllm.training import resume
    from mindllm.training.run_dir import RunDir
    from mindllm.training.trainer import run_training

    with RunDir(settings.output_dir, world).held() as output:
        resumed = resume.agree_on_start(settings, output)
        model = job.open(resumed)
        job.origins.refuse(planning.check_memory(settings, model.architecture, world.chip))
        prepared = job.prepare(model)
        if world.rank == 0:
            data.publish(settings)
        state = run_training(settings, output, model, prepared, resumed)
    folder = output.checkpoint_address(state.step)
    if failure := state.failure():
        raise RunError(f"{failure} The last checkpoint is {folder}")
    is_idle = resumed and resumed.step == state.step
    summary = f"{'The run ended at' if is_idle else 'Trained to'} step {state.step}. The checkpoint is {folder}"
    best = {}
    if kept := checkpoint.history.complete_folders(settings.output_dir).get(state.best_step or 0):
        best = {"best_checkpoint": storage.address(kept), "best_accuracy": state.best_accuracy}
        summary += f"\nThe best, with a held-out accuracy of {state.best_accuracy:.2%}, is {best['best_checkpoint']}"
    return Result(summary, step=state.step, loss=state.loss, checkpoint=folder, **best)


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
) -> Result:
    """Prepare the data, then run this node's share of `train` under msrun. `workers` counts all nodes."""
    launch.check_host()
    job = Job.load(config, overrides)
    job.check_trainable()
    job.prepare_environment(workers or job.config.parallel.cards)
    cluster = launch.Cluster.resolve(job.config.parallel.cards, nodes, node_rank, master_addr, master_port, rank_table)
    from mindllm.training import resume

    job.prepare(job.open(resume.starting_point(job.config, verify=lambda _: None)))
    if cluster.node_rank == 0:
        data.publish(job.config)
    output = storage.local_path(job.config.output_dir)
    with job.as_file() as path, storage.Uploader(output / "logs", output / "profile", output / "graphs"):
        launch.run_workers(cluster, ["-m", "mindllm", "train", "--config", path], output / "logs")
    logs = storage.address(output / "logs")
    return Result(f"The workers have finished. Their logs are in {logs}", workers=cluster.workers, logs=logs)
