"""Megatron's `.bin` and `.idx` pairs, read in place: pretraining streams, and Pai-Megatron-Patch's SFT rows."""

import bisect
import itertools
import logging
import struct
from pathlib import Path

import numpy as np

from mindllm.config.data import DataConfig, Format, split_shares
from mindllm.data.types import IGNORE, Origin, PackedSequence, document_row, lengths_from_ends
from mindllm.errors import UserError

logger = logging.getLogger(__name__)

_SAMPLED_DOCUMENTS = 100
_TELLING_DOCUMENTS = 10
_CHECKED_AT_ONCE = 1 << 20
_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class IndexedFile:
    """The token sequences of one pair."""

    def __init__(self, index: Path) -> None:
        self.path, self._index = index.with_suffix(".bin"), index
        try:
            with index.open("rb") as file:
                header = file.read(_HEADER.size)
            index_bytes, token_bytes = index.stat().st_size, self.path.stat().st_size
        except OSError as error:
            raise UserError(
                f"Cannot read {error.filename}: {error.strerror}. Both .bin and .idx are needed."
            ) from error
        magic, version, code, count, documents = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        if magic.startswith(b"TNTIDX"):
            raise UserError(f"{index} is in Megatron's old lazy format. Preprocess again with --dataset-impl mmap.")
        if magic != _MAGIC or version != 1:
            raise UserError(f"{index} is not a Megatron index of version 1. Copy it again, or set data.format.")
        if code not in _DTYPES:
            raise UserError(f"{index} has dtype code {code}, which is no integer type, so it holds no token ids.")
        if index_bytes < _HEADER.size + 12 * count + 8 * documents:
            raise UserError(f"{index} is cut short: it cannot hold its {count:,} sequences. Copy it again.")
        if not count:
            raise UserError(f"{index} is empty, so it has nothing to learn from.")
        self.dtype = np.dtype(_DTYPES[code])
        self.lengths = np.memmap(index, "<i4", "r", _HEADER.size, count).view(np.ndarray)
        self._offsets = np.memmap(index, "<i8", "r", _HEADER.size + 4 * count, count).view(np.ndarray)
        self._documents = np.fromfile(
            index, "<i8", min(documents, _SAMPLED_DOCUMENTS + 1), offset=_HEADER.size + 12 * count
        )
        self.check_index(_SAMPLED_DOCUMENTS)
        size = self.start(count)
        if token_bytes < size * self.dtype.itemsize:
            record = self.sequence_at(token_bytes // self.dtype.itemsize) + 1
            raise UserError(f"{self.path} is cut short in record {record} of {count}. Copy it again.")
        if token_bytes != size * self.dtype.itemsize or size <= 0:
            raise UserError(
                f"{self.path} has {token_bytes:,} bytes, which {index.name} does not describe. Copy both again."
            )
        self.tokens = np.memmap(self.path, self.dtype, "r").view(np.ndarray)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, sequence: int) -> np.ndarray:
        return self.tokens[self.start(sequence) : self.start(sequence + 1)]

    def start(self, sequence: int) -> int:
        """Where a sequence starts among the tokens. The sequence after the last starts at their end."""
        if sequence == len(self):
            return self.start(sequence - 1) + int(self.lengths[-1])
        return int(self._offsets[sequence]) // self.dtype.itemsize

    def sequence_at(self, token: int) -> int:
        # np.searchsorted would copy the whole index at each call, because it is unaligned.
        return bisect.bisect_right(self._offsets, token * self.dtype.itemsize) - 1

    def check_index(self, count: int) -> None:
        """That each of the first sequences starts where the one before it ends."""
        end = 0
        for first in range(0, min(count, len(self)), _CHECKED_AT_ONCE):
            block = slice(first, min(first + _CHECKED_AT_ONCE, count))
            sizes = self.lengths[block].astype(np.int64) * self.dtype.itemsize
            ends = end + sizes.cumsum()
            if len(faults := np.flatnonzero((sizes < 0) | (self._offsets[block] != ends - sizes))):
                raise UserError(f"{self._index} is damaged at record {first + faults[0] + 1}. Copy it again.")
            end = ends[-1]

    def holds_sft_rows(self, format_: Format) -> bool:
        """Only SFT rows hold negative numbers."""
        return format_ == "megatron_sft" or (format_ == "auto" and bool((self[0] < 0).any()))

    def check_tokenizer(self, vocab: int, end_id: int | None) -> None:
        """The files do not name their tokenizer, but their width and their end token can betray another."""
        if vocab - 1 > np.iinfo(self.dtype).max:
            raise UserError(
                f"{self.path} stores ids as {self.dtype}, which cannot hold this tokenizer's {vocab:,}. From record 1 "
                "on, its ids have wrapped or are another tokenizer's. Preprocess it again as int32."
            )
        starts = (self.start(sequence) for sequence in self._documents if 0 < sequence <= len(self))
        ends = np.unique(np.array([start for start in starts if 0 < start <= len(self.tokens)], np.int64))
        last_ids = self.tokens[ends - 1]
        if end_id is None or len(ends) < _TELLING_DOCUMENTS or end_id in last_ids:
            return
        if (last_ids == last_ids[0]).all() and (self.tokens[: ends[-1]] == last_ids[0]).sum() == len(ends) < ends[-1]:
            raise UserError(
                f"{self.path}, record 1 ends with id {last_ids[0]}, like those after it, and this tokenizer's "
                f"end token is {end_id}. Use the tokenizer that made the file, with that token as its `eos_token`, "
                "or name the id in data.mindrecord.end_id, which is `eod` in a MindFormers recipe."
            )
        logger.warning("The documents of %s lack the end token %d, so nothing separates them.", self.path, end_id)

    def check_sft_rows(self, seq_length: int) -> None:
        if self.dtype.kind == "u":
            raise UserError(
                f"{self.path} is {self.dtype}, which cannot hold SFT labels and markers. Build it as int32."
            )
        if self.lengths[0] != 2 * seq_length:
            raise UserError(
                f"{self.path}, record 1 has {self.lengths[0]} values, and SFT rows of tokens and labels need "
                f"2 x data.seq_length = {2 * seq_length}. Set data.seq_length: {self.lengths[0] // 2}."
            )


def split_bounds(split: str, count: int) -> list[int]:
    """Where the train, held-out and unused sequences start, and their end. Halves round to even, as in Megatron."""
    return [0, *(round(share * count) for share in itertools.accumulate(split_shares(split)))]


class StreamRows:
    """Some sequences end to end, cut every `seq_length` tokens. Neighbouring rows share one token."""

    def __init__(self, file: IndexedFile, sequences: range, data: DataConfig, end_id: int) -> None:
        self.file, self.data, self.end_id = file, data, end_id
        self.first = file.start(sequences.start)
        self.size = file.start(sequences.stop) - self.first

    def __len__(self) -> int:
        return max(self.size - 1, 0) // self.data.seq_length

    def __getitem__(self, index: int) -> PackedSequence:
        start = self.first + index * self.data.seq_length
        values = self.file.tokens[start : start + self.data.seq_length + 1].astype(np.int64)
        row = document_row(values, self.end_id, self.data.eod_mask_loss)
        starts = (start + row.lengths.cumsum() - row.lengths).tolist()
        return row._replace(origins=[Origin(0, self.file.sequence_at(token) + 1) for token in starts])


class SftRows:
    """Each sequence is a row of tokens, then their shifted labels. A sample's last token `t` is stored as -1 - t."""

    def __init__(self, file: IndexedFile, sequences: range, data: DataConfig) -> None:
        file.check_sft_rows(data.seq_length)
        self.file, self.sequences, self.seq_length = file, sequences, data.seq_length

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, index: int) -> PackedSequence:
        sequence = self.sequences[index]
        values = self.file[sequence].astype(np.int64)
        if len(values) != 2 * self.seq_length:
            raise UserError(f"{self.file.path}, record {sequence + 1} has {len(values)} values, unlike the first.")
        tokens, labels = values.reshape(2, -1)
        is_end = tokens < 0
        size = np.flatnonzero(is_end | (labels != IGNORE)).max(initial=0) + 1
        lengths = lengths_from_ends(is_end[:size])
        tokens = np.where(is_end, -1 - tokens, tokens)
        return PackedSequence(tokens[:size], labels[:size], lengths, [Origin(0, sequence + 1)] * len(lengths))
