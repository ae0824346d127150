"""Direct preference optimization (Rafailov et al., 2023)."""

from typing import TYPE_CHECKING

import numpy as np

from mindllm.config.training import DpoConfig
from mindllm.data.types import IGNORE, Batch, most_pairs
from mindllm.objectives.base import Metric, Metrics
from mindllm.objectives.language_model import LanguageModel
from mindllm.spec.architecture import Architecture
from mindllm.spec.decoder import DecoderSpec

if TYPE_CHECKING:
    from mindspore import nn

    from mindllm.runtime.context import BuildContext

_MEANS = ("chosen_reward", "rejected_reward", "reward_accuracy")


class DPO(LanguageModel):
    """The mean over pairs, the chosen replies' cross-entropy, and the balance losses.

    A pair's replies are neighbouring samples of one row, so no split of the batch parts them.
    """

    def __init__(self, arch: Architecture, settings: DpoConfig, micro_batch_size: int) -> None:
        super().__init__(arch)
        self._settings, self._rows = settings, micro_batch_size
        loss, *router_stats = self.metrics
        self.metrics = (loss, *map(Metric, _MEANS), Metric("sft_loss", weight=settings.sft_weight), *router_stats)

    def cell(self, spec: DecoderSpec, ctx: "BuildContext") -> "nn.Cell":
        from mindllm.objectives.dpo_cells import DPOLoss

        return DPOLoss(spec, ctx, self._settings, self._is_count)

    def columns(self, batch: Batch) -> dict[str, np.ndarray]:
        """`reply_ids` count a micro-batch's chosen replies, then its rejected ones, then all other tokens as one."""
        rows, length = batch.labels.shape
        pairs, (pair, side) = most_pairs(length), np.divmod(batch.segment_ids - 1, 2)
        ids = (side * self._rows + np.arange(rows)[:, None] % self._rows) * pairs + pair
        reference, weights = batch.reference_logps, batch.pair_weights
        return super().columns(batch) | {
            "reply_ids": np.where(batch.labels == IGNORE, 2 * self._rows * pairs, ids).astype(np.int32),
            "reference_logps": np.zeros((rows, length), np.float32) if reference is None else reference,
            "pair_weights": np.zeros((rows, pairs), np.float32) if weights is None else weights,
        }

    def report(self, values: dict[str, np.ndarray]) -> Metrics:
        found = {name: values[name].item() for name in (*_MEANS, "sft_loss")}
        return found | {"reward_margin": found["chosen_reward"] - found["rejected_reward"]} | super().report(values)
