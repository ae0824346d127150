"""The files of MindFormers and the Model Zoo: migrating them, and running them as their scripts did."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from mindllm import storage
from mindllm.api.exporting import export
from mindllm.api.inference import evaluate, predict
from mindllm.api.training import train
from mindllm.checkpoint import history
from mindllm.compat import is_legacy, translate
from mindllm.compat.flags import Flag, override
from mindllm.config import Config
from mindllm.config.loading import chosen_values, dump_values
from mindllm.errors import UserError
from mindllm.result import Result

_USER_TURN = re.compile(r"<reserved_10[26]>((?:(?!<reserved_\d+>).)*)<reserved_10[37]>", re.DOTALL)


def migrate(
    config: str | os.PathLike[str], overrides: Sequence[str] = (), *, out: str | os.PathLike[str] | None = None
) -> Result:
    """The shortest file of ours that means the same as `config`. It is written to `out`, which must not exist."""
    translation = translate(config, overrides)
    if translation.recipe and translation.config.checkpoint.resume == "never":
        translation.warnings.append(
            "resume_training: False becomes checkpoint.resume: never, so a restarted job starts again at step 1. "
            "Remove that key to resume."
        )
    translation.report(in_full=True)
    values = chosen_values(translation.config)
    text = dump_values(values)
    if out is not None:
        storage.write_new(out, text)
    return Result(
        text.rstrip() if out is None else f"Wrote {out}. Next: mindllm check --config {shlex.quote(str(out))}",
        config=values,
        out=out and os.fspath(out),
        without_effect=[key for keys in translation.without_effect().values() for key in keys],
        warnings=translation.warnings,
    )


def run_script(
    config: str, mode: str | None, flags: Mapping[Flag, str], overrides: Sequence[str], prompts: Sequence[str]
) -> Result:
    """Do what `mode` says, else what the file does."""
    if is_legacy(config):
        given = {flag.key: text for flag, text in flags.items()} | ({"run_mode": mode} if mode else {})
    elif legacy_only := [flag.name for flag in flags if flag.native is None]:
        raise UserError(f"--{legacy_only[0]} is for legacy files, and {config} is not one. Write key.path=value.")
    else:
        given = {str(flag.native): text for flag, text in flags.items()}
    overrides = [*(override(key, text) for key, text in given.items()), *overrides]
    translation = translate(config, overrides)
    recipe, mode = translation.recipe, translation.mode or mode or "train"
    if prompts and mode != "predict":
        raise UserError(f"--predict_data is given, but the run mode is {mode}. Add --run_mode predict.")
    if mode in ("train", "finetune"):
        if mode == "finetune" and _starts_fresh(translation.config):
            raise UserError("There are no weights to fine-tune. Give --load_checkpoint, or --run_mode train.")
        return train(config, overrides)
    if mode == "predict":
        return _predict(config, overrides, prompts)
    if mode == "export":
        name = recipe["file_name"] if recipe and "file_name" in recipe.table else "mindir"
        return export(config, overrides, to="mindir", out=os.path.join(translation.config.output_dir, name))
    result = evaluate(config, overrides)
    if mode == "test" and recipe and recipe["result_path"] and os.environ.get("RANK_ID", "0") == "0":
        _append_accuracies(recipe["result_path"], translation.config, result)
    return result


def _starts_fresh(config: Config) -> bool:
    if config.model.weights:
        return False
    return config.checkpoint.resume == "never" or not history.complete_folders(config.output_dir)


def _predict(config: str, overrides: Sequence[str], prompts: Sequence[str]) -> Result:
    """MindFormers' users spell out Baichuan's turn markers. Here text stays text, so such a prompt becomes a turn."""
    if not prompts:
        raise UserError("There is nothing to continue. Give --predict_data TEXT.")
    if len(prompts) == 1 and os.path.isfile(prompts[0]):
        prompts = _lines(prompts[0])
    turns = [found[1] for prompt in prompts if (found := _USER_TURN.fullmatch(prompt))]
    if len(turns) < len(prompts) and any("<reserved_" in prompt for prompt in prompts):
        raise UserError(
            "--predict_data: turn markers must enclose each prompt once, as in <reserved_106>TEXT<reserved_107>, "
            "or none of them. For a conversation, use `mindllm chat`."
        )
    return predict(config, overrides, prompts=turns or prompts, chat=bool(turns))


def _lines(path: str) -> list[str]:
    try:
        return [line for line in Path(path).read_text("utf-8-sig").split("\n") if line.strip()]
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"--predict_data: cannot read {path} as UTF-8 text: {error}.") from None


def _append_accuracies(name: str, config: Config, result: Result) -> None:
    """The last held-out source is the test set, and one before it the dev set."""
    accuracies = [result["sources"][source.path].get("accuracy", "-") for source in config.data.eval]
    dev, test = ["-", "-", *accuracies][-2:]
    path, line = storage.fetch(name), f"{result['weights']} {dev} {test}"
    try:
        earlier = path.read_text("utf-8", "replace") if path.exists() else "checkpoint dev_accuracy test_accuracy\n"
        with storage.replacing(path) as file:
            file.write(f"{earlier}{line}\n".encode())
    except OSError as error:
        raise UserError(f"--result_path: cannot add `{line}` to {name}: {error.strerror}. Name another file.") from None
