"""Printed code means what its tree means."""

import operator

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ports.codegen.printer import printed
from ports.codegen.tree import Function, Name, Return, call, expression, omit_if_default, operation

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "<": operator.lt}
NUMBERS = st.integers(-9, 9) | st.sampled_from([-1e9, 1e30, 2.5e7, -0.5])


def combined(sign, left, right):
    return operation(sign, left[0], right[0]), OPERATORS[sign](left[1], right[1])


def squared(item):
    return item[0] ** 2, item[1] ** 2


FORMULAS = st.recursive(
    NUMBERS.map(lambda number: (expression(number), number)),
    lambda inner: st.builds(combined, st.sampled_from(list(OPERATORS)), inner, inner),
    max_leaves=6,
)


@given(FORMULAS | FORMULAS.map(squared))
def test_operators_keep_their_grouping(formula):
    code, value = formula
    assert eval(printed(code)) == value


@given(st.text())
def test_text_stays_text(text):
    code = Function("f", (), (Return(expression({text: [text]})),), docstring=f"{text}.")
    exec(printed(code), scope := {})
    assert scope["f"]() == {text: [text]}


@given(st.floats(width=32, allow_nan=False))
def test_a_float32_is_printed_exactly(number):
    assert np.float32(eval(printed(expression(np.float32(number))))) == np.float32(number)


def test_an_argument_is_left_out_only_at_its_default():
    options = {"a": omit_if_default(1, 1), "b": omit_if_default(True, 1), "c": None}
    assert printed(call("f", Name("x")[..., :2], **options)) == "f(x[..., :2], b=True, c=None)"
