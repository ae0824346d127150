"""Device and process set-up, and the strategies that split operators over cards."""

from mindllm.runtime.setup import count_cards, prepare_environment, start, uses_ascend
from mindllm.runtime.world import World
