"""What held-out rows are scored on besides their loss. All but `overlap` work from the scores of each sample."""

from mindllm.config.schema import Config
from mindllm.data import Dataset
from mindllm.data.questions import Questions
from mindllm.inference.tasks.base import ScoredRow, Scores, Task
from mindllm.inference.tasks.chid import ChidTask, is_cloze
from mindllm.inference.tasks.choices import ChoicesTask
from mindllm.inference.tasks.preferences import PreferenceTask
from mindllm.tokenizers import Tokenizer


def task_of(rows: Dataset, config: Config, tokenizer: Tokenizer) -> Task | None:
    if isinstance(rows, Questions):
        return ChoicesTask(rows)
    if config.dpo and rows[0].has_pairs:
        return PreferenceTask(config.dpo)
    return ChidTask(rows, config.data, tokenizer) if is_cloze(rows) else None
