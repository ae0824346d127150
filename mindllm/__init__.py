"""Train and fine-tune decoder language models with MindSpore."""

__version__ = "0.1.0"
