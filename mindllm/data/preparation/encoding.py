"""Records to samples that fit a row and have something to learn."""

import itertools
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from mindllm.config.data import DataConfig
from mindllm.data.chat import chat_format
from mindllm.data.chat.base import ChatFormat
from mindllm.data.formats import chid
from mindllm.data.formats.conversations import Conversation
from mindllm.data.formats.decoding import Record
from mindllm.data.formats.fields import BadRecord, Note
from mindllm.data.formats.schemas import Cloze, Example, texts
from mindllm.data.preparation.packing import pieces
from mindllm.data.preparation.reading import Chunk, Part, Stretch, examples, reject
from mindllm.data.types import IGNORE, Origin, Report, Sample
from mindllm.errors import UserError, brief
from mindllm.tokenizers import Tokenizer

TOO_LONG = "longer than data.seq_length"
SPELLED = "records spell these special tokens, which stay text unless data.parse_special_tokens is true"
_BATCH_RECORDS, _BATCH_CHARACTERS = 512, 1 << 18


class Encoder:
    """`start_id`, if there is one, opens every document."""

    def __init__(self, tokenizer: Tokenizer, data: DataConfig, vocab: int, start_id: int | None = None) -> None:
        self.tokenizer, self.data, self.vocab, self.start_id = tokenizer, data, vocab, start_id

    def samples(self, chunk: Chunk, part: Part, report: Report) -> Iterator[Sample]:
        note, is_checked = partial(report.note, chunk.source), self.vocab < self.tokenizer.vocab_size
        for batch in _batches(examples(chunk, part, self.data, report)):
            documents = iter(self._documents([example for *_, example in batch if isinstance(example, str)], note))
            for stretch, record, example in batch:
                if isinstance(example, str):
                    origin, ids = Origin(stretch.file, record.number), next(documents)
                    if not len(ids):
                        report.drop("no text", record.place(stretch.path))
                    found = pieces(ids, self.start_id, self.tokenizer.end_id, origin, self.data.seq_length)
                else:
                    found = self.dialogue(example, chunk, stretch, record, report)
                if is_checked:
                    self._check_ids(found, record.place(stretch.path))
                yield from found

    def dialogue(
        self, example: Conversation | Cloze, chunk: Chunk, stretch: Stretch, record: Record, report: Report
    ) -> list[Sample]:
        """The samples of a record that asks something and has its answer."""
        origin, place, note = (
            Origin(stretch.file, record.number),
            record.place(stretch.path),
            partial(report.note, chunk.source),
        )
        try:
            if isinstance(example, Conversation):
                self.count_spelled(example, note)
                samples = self._conversation(example, origin, report, place, note)
            else:
                lay_out = chid.zero_shot_samples if chunk.format == "chid_zero_shot" else chid.fine_tuning_samples
                if not (samples := list(lay_out(example, stretch.path, self.tokenizer, origin))):
                    report.drop("no blank to fill", place)
        except BadRecord as error:
            reject(error, place, self.data, report)
            return []
        return [fitted for sample in samples for fitted in self._fit(sample, report, place)]

    def count_spelled(self, example: Example, note: Note) -> None:
        if not self.data.parse_special_tokens:
            for spelling in dict.fromkeys(
                itertools.chain(*map(self.tokenizer.special_pattern.findall, texts(example)))
            ):
                note(SPELLED, brief(spelling, 40))

    @cached_property
    def _chat(self) -> ChatFormat:
        return chat_format(self.data, self.tokenizer)

    def _documents(self, documents: list[str], note: Note) -> list[np.ndarray]:
        encoded, search = self.tokenizer.encode_many(documents), self.tokenizer.special_pattern.search
        for at in [at for at, text in enumerate(documents) if search(text)]:
            self.count_spelled(documents[at], note)
            if self.data.parse_special_tokens:
                ids = self.tokenizer.encode_special(documents[at])
                ids = ids[ids[0] == self.start_id : len(ids) - (ids[-1] == self.tokenizer.end_id)]  # Each comes once.
                encoded[at] = np.array(ids, np.int32)
        return encoded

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

    def _fit(self, sample: Sample, report: Report, place: str) -> list[Sample]:
        length = self.data.seq_length
        if len(sample.tokens) <= length and sample.labels[1:].max(initial=IGNORE) != IGNORE:
            return [sample]
        if (sample.labels[1 : length + 1] == IGNORE).all():
            report.drop("the prompt alone fills data.seq_length", place)
            return []
        if (sample.labels[length + 1 :] != IGNORE).any():
            report.cut(TOO_LONG, place)
        return [Sample(sample.tokens[:length], sample.labels[: length + 1], sample.origin)]

    def _check_ids(self, samples: list[Sample], place: str) -> None:
        largest = max((max(sample.tokens.max(), sample.labels.max()) for sample in samples), default=0)
        if largest >= self.vocab:
            raise UserError(
                f"{place}: token id {largest} is outside the model's vocabulary of {self.vocab}. "
                f"Use the model's own tokenizer, or set model.vocab to {self.tokenizer.vocab_size}."
            )


def _batches(found: Iterator[tuple[Stretch, Record, Example]]) -> Iterator[list[tuple[Stretch, Record, Example]]]:
    """A tokenizer is quicker on many documents at once."""
    batch, size = [], 0
    for item in found:
        batch.append(item)
        size += len(item[2]) if isinstance(item[2], str) else _BATCH_CHARACTERS
        if size >= _BATCH_CHARACTERS or len(batch) >= _BATCH_RECORDS:
            yield batch
            batch, size = [], 0
    yield batch
