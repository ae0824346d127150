"""The `mindllm` command: arguments in, exit code out."""

from mindllm.cli.run import main
