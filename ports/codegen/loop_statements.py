"""The `for` or `while` statement of an `Iteration`, with a name for each value that it carries."""

from collections.abc import Iterator
from typing import Any, Protocol

from ports.codegen import tree
from ports.codegen.tree import Expression, Iteration, Variable, substituted, variables_in


class Names(Protocol):
    """What a loop needs of the `Naming` of the function that it is in."""

    body: Any
    given: dict[Variable, tree.Name]
    last_use: dict[Variable, int]

    def alive(self, index: int) -> dict[Variable, str]: ...

    def give(self, variable: Variable, name: str) -> None: ...

    def give_free(
        self, variable: Variable, index: int, alike: list[Expression], fallback: str
    ) -> None: ...


def iterating(
    naming: Names, index: int, loop: Iteration, target: Expression
) -> Iterator[tree.Statement]:
    """`target` has a variable for the last value of each that is carried."""
    uses, finals = variables_in(loop), variables_in(target)
    result = loop.suite.result
    results = result.items if isinstance(result, tree.Tuple) else [result]
    rows = [*zip(loop.starts, loop.carried, results, finals, strict=True)]
    # A start that nothing else needs hands its name on. All else must last through every turn.
    ending = [v for v in uses if uses.count(v) == 1 and naming.last_use[v] == index]
    handed_on = [v for v in ending if v in loop.starts and v not in naming.body.inputs]
    for variable in (*uses, *finals):
        if variable not in handed_on:
            naming.last_use[variable] = max(naming.last_use.get(variable, 0), index + 1)
    for start, _, _, final in rows:
        if isinstance(start, Variable) and start in handed_on:
            naming.give(final, naming.given.pop(start).text)
    for start, carried, following, final in rows:
        if final not in naming.given:
            naming.give_free(final, index, [final, following, carried], carried.hint)
            yield tree.Assign(naming.given[final], substituted(start, naming.given))

    outer = {v: name for v, name in naming.alive(index + 1).items() if v not in finals}
    own = {carried: naming.given[final].text for _, carried, _, final in rows}
    used = {node for node in loop.suite.walk() if isinstance(node, Variable)}
    for variable in variables_in(loop.item):
        if variable in used:
            naming.last_use[variable] = index + 1
            naming.give_free(variable, index, [variable], variable.hint)
            own[variable] = naming.given[variable].text
        else:
            naming.given[variable] = tree.Name("_")
    wanted = {following: own[carried] for _, carried, following, _ in rows}
    turn = naming.body.inner(
        loop.suite, outer, own, substituted(target, naming.given), wanted=wanted
    )
    if loop.iterable:
        item, iterable = (substituted(code, naming.given) for code in (loop.item, loop.iterable))
        yield tree.For(item, iterable, tuple(turn))
        return
    assert loop.test
    *before, test = naming.body.inner(loop.test, outer | own, {})
    assert isinstance(test, tree.Return)
    if before:
        leaving = tree.If(tree.operation("not", test.value), (tree.Break(),))
        yield tree.While(tree.Literal(True), (*before, leaving, *turn))
    else:
        yield tree.While(test.value, tuple(turn))
