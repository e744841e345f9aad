"""From steps to the statements of a function: short steps are nested, and variables get names."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ports.codegen import tree
from ports.codegen.loop_statements import iterating
from ports.codegen.names import Namespace, identifier
from ports.codegen.printer import printed
from ports.codegen.program import Role, Skip, Spec
from ports.codegen.tree import (
    Choice,
    Expression,
    Length,
    Name,
    Variable,
    reads_values,
    substituted,
    variables_in,
)

WIDTH = 68  # of an expression, so that most statements fit on a line
LAMBDA_WIDTH = 40
SHORT_NAMES = ("x", "y", "z")
UNUSED = Name("_")
NO_TARGET = tree.Tuple(())


@dataclass(frozen=True)
class Loop:
    target: Expression
    iterable: Expression
    carried: tuple[Variable, ...]  # the inputs that each turn replaces by its results
    skip: Skip | None = None


@dataclass(eq=False)
class Line:
    target: Expression
    value: Expression
    role: Role = Role.ARITHMETIC
    hint: str = ""  # a name for its result
    members: int = 0  # how many it calls
    loop: Loop | None = None
    stores: Expression | None = None  # the tensor of the state that it writes
    has_layer: bool = field(init=False)

    def __post_init__(self) -> None:
        self.has_layer = self.role in (Role.LAYER, Role.BLOCK)

    @property
    def is_loop(self) -> bool:
        return bool(self.loop) or isinstance(self.value, tree.Iteration)


@dataclass
class Body:
    """The statements of one function, or of one side of a branch in it."""

    inputs: dict[Variable, str]
    names: dict[Variable, str]  # that the source's author chose
    specs: dict[Variable, Spec]
    reserved: set[str]
    follows_author: bool  # whose lines these are: nest what they did not name
    kept: frozenset[Variable] = frozenset()  # the inputs that code after these statements needs

    def statements(
        self, lines: list[Line], result: Expression, target: Expression | None = None
    ) -> list[tree.Statement]:
        """They return the result, or assign it to `target`."""
        self.names = {v: name for v, name in self.names.items() if name not in self.reserved}
        lines = self._with_named_lengths([*lines, Line(UNUSED, result)])
        *lines, last = self._nested(lines)
        if lines and lines[-1].target == last.value and not lines[-1].is_loop:
            last = lines.pop()
        naming = Naming(self, [*lines, last])
        found = [
            item for index, line in enumerate(lines) for item in naming.statements(index, line)
        ]
        if isinstance(last.value, Choice):
            return [*found, *naming.branching(len(lines), last.value, target)]
        definitions, result = naming.with_functions(len(lines), last.value)
        found += definitions
        if target is None:
            return [*found, tree.Return(result)]
        return [*found, *_assignments(target, result)]

    def inner(
        self,
        suite: tree.Suite,
        outer: dict[Variable, str],
        own: dict[Variable, str],
        target: Expression | None = None,
        wanted: "dict[Any, str] | None" = None,
    ) -> list[tree.Statement]:
        """The statements of a suite in it. They leave the names in `outer` alone."""
        names = self.names | (wanted or {})
        body = replace(self, inputs=outer | own, names=names, kept=frozenset(outer))
        lines = [Line(line.target, line.value) for line in suite.body]
        return body.statements(lines, suite.result, target)

    def _with_named_lengths(self, lines: list[Line]) -> list[Line]:
        """`batch, length = x.shape[:2]`, where a size is used twice or outlives its tensor."""
        uses = [(index, node) for index, line in enumerate(lines) for node in line.value.walk()]
        counts = Counter(node for _, node in uses if isinstance(node, Length))
        last_read = {v: index for index, line in enumerate(lines) for v in reads_values(line.value)}
        by_tensor: dict[Variable, dict[Length, Variable]] = {}
        visible = {*self.inputs, *(v for line in lines for v in variables_in(line.target))}
        for index, node in uses:
            if isinstance(node, Length) and visible.issuperset(variables_in(node)):
                tensor = variables_in(node)[0]
                if counts[node] > 1 or last_read.get(tensor, -1) < index:
                    by_tensor.setdefault(tensor, {}).setdefault(node, Variable())
        sizes = {node: size for lengths in by_tensor.values() for node, size in lengths.items()}

        def measured(tensors: list[Variable]) -> list[Line]:
            return [self._measuring(t, by_tensor[t]) for t in tensors if t in by_tensor]

        result = measured(list(self.inputs))
        for line in lines:
            line.value = tree.rewritten(
                line.value, lambda n: sizes.get(n) if isinstance(n, Length) else None
            )
            result += [line, *measured(variables_in(line.target))]
        return result

    def _measuring(self, tensor: Variable, sizes: dict[Length, Variable]) -> Line:
        for length, size in sizes.items():
            owner = self.inputs.get(tensor) or self.names.get(tensor)
            is_taken = length.hint in {*self.names.values(), *self.reserved}
            self.names[size] = f"{owner}_{length.hint}" if is_taken and owner else length.hint
        first, *others = sizes
        if not others:
            return Line(sizes[first], first)
        by_axis = {length.axis: size for length, size in sizes.items()}
        targets = tuple(by_axis.get(axis, UNUSED) for axis in range(min(by_axis), max(by_axis) + 1))
        return Line(tree.Tuple(targets), first.shape[min(by_axis) or None : max(by_axis) + 1])

    def _nested(self, lines: list[Line]) -> list[Line]:
        """Put a result that is used once into its user, while that reads well."""
        uses = Counter(variable for line in lines for variable in variables_in(line.value))
        made, nested = dict[Expression, Line](), set[Line]()
        for line in lines:
            for variable in dict.fromkeys(variables_in(line.value)):
                inner = made.get(variable)
                if not inner or inner.loop or tree.has_suite(inner.value):
                    continue
                is_free = inner.role is Role.BARE and not (
                    line.loop and variable in line.loop.carried
                )
                value = substituted(line.value, {variable: inner.value})
                if is_free or (uses[variable] == 1 and self._reads_well(inner, line, value)):
                    line.value = value
                    line.has_layer |= inner.has_layer
                    line.members += inner.members
                    nested.add(inner)
            made[line.target] = line
            if line.role is Role.EFFECT:
                made = {v: read for v, read in made.items() if read.role is Role.BARE}
            if line.stores:  # what was read from that tensor must not move past this line
                made = {v: read for v, read in made.items() if line.stores not in read.value.walk()}
        used = {
            variable
            for line in lines
            if line not in nested
            for variable in variables_in(line.value)
        }
        return [line for line in lines if line not in nested or line.target in used]

    def _name_of(self, line: Line) -> str | None:
        return self.names.get(line.target) if isinstance(line.target, Variable) else None

    def _reads_well(self, inner: Line, outer: Line, value: Expression) -> bool:
        suites = (node for node in outer.value.walk() if isinstance(node, tree.Suite))
        if any(inner.target in variables_in(suite) for suite in suites):
            return False  # in a suite, the inner line would not run exactly once
        if outer.loop or len(printed(value)) > WIDTH:
            return False
        name = self._name_of(inner)
        if inner.role is Role.MOVE:  # which the author never wrote
            name = None
        if name and name != self._name_of(outer):
            return False
        if self.follows_author and not name:
            return True
        if inner.role is Role.BLOCK or (inner.has_layer and outer.has_layer):
            return False
        if inner.members + outer.members > (3 if inner.role is Role.PRELUDE else 2):
            return False
        if outer.role in (Role.MOVE, Role.PRELUDE):  # it belongs on the line of what comes next
            return not inner.members
        if outer.role in (Role.LAYER, Role.BLOCK):
            # A layer takes a reshaped or padded tensor in its stride, but not another line's end.
            calls = sum(isinstance(node, tree.Call | tree.Operation) for node in inner.value.walk())
            is_light = inner.role is Role.PRELUDE or not inner.members
            return is_light and inner.role is not Role.ACTIVATION and calls <= 2
        return True


def _assignments(target: Expression, value: Expression) -> list[tree.Assign]:
    """One for each name that changes; or one for all, where a value needs an earlier name."""
    pairs = [(target, value)]
    if isinstance(target, tree.Tuple) and isinstance(value, tree.Tuple):
        pairs = list(zip(target.items, value.items, strict=True))
    found = [tree.Assign(name, item) for name, item in pairs if name not in (item, UNUSED)]
    for first, later in itertools.combinations(found, 2):
        if first.target in later.value.walk():
            return [tree.Assign(target, value)]
    return found


class Naming:
    """Gives variables their names line by line. A name is free again after its last use."""

    def __init__(self, body: Body, lines: list[Line]) -> None:
        self.wanted, self.specs, self.lines = body.names, body.specs, lines
        self.body = body
        self.last_use = {
            v: index for index, line in enumerate(lines) for v in variables_in(line.value)
        }
        self.last_use |= dict.fromkeys(body.kept, len(lines))
        self.given = {variable: Name(name) for variable, name in body.inputs.items()}
        self.holders = {name: variable for variable, name in body.inputs.items()}
        self.input_names = set(body.inputs.values())
        self.assignments: dict[str, list[int]] = {}  # the lines that the author gave each name in
        for index, line in enumerate(lines):
            for variable in filter(body.names.__contains__, variables_in(line.target)):
                self.assignments.setdefault(body.names[variable], []).append(index)
        self.namespace = Namespace(
            {*body.reserved, *self.input_names, *SHORT_NAMES, *self.assignments}
        )

    def statements(self, index: int, line: Line) -> Iterator[tree.Statement]:
        targets = variables_in(line.target)
        if line.target == NO_TARGET:
            definitions, value = self.with_functions(index, line.value)
            yield from (*definitions, tree.Evaluate(value))
            return
        if isinstance(line.value, Choice):
            for variable in targets:
                self._name(variable, index, line)
            yield from self.branching(index, line.value, substituted(line.target, self.given))
            return
        if isinstance(line.value, tree.Iteration):
            yield from iterating(self, index, line.value, line.target)
            return
        if not line.loop:
            definitions, value = self.with_functions(index, line.value)
            yield from definitions
            for variable in targets:
                self._name(variable, index, line)
            yield tree.Assign(substituted(line.target, self.given), value)
            return
        inside, skips = {}, targets.pop() if line.loop.skip else None
        for variable in set(variables_in(line.value)).difference(line.loop.carried):
            self.last_use[variable] = max(self.last_use[variable], index + 1)  # every turn uses it
        for start, variable in zip(line.loop.carried, targets, strict=True):
            self.last_use.setdefault(variable, index + 1)
            if self.last_use[start] == index:
                self.give(variable, self.given[start].text)
            else:
                self._name(variable, index - 1, line)
                yield tree.Assign(self.given[variable], self.given[start])
            inside[start] = self.given[variable]
        results = [self.given[variable] for variable in targets]
        value = substituted(line.value, self.given | inside)
        turn: tree.Body = (tree.Assign(tree.one_or_tuple(results), value),)
        if skips and line.loop.skip:
            self.give(skips, self.namespace.claim("skips"))
            yield tree.Assign(self.given[skips], tree.List(()))
            turn = self._keeping(line.loop.skip, self.given[skips], results[0], value)
        yield tree.For(line.loop.target, line.loop.iterable, turn)
        yield from self._renamed(targets, index)

    def _renamed(self, results: list[Variable], index: int) -> Iterator[tree.Assign]:
        """`memory = x`, where the author had a telling name for what a loop ends with."""
        for variable in results:
            held, wanted = self.given[variable], self.wanted.get(variable, "x")
            is_kept = self.last_use[variable] > index + 1
            is_telling = held.text in SHORT_NAMES and wanted not in SHORT_NAMES
            if is_kept and is_telling and self._is_free(wanted, index):
                del self.holders[held.text]
                self.give(variable, wanted)
                yield tree.Assign(Name(wanted), held)

    def _keeping(self, skip: Skip, skips: Name, result: Name, value: Expression) -> tree.Body:
        """A turn that adds a tensor to a list."""
        kept, results = result, [result]
        if skip.is_extra:
            kept = Name(self.namespace.claim("skip"))
            results.insert(skip.place, kept)
        call = tree.Assign(tree.one_or_tuple(results), value)
        append = tree.Evaluate(skips.method("append", kept))
        return (append, call) if skip.is_input else (call, append)

    def alive(self, index: int) -> dict[Variable, str]:
        given = self.given.items()
        return {v: name.text for v, name in given if self.last_use.get(v, -1) >= index}

    def with_functions(
        self, index: int, code: Expression
    ) -> tuple[list[tree.Statement], Expression]:
        """The definitions of its local functions, and the code with names."""
        definitions = list[tree.Statement]()

        def defined(node: tree.Code) -> Expression | None:
            if not isinstance(node, tree.LocalFunction):
                return None
            parameters, body = self._function(index, node)
            match body:
                case [tree.Return(result)] if len(printed(result)) <= LAMBDA_WIDTH:
                    return tree.Lambda(parameters, result)
            name = self.namespace.claim(node.name)
            definitions.append(tree.Function(name, parameters, tuple(body)))
            return Name(name)

        return definitions, substituted(tree.rewritten(code, defined), self.given)

    def _function(
        self, index: int, function: tree.LocalFunction
    ) -> tuple[tuple[tree.Parameter, ...], list[tree.Statement]]:
        """It assigns to no name that it reads from outside, which Python would take as local."""
        alive, used = self.alive(index), variables_in(function)
        outer = {variable: name for variable, name in alive.items() if variable in used}
        namespace = Namespace({*self.body.reserved, *outer.values()})
        own = {
            variable: namespace.claim(self.wanted.get(variable) or variable.hint or "x")
            for variable in function.parameters
        }
        parameters = tuple(map(tree.Parameter, own.values()))
        return parameters, self.body.inner(function.suite, outer, own)

    def branching(self, index: int, choice: Choice, target: Expression | None) -> Iterator[tree.If]:
        """Each side returns its result, or assigns it to `target`."""
        results = variables_in(self.lines[index].target)
        alive = {v: name for v, name in self.alive(index).items() if v not in results}
        kept = frozenset(variable for variable in alive if self.last_use[variable] > index)

        def side(suite: tree.Suite) -> tree.Body:
            lines = [Line(line.target, line.value) for line in suite.body]
            body = replace(self.body, inputs=alive, kept=kept)
            return tuple(body.statements(lines, suite.result, target))

        condition = substituted(choice.condition, self.given)
        then, otherwise = side(choice.then), side(choice.otherwise)
        if then:
            yield tree.If(condition, then, otherwise)
        elif otherwise:
            yield tree.If(tree.operation("not", condition), otherwise)

    def _name(self, variable: Variable, index: int, line: Line) -> None:
        if variable not in self.last_use:
            self.given[variable] = UNUSED
            return
        wanted = self.wanted.get(variable)
        if wanted and self._is_free(wanted, index):
            self.give(variable, wanted)
        elif (
            wanted
            and line.role is not Role.MOVE
            and wanted not in (*self.input_names, *SHORT_NAMES)
        ):
            self.give(variable, self.namespace.claim(wanted))
        else:
            spare = (
                name
                for name in self._spare_names(variable, line)
                if self._can_lend(name, variable, index)
            )
            hint = identifier(line.hint, "value").lower()
            self.give(variable, next(spare, None) or self.namespace.claim(hint))

    def _spare_names(self, variable: Variable, line: Line) -> Iterator[str]:
        used = [self.given[operand].text for operand in variables_in(line.value)]
        user = self.lines[self.last_use[variable]]
        for heir in filter(self.wanted.__contains__, variables_in(user.target)):
            # It is on the way from one value of a name to its next, or is an early form of one.
            is_alike = self.specs.get(variable, self.specs.get(heir)) == self.specs.get(heir)
            is_all_it_takes = [*reads_values(user.value)] == [variable] or user.loop
            if self.wanted[heir] in used or (is_alike and is_all_it_takes):
                yield self.wanted[heir]
        yield from SHORT_NAMES
        yield from (name for name in used if name not in self.input_names)

    def _can_lend(self, name: str, variable: Variable, index: int) -> bool:
        """Whether it is free, and the author does not need it while the variable lives."""
        later = self.assignments.get(name, ())
        return self._is_free(name, index) and not any(
            index <= n < self.last_use[variable] for n in later
        )

    def _is_free(self, name: str, index: int) -> bool:
        return name not in self.holders or self.last_use.get(self.holders[name], -1) <= index

    def give_free(
        self, variable: Variable, index: int, alike: list[Expression], fallback: str
    ) -> None:
        """The author's name for one of those alike, if that is free."""
        wanted = (self.wanted.get(each) for each in alike if isinstance(each, Variable))
        name = next(filter(None, wanted), fallback)
        is_free = self._is_free(name, index) and name not in self.body.reserved
        if not is_free or name not in self.holders:  # so that no other variable claims it
            claimed = self.namespace.claim(name)
            name = name if is_free else claimed
        self.give(variable, name)

    def give(self, variable: Variable, name: str) -> None:
        self.given[variable], self.holders[name] = Name(name), variable
