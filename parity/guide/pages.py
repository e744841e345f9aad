"""Reading the guide's pages, and running the code on them.

A page of traps opens with a preamble. Each trap is a `##` section with, in this order: the wrong
code, a call in backticks followed by "reports:", its findings, and the right code. Both pieces of
code end in an expression that measures the difference, with its value as a comment.
"""

import ast
import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path

from ports.report.comparison import comparison_lines

ROOT = Path(__file__).parents[2]
GUIDE = ROOT / "docs/guide"
PYTHON = re.compile(r"^```python\n(.*?)\n```$", re.DOTALL | re.MULTILINE)
PRINTED = re.compile(r"`([^`\n]+)` reports:\n\n```text\n(.*?)\n```", re.DOTALL)


def anchor(heading):
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


@dataclass(frozen=True)
class Trap:
    link: str  # from the guide's index
    preamble: str
    wrong: str
    call: str
    printed: str
    right: str


def traps():
    for page in sorted(GUIDE.glob("traps/*.md")):
        opening, *sections = page.read_text().split("\n## ")
        (preamble,) = PYTHON.findall(opening)
        for section in sections:
            link = f"traps/{page.name}#{anchor(section.splitlines()[0])}"
            (wrong, right), (shown,) = PYTHON.findall(section), PRINTED.findall(section)
            yield Trap(link, preamble, wrong, *shown, right)


def measure(code, names):
    """Run it, and give the value of its last line."""
    *steps, last = ast.parse(code).body
    exec(compile(ast.Module(steps, []), "<guide>", "exec"), names)
    return float(eval(compile(ast.Expression(last.value), "<guide>", "eval"), names))


def stated(code):
    return float(code.rpartition("  # ")[2])


def findings_of(report):
    """As the command prints them, less the file and line, which depend on where code is pasted."""
    findings = [dataclasses.replace(finding, line=None) for finding in report.findings]
    text = "\n".join(comparison_lines(dataclasses.replace(report, findings=findings, layers=[])))
    return text.rpartition("\n\n")[0].replace("\n\n", "\n")
