import pytest

from ports.codegen.fitting import Fitter
from ports.codegen.printer import printed
from ports.codegen.tree import Name

# The source, each argument changed alone, and all of them twice.
ROWS = [
    {"width": 24, "heads": 2, "patch": 4, "ratio": 2.0},
    {"width": 36, "heads": 2, "patch": 4, "ratio": 2.0},
    {"width": 24, "heads": 3, "patch": 4, "ratio": 2.0},
    {"width": 24, "heads": 2, "patch": 6, "ratio": 2.0},
    {"width": 24, "heads": 2, "patch": 4, "ratio": 1.2},
    {"width": 60, "heads": 5, "patch": 3, "ratio": 2.8},
    {"width": 28, "heads": 4, "patch": 7, "ratio": 1.6},
]


def fitted(formula, rows=ROWS):
    fitter = Fitter({Name(name): tuple(row[name] for row in rows) for name in rows[0]})
    code = fitter.fit(tuple(eval(formula, dict(row)) for row in rows))
    return code and printed(code)


@pytest.mark.parametrize(
    "formula",
    [
        *("heads", "4 * width", "width // 4", "heads - 1", "2 * patch + 1", "width // heads"),
        *("3 * patch ** 2", "(width // patch) ** 2 + 1", "width + heads", "int(width * ratio)"),
        *("patch * 2 ** heads", "(patch + 1) // 2", "width ** 0.5", "(width // heads) ** (-0.5)"),
    ],
)
def test_the_usual_formulas_are_found(formula):
    assert fitted(formula) == formula


@pytest.mark.parametrize(
    "formula", ["max(width, 30)", "width % 7", "3 ** heads", "-width // 8 * 8"]
)
def test_other_columns_get_no_formula(formula):
    assert fitted(formula) is None


def test_two_rows_are_too_few_for_two_constants():
    assert fitted("2 * width + 1", ROWS[:2]) is None
