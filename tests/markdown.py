"""The parts of a page of the manual that tests look at."""

import re

_FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(text, language=None):
    return [code for named, code in _FENCED.findall(text) if language in (None, named)]


def prose(text):
    return _FENCED.sub("", text)


def links(text):
    return re.findall(r"\]\(([^)\s]+)\)", prose(text))


def anchors(text):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(text), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
