"""Records to samples that fit a row and have something to learn."""

import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from mindllm.config.data import DataConfig
from mindllm.data.chat import chat_format
from mindllm.data.chat.base import ChatFormat
from mindllm.data.formats import chid
from mindllm.data.formats.conversations import Conversation
from mindllm.data.formats.decoding import Record
from mindllm.data.formats.fields import BadRecord, Note
from mindllm.data.formats.schemas import Cloze, Example, texts
from mindllm.data.preparation.packing import Samples, joined_pair, pieces
from mindllm.data.preparation.reading import Chunk, Content, FileSlice, Part, examples, reject
from mindllm.data.types import IGNORE, Origin, Report, Sample
from mindllm.errors import UserError, brief
from mindllm.tokenizers import Tokenizer

TOO_LONG = "longer than data.seq_length"
SPELLED = "records spell these special tokens, which stay text unless data.parse_special_tokens is true"
_BATCH_CHARACTERS, _RECORD_CHARACTERS = 1 << 18, 100
_Batch = list[tuple[FileSlice, Record, Any]]


class Encoder:
    """`start_id`, if there is one, opens every document."""

    def __init__(
        self, tokenizer: Tokenizer, data: DataConfig, vocab: int, start_id: int | None = None, content: Content = "text"
    ) -> None:
        self.tokenizer, self.data, self.vocab, self.start_id = tokenizer, data, vocab, start_id
        self.content = content

    def samples(self, chunk: Chunk, part: Part, report: Report) -> Iterator[Samples]:
        for stretch, batch in _batches(examples(chunk, part, self.data, report, self.content)):
            if isinstance(batch[0][2], str):
                found = self._documents(batch, chunk, report)
            else:
                each = [self.dialogue(example, chunk, stretch, record, report) for _, record, example in batch]
                found = Samples.of(list(itertools.chain(*each))) if any(each) else None
            if found:
                self._check_ids(found, stretch.path, batch[0][1].unit)
                yield found

    def dialogue(
        self, example: Conversation | Cloze, chunk: Chunk, stretch: FileSlice, record: Record, report: Report
    ) -> list[Sample]:
        """The samples of a record that asks something and has its answer."""
        origin, place = Origin(stretch.file, record.number), record.place(stretch.path)
        note = partial(report.note, chunk.source)
        try:
            if isinstance(example, Conversation):
                self.count_spelled(example, note)
                if self.content == "pairs":
                    return self._pair(example, origin, report, place, note)
                samples = self._conversation(example, origin, report, place, note)
            else:
                lay_out = chid.zero_shot_samples if chunk.format == "chid_zero_shot" else chid.fine_tuning_samples
                if not (samples := list(lay_out(example, stretch.path, self.tokenizer, origin))):
                    report.drop("no blank to fill", place)
        except BadRecord as error:
            reject(error, place, self.data, report)
            return []
        return [fitted for sample in samples for fitted in self._fit(sample, report, place, self.data.seq_length)]

    def count_spelled(self, example: Example, note: Note) -> None:
        if not self.data.parse_special_tokens:
            found = map(self.tokenizer.special_pattern.findall, texts(example))
            for spelling in dict.fromkeys(itertools.chain(*found)):
                note(SPELLED, brief(spelling, 40))

    @cached_property
    def _chat(self) -> ChatFormat:
        return chat_format(self.data, self.tokenizer)

    def _documents(self, batch: _Batch, chunk: Chunk, report: Report) -> Samples | None:
        (stretch, *_), records, documents = zip(*batch, strict=True)
        tokenizer, encoded = self.tokenizer, self.tokenizer.encode_many(list(documents))
        for at in itertools.compress(itertools.count(), map(tokenizer.special_pattern.search, documents)):
            self.count_spelled(documents[at], partial(report.note, chunk.source))
            if self.data.parse_special_tokens:
                ids = tokenizer.encode_special(documents[at])
                ids = ids[ids[0] == self.start_id : len(ids) - (ids[-1] == tokenizer.end_id)]  # Each comes once.
                encoded[at] = np.array(ids, np.int32)
        numbers = []
        for record, length in zip(records, map(len, encoded), strict=True):
            if length:
                numbers.append(record.number)
            else:
                report.drop("no text", record.place(stretch.path))
        if not numbers:
            return None
        return pieces(
            list(filter(len, encoded)), stretch.file, numbers, self.start_id, tokenizer.end_id, self.data.seq_length
        )

    def _conversation(
        self, conversation: Conversation, origin: Origin, report: Report, place: str, note: Note
    ) -> list[Sample]:
        turns = [turn._replace(trained=False) if turn.is_empty else turn for turn in conversation.turns]
        replies = conversation._replace(turns=turns).replies
        if not replies:
            report.drop("its reply is marked as bad" if conversation.rejected else "no reply", place)
            return []
        if all(turn.is_empty for turn in turns[: replies[-1]]):
            report.drop("no prompt", place)
            return []
        if conversation.rejected:
            note("these are preference pairs: the chosen reply is trained, and the rejected one is not used", "")
        if replies[-1] + 1 < len(turns):
            report.cut("turns after the last reply", place)
        encoded = self._chat.encode(conversation._replace(turns=turns[: replies[-1] + 1]), note)
        return [Sample(np.array(tokens, np.int32), np.array(labels, np.int32), origin) for tokens, labels in encoded]

    def _pair(self, pair: Conversation, origin: Origin, report: Report, place: str, note: Note) -> list[Sample]:
        """Both sides share a row. Each may fill half of it, and what the other leaves."""
        sides = []
        for conversation in (pair._replace(rejected=()), pair.with_rejected_reply()):
            if not (samples := self._conversation(conversation, origin, report, place, note)):
                return []
            if len(samples) > 1:
                raise BadRecord("the chat template rewrites part of this reply as it goes on, so DPO cannot score it")
            sides += samples
        length, own = self.data.seq_length, Report()
        chosen = self._fit(sides[0], own, place, max(length // 2, length - len(sides[1].tokens)))
        if not (rejected := chosen and self._fit(sides[1], own, place, length - len(chosen[0].tokens))):
            report.drop("the prompt, which both sides repeat, alone fills data.seq_length", place)
            return []
        if own.cuts:
            report.cut(TOO_LONG, place)
        return [joined_pair(chosen[0], rejected[0])]

    def _fit(self, sample: Sample, report: Report, place: str, length: int) -> list[Sample]:
        if len(sample.tokens) <= length and sample.labels[1:].max(initial=IGNORE) != IGNORE:
            return [sample]
        if (sample.labels[1 : length + 1] == IGNORE).all():
            report.drop("the prompt alone fills data.seq_length", place)
            return []
        if (sample.labels[length + 1 :] != IGNORE).any():
            report.cut(TOO_LONG, place)
        return [Sample(sample.tokens[:length], sample.labels[: length + 1], sample.origin)]

    def _check_ids(self, samples: Samples, path: Path, unit: str) -> None:
        if len(outside := np.flatnonzero((ids := np.maximum(samples.tokens, samples.labels)) >= self.vocab)):
            origin = Origin(*samples.origins[samples.lengths.cumsum().searchsorted(outside[0], "right")])
            raise UserError(
                f"{path}, {unit} {origin.record}: token id {ids[outside[0]]} is outside the model's vocabulary of "
                f"{self.vocab}. Use the model's own tokenizer, or set model.vocab to {self.tokenizer.vocab_size}."
            )


def _batches(found: Iterable[tuple[FileSlice, Record, Example]]) -> Iterator[tuple[FileSlice, _Batch]]:
    """Of one stretch, and either documents or none."""
    for (stretch, are_documents), group in itertools.groupby(found, lambda item: (item[0], type(item[2]) is str)):
        batch, size = [], 0
        for item in group:
            batch.append(item)
            size += len(item[2]) + _RECORD_CHARACTERS if are_documents else _BATCH_CHARACTERS // 64
            if size >= _BATCH_CHARACTERS:
                yield stretch, batch
                batch, size = [], 0
        if batch:
            yield stretch, batch
