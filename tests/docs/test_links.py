"""Links in the docs, and from findings to the docs, lead somewhere."""

import re

from parity.guide.pages import GUIDE, ROOT, anchor
from ports.report.causes import Cause

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def leads_somewhere(page, link):
    path, _, fragment = link.partition("#")
    target = page.parent / path if path else page
    if not (fragment and target.is_file()):
        return target.exists()
    return fragment in map(anchor, re.findall(r"^#+ (.*)", prose(target), re.MULTILINE))


def test_relative_links_and_anchors():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
        if not re.match(r"\w+:", link)
    ]
    assert links
    assert [f"{page}: {link}" for page, link in links if not leads_somewhere(page, link)] == []


def test_every_cause_has_its_entry():
    page = prose(GUIDE / "causes.md")
    assert sorted(re.findall(r"^### (.*)\n\n[^#]", page, re.MULTILINE)) == sorted(Cause)
