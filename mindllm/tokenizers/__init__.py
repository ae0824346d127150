"""Text to token ids and back: SentencePiece, CPM's scheme on top of it, and `tokenizer.json`."""

from mindllm.tokenizers.base import Tokenizer
from mindllm.tokenizers.loading import fetch_tokenizer, has_tokenizer, load_tokenizer
from mindllm.tokenizers.training import train_tokenizer
