"""The `tokenizer` and `data` blocks."""

import codecs
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from mindllm import extensions
from mindllm.config.section import MAX_FLOAT, BelowOne, Count, Integer, Location, Positive, Section, Whole

MIN_SHARE = 1e-4  # of a blend, which repeats its order every 100,000 rows
FORMATS = (
    "auto",
    "text",
    "document",
    "alpaca",
    "sharegpt",
    "messages",
    "chid",
    "chid_zero_shot",
    "mindrecord",
    "megatron",
    "megatron_sft",
)
Format = Annotated[str, AfterValidator(lambda name: extensions.known("formats", name, FORMATS))]


class TokenizerConfig(Section):
    path: Location | None = None
    """A SentencePiece model, a `tokenizer.json`, or a folder that holds one. Default: that of `model.weights`."""
    train_vocab: Count | None = Field(None, ge=300)
    """Train a SentencePiece model of this size on `data.train`, unless the weights bring a tokenizer."""


class Source(Section):
    path: Location = Field(min_length=1)
    """A file, a folder, a glob, a Megatron prefix or a prepared folder. A bare string stands for this key."""
    weight: Positive | None = None
    """This source's share of the training rows, relative to the others. Give it for every source or for none."""
    format: Format | None = None
    """Default: `data.format`."""
    limit: Count | None = None
    """Read only this many records, from the start of a raw source."""


def _spell_out(sources: Any) -> Any:
    if isinstance(sources, str | dict):
        sources = [sources]
    if not isinstance(sources, list | tuple):
        return sources
    return [{"path": source} if isinstance(source, str) else source for source in sources]


Sources = Annotated[tuple[Source, ...], BeforeValidator(_spell_out)]


class MindRecordConfig(Section):
    end_id: Whole | None = None
    """The id that ends a document, in Megatron files too. With it, they need no tokenizer. Default: the tokenizer's."""
    pad_id: Whole | None = None
    """The id that pads a row. Default: the tokenizer's."""
    ignore_id: Integer = -100
    """A label that marks a position with no target, as -100 always does."""
    answer_ids: tuple[Whole, ...] = ()
    """The token that stands for each option in ChID's fine-tuning rows. Default: the tokenizer's."""
    answers: Location | None = None
    """For ChID's zero-shot rows, a file with the right candidate of each blank, one a line."""


class DataConfig(Section):
    train: Sources = ()
    """Sources to train on."""
    eval: Sources = ()
    """Held-out sources. Each gets a loss of its own."""
    eval_shots: Whole = 0
    """Answered examples before a [multiple-choice question](inference.md#multiple-choice). `--shots` overrides it."""
    held_out: BelowOne = 0.0
    """The fraction of each training source to evaluate on instead."""
    split: str | None = None
    """Megatron's split string, such as `"969,30,1"`: the train, held-out and unused shares of Megatron sources."""
    format: Format = "auto"
    """What the sources hold, where detection cannot tell: `text`, `document`, `alpaca`, `sharegpt`, `messages`, `chid`,
    `chid_zero_shot`, `mindrecord`, `megatron`, `megatron_sft`, or [one of your own](extending.md#a-data-format)."""
    encoding: str = "utf-8"
    """The encoding of text files that are not Unicode, such as `gb18030`."""
    skip_bad_records: bool = False
    """Count broken records and go on, instead of stopping at the first."""
    chat_format: Literal["auto", "template", "baichuan2", "plain", "none"] = "auto"
    """How a conversation becomes tokens. `auto` is the tokenizer's own format if it has one, else `plain`."""
    parse_special_tokens: bool = False
    """Read text that spells a special token, such as `<|im_end|>`, as that token. For data that you trust."""
    seq_length: Count = 1024
    """Tokens in a row."""
    packing: bool = True
    """Put several samples in a row."""
    reset_position_ids: bool | None = None
    """Count positions from 0 in each sample of a row. Default: as `packing`."""
    reset_attention_mask: bool | None = None
    """Keep the samples of a row from seeing one another. Default: as `packing`."""
    eod_mask_loss: bool = True
    """Leave out the prediction that a document's end token makes of the next document."""
    loss_average: Literal["token", "sample"] = "token"
    """What counts equally in a step's loss: every trained token, or every sample."""
    shuffle: bool = True
    """Read the rows in a new order each epoch."""
    mask: Literal["tril", "segments"] = "tril"
    """`tril`: the loader ships the attention mask. `segments`: the device derives it, which suits long rows."""
    mindrecord: MindRecordConfig = MindRecordConfig()
    """What the MindRecord files of MindFormers and the Model Zoo do not record."""

    @property
    def isolates_samples(self) -> bool:
        """Whether a row can hold several segments, so that a plain causal mask is not enough."""
        return self.packing if self.reset_attention_mask is None else self.reset_attention_mask

    @property
    def restarts_positions(self) -> bool:
        return self.packing if self.reset_position_ids is None else self.reset_position_ids

    @field_validator("train")
    @classmethod
    def _weigh_all_or_none(cls, sources: tuple[Source, ...]) -> tuple[Source, ...]:
        if len({source.weight is None for source in sources}) > 1:
            raise ValueError("give a `weight` to every source or to none")
        if (weights := [source.weight for source in sources if source.weight]) and min(weights) < MIN_SHARE * sum(
            weights
        ):
            raise ValueError(f"each `weight` must be at least {MIN_SHARE:g} of their sum. Raise the smallest")
        return sources

    @field_validator("eval")
    @classmethod
    def _weigh_none(cls, sources: tuple[Source, ...]) -> tuple[Source, ...]:
        if any(source.weight for source in sources):
            raise ValueError("held-out sources are read whole and take no `weight`")
        return sources

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
            return codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"`{encoding:.60}` is no text encoding; try `gb18030`, `big5` or `cp1252`") from None

    @field_validator("split")
    @classmethod
    def _three_shares(cls, split: str | None) -> str | None:
        if split is not None:
            split_shares(split)
        return split

    @model_validator(mode="after")
    def _one_way_to_hold_out(self) -> "DataConfig":
        if self.split and self.held_out:
            raise ValueError("give `split` or `held_out`, not both")
        return self


def split_shares(split: str) -> list[float]:
    """The train, held-out and unused fractions of a Megatron split string."""
    try:
        parts = [float(part) for part in re.findall(r"[^\s,，、/:;]+", split)]
    except ValueError:
        parts = []
    if not (1 <= len(parts) <= 3 and parts[0] > 0 and all(0 <= part <= MAX_FLOAT for part in parts)):
        raise ValueError('expected one to three shares, the first above 0, such as "969,30,1"')
    return [part / sum(parts) for part in parts] + [0.0] * (3 - len(parts))
