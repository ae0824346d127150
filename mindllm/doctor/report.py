"""What the doctor leaves behind: a report that is safe to paste, and a chip file of what it measured."""

import math
import os
import re
from collections.abc import Iterable
from datetime import date
from typing import Any

import yaml

from mindllm.planning.chips import Chip
from mindllm.result import Finding

_SETTINGS = re.compile(r"MS_|HCCL_|ASCEND_|MINDLLM_CHIPS")
_SECRET_NAME = re.compile(r"KEY|SECRET|TOKEN|PASSW|CREDENTIAL|AUTH|(^|_)[AS]K$", re.IGNORECASE)
_SHORTEST_SECRET = 8  # A shorter value, such as "true", would hide ordinary words.
_IN_A_URL = re.compile(r"(?<=://)[^/\s@]+(?=@)|(?<=[?&])[\w.-]+=[^\s&\"']+")  # a user and password, or a signed query
_HIDDEN = "[hidden]"


def settings_in_environment() -> dict[str, str]:
    named = {name: value for name, value in sorted(os.environ.items()) if _SETTINGS.match(name)}
    return {name: value for name, value in named.items() if not _SECRET_NAME.search(name)}


def without_secrets(value: Any) -> Any:
    """A failed trial quotes its log, which may quote anything."""
    if isinstance(value, dict):
        return {key: without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_secrets, value))
    if not isinstance(value, str):
        return value
    secrets = {secret.strip() for name, secret in os.environ.items() if _SECRET_NAME.search(name)}
    for secret in sorted(secrets, key=len, reverse=True):
        value = value.replace(secret, _HIDDEN) if len(secret) >= _SHORTEST_SECRET else value
    return _IN_A_URL.sub(_HIDDEN, value)


def chip_file(chip: Chip, findings: Iterable[Finding]) -> str | None:
    """For `MINDLLM_CHIPS`. None if nothing was measured."""
    measured: dict[str, Any] = {
        name: value if isinstance(value, int) else float(f"{value:.4g}")
        for finding in findings
        for name, value in finding.figures.items()
        if name in Chip.model_fields
    }
    if not measured:
        return None
    if (whole := math.ceil(measured.get("runtime_mib", 0) / 1024)) > chip.memory_gb:
        measured["memory_gb"] = whole
    source = f"measured by mindllm doctor on {date.today()}"
    figures = {name: {"value": value, "source": source} for name, value in measured.items()}
    return yaml.safe_dump({"version": 1, "chips": {chip.name: figures}}, sort_keys=False, default_flow_style=None)
