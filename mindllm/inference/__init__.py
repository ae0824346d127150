"""Evaluation, generation and MindIR export.

`evaluation`, `engine` and `mindir` import MindSpore. The rest do not, so prompts are checked at once.
"""
