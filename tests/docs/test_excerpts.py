"""The code that the guide shows is the code that the tests run."""

import re

import pytest

from parity.guide.pages import GUIDE

EXCERPT = re.compile(r"\]\((\S+\.py)\)\n\n```python\n(.*?)\n```", re.DOTALL)


def unindented(code):
    return "\n".join(line.strip() for line in code.splitlines())


@pytest.mark.parametrize("page", ["data.md", "model.md", "training.md", "saving.md"])
def test_excerpts_match_their_source(page):
    text = (GUIDE / page).read_text()
    excerpts = EXCERPT.findall(text)
    assert len(excerpts) == text.count("```python") > 0
    for path, code in excerpts:
        for definition in code.split("\n\n\n"):
            assert unindented(definition) in unindented((GUIDE / path).read_text())
