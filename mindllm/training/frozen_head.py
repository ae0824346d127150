"""Targets that a frozen head can never learn: it cannot prefer a token to another that has the same row."""

import logging

import numpy as np

from mindllm.checkpoint import OpenModel
from mindllm.config import Config
from mindllm.data import Dataset
from mindllm.errors import listed
from mindllm.formats.arrays import row_blocks
from mindllm.mesh import Mesh
from mindllm.spec.decoder import decoder_spec
from mindllm.spec.params import WEIGHTS
from mindllm.spec.placement import placed_params

logger = logging.getLogger(__name__)

_DIMENSIONS = 16  # A random projection to so many keeps near rows near, and far ones far.
_ALIKE = 0.05  # of the usual distance of a row from the mean


def warn_of_unlearnable_targets(config: Config, model: OpenModel, rows: Dataset) -> None:
    spec = decoder_spec(model.architecture, config.train.freeze)
    if placed_params(spec, Mesh())[spec.output.head.weight].trained:
        return
    if ids := _alike(model, spec.output.head.weight, rows.target_ids()):
        spellings = model.tokenizer.special_spellings
        names = [f"{spellings.get(id_) or repr(model.tokenizer.decode([id_]))} ({id_})" for id_ in ids]
        remedy = "Set lora.modules_to_save: [embedding, head]" if config.lora else "Take the head out of train.freeze"
        logger.warning(
            "These targets cannot be learned, because the head is frozen and their rows there are like those of other "
            "tokens, as untrained rows are: %s. %s, or choose a data.chat_format without them.",
            listed(sorted(names, key=lambda name: name.startswith(("'", '"')))),
            remedy,
        )


def _alike(model: OpenModel, name: str, targets: np.ndarray) -> list[int]:
    from scipy.spatial import KDTree

    arch, points = model.architecture, []
    projection = np.random.default_rng(0).standard_normal((arch.hidden, _DIMENSIONS), np.float32)
    for block in row_blocks((arch.vocab, arch.hidden)):
        values = model.weights.read(WEIGHTS, name, block)
        if arch.head == "normalized":
            values = values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)
        points.append(np.nan_to_num(values @ projection))
    rows = np.concatenate(points).astype(np.float64)
    radius = _ALIKE * np.median(np.linalg.norm(rows - rows.mean(axis=0), axis=1)) + 1e-30
    distances, _ = KDTree(rows).query(rows[targets], k=[2], distance_upper_bound=radius)  # The nearest is itself.
    return targets[np.isfinite(distances[:, 0])].tolist()
