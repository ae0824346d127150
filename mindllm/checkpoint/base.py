"""How an adapter knows the weights that it was trained on."""

from dataclasses import replace

from pydantic import NonNegativeInt
from xxhash import xxh3_64

from mindllm.checkpoint.arrays import raw_bytes
from mindllm.families.architecture import Architecture
from mindllm.families.tensors import WEIGHTS, TensorSource, logical_tensors
from mindllm.storage.parsing import Fields

_PATCH = (16, 256)  # rows and columns; stored fingerprints depend on it


class Base(Fields):
    fingerprint: str
    weights: str | None = None  # the hub id or path where they were
    seed: NonNegativeInt | None = None  # that they were drawn from, if they never were in a file

    def model_post_init(self, context: object) -> None:
        if not self.weights and self.seed is None:
            raise ValueError("it gives neither weights nor a seed")

    def __str__(self) -> str:
        return self.weights or f"fresh weights of seed {self.seed}"


def bare_architecture(arch: Architecture) -> Architecture:
    """Without the tensors that only training adds."""
    return replace(arch, lora=None, mtp_depth=0)


def fingerprint(source: TensorSource, arch: Architecture) -> str:
    """A hash of every tensor's name and shape, and of a patch from its middle. The file format does not change it."""
    digest = xxh3_64()
    for name, spec in sorted(logical_tensors(bare_architecture(arch)).items()):
        sides = zip(spec.shape, _PATCH[-len(spec.shape) :], strict=True)
        patch = tuple(slice(max(length - side, 0) // 2, min((length + side) // 2, length)) for length, side in sides)
        digest.update(f"{name}{list(spec.shape)}".encode())
        digest.update(raw_bytes(source.read(WEIGHTS, name, patch)))
    return digest.hexdigest()
