"""The `generation` block."""

from pydantic import Field

from mindllm.config.section import Section
from mindllm.config.values import Count, NonNegative, Positive, Whole


class GenerationConfig(Section):
    max_new_tokens: Count = 64
    """The longest reply. `--max-new-tokens` overrides it."""
    max_length: Count | None = None
    """A reply also ends once it and its prompt have this many tokens. `chat` takes no notice of it."""
    temperature: NonNegative | None = None
    """Divides the logits before sampling; 0 is greedy. Default: 1 with `top_k` or `top_p`, else 0."""
    top_k: Count | None = None
    """Sample from this many of the likeliest tokens."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Sample from the fewest likeliest tokens whose probabilities add up to this."""
    repetition_penalty: Positive = 1.0
    """Above 1, makes the tokens of the prompt and of the reply so far less likely."""
    stop_ids: tuple[Whole, ...] = ()
    """Token ids that end a reply, besides those of the tokenizer and the chat format."""
    add_start: bool = False
    """Put the tokenizer's start token before a prompt that is not in the chat format."""
    batch: Count = 8
    """Prompts that are continued at once."""

    def new_tokens(self, prompt_length: int) -> int:
        """The longest reply to a prompt of this length."""
        if self.max_length is None:
            return self.max_new_tokens
        return min(self.max_new_tokens, self.max_length - prompt_length)
