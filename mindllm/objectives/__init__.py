"""What a graph computes from the decoder's output. Only `cells` imports MindSpore."""

from mindllm.objectives.base import Inputs, Metrics, Objective
from mindllm.objectives.language_model import CrossEntropyOnly, LanguageModel, TokenScores, by_segment
