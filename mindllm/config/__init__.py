"""The typed, closed configuration, and its loading from YAML."""

from mindllm.config.loading import dump_config
from mindllm.config.schema import Config
