"""Checks of a machine: versions, a short real trial of its devices, and the one file that records them."""

from dataclasses import asdict
from pathlib import Path

from mindllm import __version__, host, launch, runtime, storage
from mindllm.config import Config
from mindllm.doctor.versions import check_versions
from mindllm.errors import UserError
from mindllm.result import Finding, Result, finite
from mindllm.spec.architecture import Architecture

VERSION = 1


def examine(config: Config, arch: Architecture | None) -> Result:
    """Versions and devices, and with an architecture, the trials."""
    cards = _count_cards(config)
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

        findings += Examination(config, arch, cards, folder).findings()
    else:
        findings.append(Finding("trials", "skipped", "mend the failures above first"))
    result = _result(findings, folder / "report.json")
    header = {"version": VERSION, "mindllm": __version__, "config": config.model_dump(mode="json")}
    storage.write_json(folder / "report.json", finite(header | result))
    return result


def _count_cards(config: Config) -> int:
    if not runtime.uses_ascend(config):
        return 0
    visible = launch.visible_cards()
    return runtime.count_cards() if visible is None else len(visible)


def _passed(findings: list[Finding]) -> bool:
    return all(finding.verdict != "FAILED" for finding in findings)


def _result(findings: list[Finding], report: Path | None) -> Result:
    summary = "\n".join([*map(str, findings), *([f"The report is {report}"] if report else [])])
    entries = [asdict(finding) for finding in findings]
    return Result(summary, passed=_passed(findings), findings=entries, report=str(report) if report else None)
