#!/usr/bin/env bash
# MindFormers' msrun_launcher.sh, with the same arguments. PYTHON names the interpreter. See docs/migration.md.
PYTHONPATH="$(cd "$(dirname "$0")/.." && pwd)${PYTHONPATH:+:$PYTHONPATH}" \
    exec "${PYTHON:-python3}" -m mindllm.cli.launcher "$@"
