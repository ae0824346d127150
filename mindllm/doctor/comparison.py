"""Whether a trial computed what its reference did, to within the rounding of its precision."""

import math
from collections.abc import Sequence

import numpy as np

from mindllm.doctor.finding import Finding
from mindllm.doctor.trial import RankTrial
from mindllm.families.tensors import FIRST_MOMENT, WEIGHTS, Piece, TensorSource
from mindllm.rehearsal.comparison import relative_difference
from mindllm.rehearsal.reference import Outcome

# Relative bounds: on the loss and the gradient norm, and on each tensor's gradient and update.
_BOUNDS = {"fp32": (1e-4, 1e-3), "fp16": (5e-3, 2e-2), "bf16": (4e-2, 1.6e-1)}


def compare(
    subject: str, ranks: Sequence[RankTrial], reference: Sequence[Outcome], start: TensorSource, precision: str
) -> Finding:
    """`reference` is from one device, so its tensors are whole. `start` holds the weights that both began with."""
    pairs = [(ours.result, theirs.result) for rank in ranks for ours, theirs in zip(rank.steps, reference, strict=True)]
    loss = max(relative_difference(ours.loss, theirs.loss) for ours, theirs in pairs)
    norm = max(relative_difference(ours.grad_norm, theirs.grad_norm) for ours, theirs in pairs)
    errors = _tensor_errors([piece for rank in ranks for piece in rank.steps[-1].pieces], reference[-1].pieces, start)
    worst = max(errors, key=errors.__getitem__)
    scalar_bound, tensor_bound = _BOUNDS[precision]
    detail = (
        f"the loss differs by {loss:.1e} and the gradient norm by {norm:.1e} (bound {scalar_bound:g}); "
        f"of the tensors, the {worst} differs most, by {errors[worst]:.1e} (bound {tensor_bound:g})"
    )
    passed = max(loss, norm) <= scalar_bound and errors[worst] <= tensor_bound
    return Finding.judged(subject, passed, detail, loss=loss, grad_norm=norm, tensors=errors)


def _tensor_errors(pieces: Sequence[Piece], expected: Sequence[Piece], start: TensorSource) -> dict[str, float]:
    """Adam's first moments stand for the gradients, whose running mean they are."""
    errors = {}
    for label, kind in (("gradient", FIRST_MOMENT), ("update", WEIGHTS)):
        wholes = {piece.name: piece for piece in expected if piece.kind == kind}
        found = {name: np.full_like(whole.values, np.nan) for name, whole in wholes.items()}
        for piece in pieces:
            if piece.kind == kind:
                found[piece.name][piece.region] = piece.values
        sizes = {name: _rms(whole.values - start.read(kind, name, whole.region)) for name, whole in wholes.items()}
        floor = 1e-2 * max(sizes.values())  # Some gradients are nothing but rounding noise, as a key's bias's is.
        for name, whole in wholes.items():
            errors[f"{label} of {name}"] = _rms(found[name] - whole.values) / max(sizes[name], floor)
    return errors


def _rms(values: np.ndarray) -> float:
    size = math.sqrt(np.mean(np.square(values, dtype=np.float64)))
    return math.inf if math.isnan(size) else size
