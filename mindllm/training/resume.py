"""Which checkpoint a run continues from, the ranks' agreement on it, and whether it is still the same run."""

import logging
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Literal

from mindllm import storage
from mindllm.checkpoint import Checkpoint, DamagedFile, history, latest_checkpoint
from mindllm.config import Config
from mindllm.config.model import LoraConfig
from mindllm.data import ROWS_VERSION, PreparedData
from mindllm.data.loader import batch_history
from mindllm.errors import RunError, Unrecoverable, UserError, listed
from mindllm.mesh import Mesh
from mindllm.spec.decoder import decoder_spec
from mindllm.spec.params import STATE_KINDS
from mindllm.spec.placement import shards
from mindllm.training.run_dir import RunDir
from mindllm.training.schedule import Schedule
from mindllm.training.state import TrainState

logger = logging.getLogger(__name__)

# Every other key alters the run, so a key that is added later is guarded until it is listed here.
_FREE = (
    *("output_dir", "device", "chip", "parallel.*", "ascend.*", "checkpoint.*", "generation.*"),
    *("train.micro_batch", "train.mode", "train.eval_every", "train.callbacks", "data.eval*", "data.mask"),
    *("train.max_rollbacks", "train.hang_timeout"),
    *("train.steps", "train.epochs"),  # judged by what they do to the schedule
    *("tokenizer.path", "data.train.*.path"),  # files may move; the rows that they give are compared
    *("model.strategy", "lora.weights", "data.mindrecord.answer*"),
)
_RECOVERY = ("train.skip_steps", "train.grad_norm_limit")


Verify = Callable[[Checkpoint], None]


def starting_point(config: Config, wanted: Literal["latest", "never"] | int, verify: Verify) -> Checkpoint | None:
    _refuse_own_checkpoint_as_weights(config)
    if wanted == "never":
        return None
    if wanted == "latest" or _has_gone_back(config, wanted):
        return latest_checkpoint(config.output_dir, verify)
    folders = history.complete_folders(config.output_dir)
    if wanted not in folders:
        present = f"It has steps {', '.join(map(str, folders))}." if folders else "It has none at all."
        raise UserError(f"checkpoint.resume: {config.output_dir} has no checkpoint of step {wanted}. {present}")
    checkpoint = history.open_saved(folders[wanted])
    verify(checkpoint)
    return checkpoint


def agree_on_start(config: Config, folder: RunDir) -> Checkpoint | None:
    """The checkpoint that every rank finds sound, once its settings are known to be this run's."""
    if checkpoint := _agree(config, folder, partial(starting_point, config, folder.resume_point(config))):
        logger.info("Resuming from %s", storage.address(checkpoint.folder))
        check_settings(config, checkpoint)
    return checkpoint


def roll_back(schedule: Schedule, folder: RunDir, diverged: TrainState) -> tuple[Checkpoint | None, TrainState]:
    """The last good checkpoint, unless the run diverged before its first, and the state to go on in."""
    config, first = schedule.config, diverged.divergence.first
    checkpoint = _agree(config, folder, partial(latest_checkpoint, config.output_dir, before=first))
    if checkpoint is None and schedule.first_save < first:
        raise Unrecoverable(
            f"The run diverged at step {first}, and {folder} has no earlier checkpoint left to roll back to. "
            "Restore one, or go on with train.max_rollbacks=0."
        )
    state = TrainState.at(checkpoint, config).with_rollback(diverged)
    message = "Rollback %d of %d: going back to step %d, to pass over steps %d to %d."
    logger.warning(message, len(state.rollbacks), config.train.max_rollbacks, state.step, *state.rollbacks[-1])
    return checkpoint, state


def _agree(config: Config, folder: RunDir, choose: Callable[[Verify], Checkpoint | None]) -> Checkpoint | None:
    def compare_notes(step: int, damage: str | None) -> None:
        notes = folder.exchange({"step": step, "damage": damage})
        if len(steps := {note["step"] for note in notes}) > 1:
            raise RunError(f"The ranks see different checkpoints in {folder}: steps {sorted(steps)}. Start again.")
        if found := [note["damage"] for note in notes if note["damage"]]:
            raise DamagedFile(found[0])

    def verify(checkpoint: Checkpoint) -> None:
        compare_notes(checkpoint.step, _damage_in_share(checkpoint, config, folder.world.rank))

    if (checkpoint := choose(verify)) is None:
        compare_notes(0, None)
    return checkpoint


def check_same_rows(folder: RunDir, fingerprint: str) -> None:
    """Nodes that share no disk each prepare the data for themselves."""
    notes = folder.exchange({"rows": fingerprint})
    if others := [rank for rank, note in enumerate(notes) if note != notes[0]]:
        raise UserError(
            f"Rank {listed(others)} has other training rows than rank 0. Give every node the same files, or run "
            "`mindllm prepare` once before the job."
        )


def _has_gone_back(config: Config, step: int) -> bool:
    """Whether this very run made the newest checkpoint. A job that is restarted must not lose its work again."""
    folders = history.complete_folders(config.output_dir)
    for newer in (saved for saved in reversed(folders) if saved > step):
        try:
            checkpoint = history.open_saved(folders[newer])
        except DamagedFile:
            continue
        return (
            not changed_settings(config, checkpoint)
            and checkpoint.state["run"]["settings"]["checkpoint.resume"] == step
        )
    return False


def _damage_in_share(checkpoint: Checkpoint, config: Config, rank: int) -> str | None:
    """Each rank checks the slices that it would write, so that together they check everything once."""
    try:
        for shard in shards(decoder_spec(checkpoint.architecture, config.train.freeze), Mesh.of(config.parallel), rank):
            is_saved = shard.param.stored_as[0].name in checkpoint.tensors  # with LoRA, the base is not
            for kind in STATE_KINDS if is_saved and shard.is_first_replica else ():
                shard.read(checkpoint, kind)
    except DamagedFile as error:
        return str(error)
    return None


def _refuse_own_checkpoint_as_weights(config: Config) -> None:
    output = storage.local_path(config.output_dir).resolve()
    for key, name in (("model", config.model.weights), ("lora", config.lora and config.lora.weights)):
        if not name:
            continue
        path = storage.local_path(name).resolve()
        if path.is_relative_to(output / history.CHECKPOINTS) or (
            path == output and history.step_folders(config.output_dir)
        ):
            raise UserError(
                f"{key}.weights starts a new run, which would prune or replace {name} in its own "
                "output_dir. Choose another output_dir, or continue the old run with checkpoint.resume."
            )


def identity(config: Config, data: PreparedData, resumed: Checkpoint | None) -> dict[str, Any]:
    """What a checkpoint records about its run."""
    assert data.train is not None
    schedule = Schedule(config, len(data.train))
    batches = batch_history(resumed.state["run"]) if resumed else []
    if not batches or batches[-1][2] != config.train.global_batch:
        batches.append(
            [resumed.step if resumed else 0, resumed.state["rows"] if resumed else 0, config.train.global_batch]
        )
    length = {"steps": schedule.steps, "warmup": schedule.warmup}
    return {
        "settings": _settings(config),
        **length,
        "data": data.train.fingerprint,
        "rows_version": data.rows_version,
        "batches": batches,
    }


def check_settings(config: Config, checkpoint: Checkpoint) -> None:
    changes = changed_settings(config, checkpoint)
    _permit(config, checkpoint, [change for key, change in changes.items() if key not in _RECOVERY])
    if (config.model.vocab or 0) > checkpoint.architecture.vocab:
        raise UserError(f"A run cannot grow its vocabulary. Name {checkpoint.folder} in a new run's model.weights.")
    for key in changes.keys() & _RECOVERY:
        logger.info("From step %d on, %s.", checkpoint.step + 1, changes[key])
    if "train.skip_steps" in changes and any(span.start <= checkpoint.step for span in config.train.skipped_ranges):
        logger.warning(
            "train.skip_steps cannot undo steps up to %d. To go back further, set checkpoint.resume.", checkpoint.step
        )


def check_data_and_length(config: Config, checkpoint: Checkpoint, data: PreparedData) -> None:
    now, then, changes = identity(config, data, checkpoint), checkpoint.state["run"], []
    if now["data"] != then["data"]:
        changes.append("the training rows differ, because data.train's files or the tokenizer changed")
        if now["rows_version"] < ROWS_VERSION:
            changes[-1] += ", or because an earlier mindllm made them, and the `data` folder in output_dir is gone"
    if now["steps"] != then["steps"] and (config.optimizer.schedule != "constant" or now["warmup"] != then["warmup"]):
        change = f"the run now lasts {now['steps']} steps instead of {then['steps']}, which reshapes the schedule"
        if now["steps"] > then["steps"]:
            logger.warning("From step %d on, the learning rate differs: %s.", checkpoint.step + 1, change)
        else:
            changes.append(change)
    _permit(config, checkpoint, changes)


def _permit(config: Config, checkpoint: Checkpoint, changes: list[str]) -> None:
    if not changes:
        return
    summary = "\n  ".join([f"This run differs from the one that saved {storage.address(checkpoint.folder)}:", *changes])
    if not config.checkpoint.allow_changes:
        raise UserError(
            f"{summary}\nUndo the change, or add checkpoint.allow_changes=true to continue with it. "
            "To start a new run, choose another output_dir or add checkpoint.resume=never."
        )
    logger.warning(summary)


def changed_settings(config: Config, checkpoint: Checkpoint) -> dict[str, str]:
    if "run" not in checkpoint.state:
        raise UserError(f"{checkpoint.folder} was not saved by training. Name it in model.weights to start from it.")
    recorded = checkpoint.state["run"]["settings"]  # It lacks the keys that came later.
    now, then = _settings(config), _settings(Config(lora=LoraConfig() if "lora.rank" in recorded else None)) | recorded
    if checkpoint.base or config.model.weights is None:  # An adapter knows its base by a fingerprint.
        now["model.weights"] = then["model.weights"]
    return {
        key: f"{key} is {now.get(key)} instead of {then.get(key)}"
        for key in now | then
        if now.get(key) != then.get(key) and not any(fnmatchcase(key, pattern) for pattern in _FREE)
    }


def _settings(config: Config) -> dict[str, Any]:
    def leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, list) and key in ("data.train", "data.eval"):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            for name, item in value.items():
                yield from leaves(f"{key}.{name}" if key else name, item)
        else:
            yield key, value

    return dict(leaves("", config.model_dump(mode="json")))
