"""The operations that `mindllm` offers, one function a command.

Most take a YAML file or a `Config`, and `key.path=value` overrides. Each imports what it alone needs, so that the
ones that can do without MindSpore start at once.
"""
