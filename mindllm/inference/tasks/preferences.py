"""DPO's loss and rewards on held-out pairs."""

from collections.abc import Iterable

import numpy as np

from mindllm.config.training import DpoConfig
from mindllm.inference.tasks.base import ScoredRow, Scores


class PreferenceTask:
    """On rows that have the reference's log-probabilities."""

    options: tuple[int, ...] = ()

    def __init__(self, dpo: DpoConfig) -> None:
        self._dpo = dpo

    def score(self, scored: Iterable[ScoredRow]) -> Scores:
        own, reference = zip(*((-sums[:, 0], row.reference_logps) for row, sums in scored), strict=True)
        # Rounded as the reference's are, so that the starting weights have no margin.
        ratios = np.concatenate(own).astype(np.float32) - np.concatenate(reference)
        chosen, rejected = self._dpo.beta * ratios.astype(float).reshape(-1, 2).T
        margins = chosen - rejected
        means = {
            "loss": np.logaddexp(0, -margins) + self._dpo.label_smoothing * margins,
            "accuracy": margins > 0,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
            "reward_margin": margins,
        }
        return {name: float(values.mean()) for name, values in means.items()} | {"pairs": len(margins)}
