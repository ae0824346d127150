"""Checks of a machine: versions, a short real trial of its devices, and the report that records them."""

import platform
import time
from dataclasses import asdict, replace
from pathlib import Path

from mindllm import __version__, host, launch, runtime, storage
from mindllm.config import Config
from mindllm.doctor.report import chip_file, settings_in_environment, without_secrets
from mindllm.doctor.versions import check_versions
from mindllm.errors import UserError
from mindllm.planning.chips import CHIPS_VARIABLE
from mindllm.result import Finding, Result, finite
from mindllm.spec.architecture import Architecture

VERSION = 1


def examine(config: Config, arch: Architecture | None) -> Result:
    """Versions and devices, and with an architecture, the trials."""
    started, cards = time.monotonic(), _count_cards(config)
    findings = list(check_versions(cards))
    if config.device == "ascend" and not cards:
        findings.append(Finding("cards", "FAILED", "`device` is ascend, but no card is visible; try `npu-smi info`"))
    else:
        findings.append(Finding("cards", "note", f"{cards or 'none'} in use"))
    if arch is None:
        return _result([*findings, Finding("trials", "skipped", "give --config to try its model and layout")], None)

    folder = storage.local_path(config.output_dir) / "doctor"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write the report in {folder}: {error.strerror}. Choose another output_dir.") from error
    if not host.is_linux():
        findings.append(Finding("trials", "skipped", "they need Linux"))
    elif _passed(findings):
        from mindllm.doctor.devices import Examination

        examination = Examination(config, arch, cards, folder)
        findings += examination.findings()
        if figures := chip_file(examination.chip, findings):
            storage.write_text(chips := folder / "chips.yaml", figures)
            findings.append(
                Finding("chip file", "note", f"to plan with what was measured, set {CHIPS_VARIABLE}={chips}")
            )
    else:
        findings.append(Finding("trials", "skipped", "mend the failures above first"))
    result = _result(findings, folder / "report.json")
    header = {
        "version": VERSION,
        "mindllm": __version__,
        "platform": platform.platform(),
        "seconds": round(time.monotonic() - started),
        "environment": settings_in_environment(),
        "config": config.model_dump(mode="json"),
    }
    storage.write_json(folder / "report.json", finite(without_secrets(header) | result))
    return result


def _count_cards(config: Config) -> int:
    if not runtime.uses_ascend(config):
        return 0
    visible = launch.visible_cards()
    return runtime.count_cards() if visible is None else len(visible)


def _passed(findings: list[Finding]) -> bool:
    return all(finding.verdict != "FAILED" for finding in findings)


def _result(findings: list[Finding], report: Path | None) -> Result:
    findings = [replace(finding, detail=without_secrets(finding.detail)) for finding in findings]
    summary = "\n".join([*map(str, findings), *([f"The report is {report}"] if report else [])])
    entries = [asdict(finding) for finding in findings]
    return Result(summary, passed=_passed(findings), findings=entries, report=str(report) if report else None)
