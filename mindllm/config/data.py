"""The `tokenizer` and `data` blocks."""

from typing import Literal

from pydantic import PositiveInt

from mindllm.config.section import Section


class TokenizerConfig(Section):
    path: str | None = None
    """A SentencePiece model, a `tokenizer.json`, or a folder that holds one. Default: that of `model.weights`."""
    train_vocab: PositiveInt | None = None
    """Train a SentencePiece model of this size on `data.train`."""


class DataConfig(Section):
    train: tuple[str, ...] = ()
    """Files to train on."""
    eval: tuple[str, ...] = ()
    """Held-out files."""
    seq_length: PositiveInt = 1024
    """Tokens in a row."""
    packing: bool = True
    """Put several documents in a row. They cannot see one another."""
    shuffle: bool = True
    """Read the rows in a new order each epoch."""
    mask: Literal["tril", "segments"] = "tril"
    """`tril`: the loader ships the attention mask. `segments`: the device derives it, which suits long rows."""

    @property
    def isolates_samples(self) -> bool:
        """Whether a row can hold several segments, so that a plain causal mask is not enough."""
        return self.packing
