"""What a graph computes from the decoder's output. Only the modules of cells import MindSpore."""

from mindllm.objectives.base import Inputs, Metrics, Objective
from mindllm.objectives.dpo import DPO
from mindllm.objectives.language_model import CrossEntropyOnly, LanguageModel, TokenScores, by_segment
