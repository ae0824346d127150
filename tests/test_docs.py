"""The manual holds together. tests/test_walkthroughs.py runs its commands."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

import mindllm
from mindllm.cli.arguments import parse
from tests.markdown import anchors, blocks, links, prose

ROOT = Path(__file__).parents[1]
READMES = [ROOT / "README.md", ROOT / "README.zh.md"]
TUTORIALS = [ROOT / "docs/tutorial.md", ROOT / "docs/tutorial.zh.md"]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
each_page = pytest.mark.parametrize("page", READMES + MANUAL, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def test_the_reference_of_keys_is_current():
    script = runpy.run_path(ROOT / "docs" / "config_reference.py")
    assert read(script["PAGE"]).split(script["MARKER"])[1] == script["reference"](), "run `make docs`"


def test_every_key_says_what_it_means():
    rows = [line for line in read(ROOT / "docs" / "config.md").splitlines() if line.startswith("| `")]
    assert [row for row in rows if row.endswith("|  |") and "| block |" not in row] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", read(READMES[0]), re.MULTILINE)
    assert sorted(ROOT / link for link in listed) == [page for page in MANUAL if page != TUTORIALS[1]]


@pytest.mark.parametrize("pages", [READMES, TUTORIALS], ids=["README", "tutorial"])
def test_english_and_chinese_have_the_same_commands_figures_and_links(pages):
    def facts(text):
        text = re.sub(r"\]\(#.*?\)", "]", text.replace(".zh.md", ".md"))  # Each page has its own headings.
        figures = [sorted(re.findall(r"\d+(?:\.\d+)?|`.*?`", prose(part))) for part in text.split("\n## ")]
        return blocks(text), figures, links(text)

    english, chinese = (facts(read(page)) for page in pages)
    assert english == chinese


def test_the_readmes_ratios_are_those_of_the_page_on_performance():
    ratios = re.findall(r"\| (\d\.\d\d) \|", read(READMES[0]))
    published = re.findall(r"\| \**(\d\.\d\d)\** \|", read(ROOT / "docs/performance.md"))
    assert ratios and set(ratios) <= set(published)


def test_the_readmes_job_passes_the_check_and_is_planned(tmp_path):
    (job,) = blocks(read(READMES[0]), "yaml")
    (tmp_path / "run.yaml").write_text(job)
    assert mindllm.check(tmp_path / "run.yaml")["peak_memory_bytes"]
    assert mindllm.plan(tmp_path / "run.yaml")["configured"]


@each_page
def test_links_and_their_anchors_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(read(target)))

    assert [link for link in links(read(page)) if not link.startswith("http") and not resolves(link)] == []


@each_page
def test_the_files_of_the_checkout_that_a_page_names_exist(page):
    paths = re.findall(r"(?<![\w/.])(?:configs|run|tests|benchmarks|mindllm)/[\w./]+\.(?:yaml|py|sh)\b", read(page))
    assert [path for path in paths if not (ROOT / path).exists() and not path.startswith("mindllm/run/")] == []


@each_page
def test_every_command_has_flags_that_exist(page):
    for line in "".join(blocks(read(page), "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("mindllm "):
            parse(shlex.split(re.split(r" [&>|]", line)[0], comments=True)[1:])  # exits on a mistake


def test_the_tests_that_the_table_of_status_cites_exist():
    cells = re.findall(r"\| (`[^|]*`) \|$", read(ROOT / "docs/status.md"), re.MULTILINE)
    cited = [name.strip("`") for cell in cells for name in cell.split(", ")]
    assert cited and [name for name in cited if not (ROOT / "tests" / name).exists()] == []
