import re
import runpy
from pathlib import Path

import pytest

from mindllm.config.mistakes import fields
from mindllm.config.section import Section

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_reference_of_keys_is_current():
    script = runpy.run_path(ROOT / "docs" / "config_reference.py")
    written = script["PAGE"].read_text(encoding="utf-8").split(script["MARKER"])[1]
    assert written == script["reference"](), "run `make docs`"


def test_every_key_says_what_it_means():
    assert [key for key, info in fields() if not info.description and not isinstance(info.default, Section)] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_recipes_exist(page):
    text = page.read_text(encoding="utf-8")
    links = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    recipes = [ROOT / recipe for recipe in re.findall(r"configs/[\w./]+\.yaml", text)]
    assert [str(path) for path in links + recipes if not path.exists()] == []
