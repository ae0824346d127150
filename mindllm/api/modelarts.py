"""Training as a ModelArts job, however the platform started this process."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from mindllm import launch, storage
from mindllm.api.job import Job
from mindllm.api.training import launch_training, train
from mindllm.config import Config
from mindllm.config.data import Source
from mindllm.data.sources import is_present
from mindllm.errors import UserError, brief
from mindllm.launch import modelarts
from mindllm.result import Result

logger = logging.getLogger(__name__)

_CODE_FOLDER = Path(__file__).resolve().parents[2]


def boot(
    config: str,
    overrides: Sequence[str] = (),
    *,
    data_url: str | None = None,
    train_url: str | None = None,
    checkpoint_url: str | None = None,
    max_restarts: str | None = None,
) -> Result:
    """Start msrun once for this node, unless this process is already one of msrun's."""
    launch.check_host()
    if not (max_restarts or "0").isdecimal():
        raise UserError(f"max_restarts is `{brief(max_restarts)}`. Give a whole number from 0 up.")
    node = modelarts.ModelArtsNode.here()
    if node.card and not launch.is_under_msrun():
        return Result("The process of this node's first card starts all its workers, so this one has nothing to do.")
    if not storage.may_exist(config) and (_CODE_FOLDER / config).exists():
        config = str(_CODE_FOLDER / config)
    places = {"output_dir": train_url, "model.weights": checkpoint_url}
    overrides = [*(_setting(key, place) for key, place in places.items() if place), *overrides]
    settings = Job.load(config, overrides).config
    node.check_output(settings.output_dir)
    if not (train_url or storage.is_url(settings.output_dir)):
        logger.warning("There is no train_url. Unless %s is on a lasting disk, it is lost.", settings.output_dir)
    if settings.checkpoint.resume == "never":
        logger.warning("Resuming if there is a checkpoint, as a job may be restarted. A new run needs a new train_url.")
        overrides.append("checkpoint.resume=latest")
    if data_url:
        overrides += _data_settings(settings, data_url)
    if launch.is_under_msrun():
        if max_restarts:
            logger.warning("max_restarts has no effect where the platform runs msrun. Turn on its auto restart.")
        return train(config, overrides)
    modelarts.leave_cards_to_msrun()
    workers = node.cards and node.cards * node.nodes
    return launch_training(
        config,
        overrides,
        workers=workers,
        nodes=node.nodes,
        node_rank=node.rank,
        master_addr=node.master_address(),
        max_restarts=int(max_restarts or 0),
    )


def _data_settings(config: Config, data_url: str) -> Iterator[str]:
    """The config's files are looked for in `data_url`. Failing that, `data_url` is itself the training data."""

    def moved(path: str) -> str:
        names = [] if storage.is_url(path) or os.path.isabs(path) else [os.path.normpath(path)]
        places = (
            f"{data_url.rstrip('/')}/{name}" for name in (*names, Path(path).name) if ".." not in Path(name).parts
        )
        return next(filter(is_present, places), path)

    def sources(key: str, given: Sequence[Source], paths: Sequence[str]) -> str:
        logger.info("%s: %s", key, ", ".join(paths))
        return _setting(key, [source.model_dump() | {"path": path} for source, path in zip(given, paths, strict=True)])

    data, tokenizer = config.data, config.tokenizer.path
    if tokenizer and not storage.may_exist(tokenizer):
        yield _setting("tokenizer.path", moved(tokenizer))
    held_out = [moved(source.path) for source in data.eval]
    if holds_eval := held_out != [source.path for source in data.eval]:
        yield sources("data.eval", data.eval, held_out)
    training = [moved(source.path) for source in data.train]
    if any(path.startswith(f"{data_url.rstrip('/')}/") for path in training):
        yield sources("data.train", data.train, training)
    elif holds_eval or len(training) > 1:
        raise UserError(
            f"data_url {data_url} holds none of the files of data.train. Name them there as they are called."
        )
    else:
        yield sources("data.train", data.train or [Source(path=data_url)], [data_url])


def _setting(key: str, value: object) -> str:
    return f"{key}={json.dumps(value, ensure_ascii=False)}"
