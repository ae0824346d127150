"""Evaluation, generation and MindIR export.

`evaluation`, `next_token`, `runner` and `mindir` import MindSpore. The rest do not, so prompts are checked at once.
"""
