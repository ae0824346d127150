"""A MindFormers recipe's pipeline: its schedule, its chunks, and the layers of each."""

from itertools import accumulate, pairwise
from typing import Any

from mindllm.compat.mindformers_keys import DEEPSEEK, PIPELINE, M
from mindllm.compat.recipe import Recipe

_OFFSET, _SCHEDULER = f"{M}offset", f"{PIPELINE}pipeline_scheduler"


def translate_pipeline(recipe: Recipe, layers: int | None, pp: int) -> None:
    _announce_schedule(recipe)
    key = recipe.spelling(f"{M}pp_interleave_num", f"{M}virtual_pipeline_model_parallel_size")
    chunks = recipe[key]
    if chunks > 1 and not recipe[f"{PIPELINE}pipeline_interleave"]:
        recipe.warn(key, f"it has no effect without {PIPELINE}pipeline_interleave, as in MindFormers.")
        chunks = 1
    counts = _layer_counts(recipe, layers, pp, chunks) if layers and recipe[_OFFSET] else None
    if chunks > 1 and (micro_batches := recipe["parallel_config.micro_batch_num"]) % pp:
        need = f"that needs a micro_batch_num that is a multiple of {pp}, not {micro_batches}"
        recipe.warn(key, f"the stages are not interleaved, as {need}. Each keeps its number of layers.")
        chunks, counts = 1, counts and [sum(counts[stage::pp]) for stage in range(pp)]
    if counts and min(counts) == 0:
        recipe.warn(_OFFSET, "it leaves a stage or a chunk with no layer, so the layers are spread evenly instead.")
    elif counts:
        recipe.set("parallel.stage_layers", counts, _OFFSET)
    recipe.set("parallel.interleave", chunks, key)


def _announce_schedule(recipe: Recipe) -> None:
    if (scheduler := recipe[_SCHEDULER]) != "1f1b":
        recipe.warn(_SCHEDULER, f"{scheduler} runs as 1F1B, which trains the same, but may take other time and memory.")
    if recipe[key := "parallel_config.seq_split_num"] > 1:
        recipe.warn(key, "rows pass through the stages whole, which takes more memory. `context_parallel` splits them.")


def _layer_counts(recipe: Recipe, layers: int, pp: int, chunks: int) -> list[int] | None:
    """In the order of the layers, which fill every stage's first chunk before any second one."""
    if (offsets := _offsets(recipe, pp, chunks)) is None:
        return None
    # That class counts the modules of multi-token prediction among the last stage's layers.
    modules = recipe.peek(f"{M}mtp_depth") or 0 if recipe.peek("model.arch.type") == DEEPSEEK else 0
    share, left = divmod(layers + modules, pp * chunks)
    may_be_older = recipe["use_legacy"] and chunks == 1
    # MindFormers checks the sum before it repeats a short offset, and then the last chunks get what remains.
    if sum(offsets) == left or (not may_be_older and _total(recipe[_OFFSET]) == left):
        ends = accumulate((share + offset for offset in offsets), initial=0)
        return [end - start for start, end in pairwise(min(end, layers) for end in ends)]
    if may_be_older:  # Before 1.2, an offset moved the number of each layer.
        share = max((layers + 1) // pp, 1)
        moved = [layer + offsets[min(layer // share, pp - 1)] for layer in range(layers)]
        stages = [min(max(number // share, 0), pp - 1) for number in moved]
        return [stages.count(stage) for stage in range(pp)]
    parts = f"{pp * chunks} {'chunks' if chunks > 1 else 'stages'}"
    recipe.refuse(_OFFSET, f"{parts} of {share} layers leave {left}, so it must add up to that.")
    return None


def _offsets(recipe: Recipe, pp: int, chunks: int) -> list[int] | None:
    offset = recipe[_OFFSET]
    line = offset if isinstance(offset, list) else [offset] * pp
    lines = line if isinstance(line[0], list) else [line] * chunks
    if len(lines) != chunks or any(len(line) != pp for line in lines):
        nested = f", or {chunks} such lists, one a chunk" if chunks > 1 else ", which are not interleaved"
        recipe.refuse(_OFFSET, f"give one number, or one for each of the {pp} stages{nested}.")
        return None
    if recipe[_SCHEDULER] == "zero_bubble_v" and chunks == 2:  # Its layers go down the stages and back up.
        lines = [lines[0], lines[1][::-1]]
    return [number for line in lines for number in line]


def _total(offset: Any) -> int:
    return sum(map(_total, offset)) if isinstance(offset, list) else offset
