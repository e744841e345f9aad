"""From an opened model to the graph that a port is written from."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ports import sources
from ports.checking import effects
from ports.checking.state import add_starts
from ports.conversion.generation import GenerationError, refuse_stale_caches
from ports.conversion.refusal import refuse_unsupported, way_out
from ports.errors import PortsError
from ports.frameworks.adapter import ADAPTERS
from ports.frameworks.source import Generating, Source
from ports.graph.core import Graph
from ports.graph.signature import FIX_THE_SIZE
from ports.graph.training import Parts, UnportableError
from ports.ops.idioms import recognise_idioms
from ports.ops.registered import Registered
from ports.sources.constructor import Constructor, add_initializers, add_settings, constructor_of
from ports.sources.first_axis import fix_first_axes, has_unlike_first_axes, only_lengths
from ports.sources.given import Given
from ports.sources.open_lengths import at_the_examples_lengths
from ports.sources.reading import graph_of


@dataclass
class Reading:
    source: Source
    given: Given
    graph: Graph
    constructor: Constructor | None
    is_trained_on: bool = False


def read(
    opened: sources.Opened, given: Given, generates: bool = False, parts: Parts | None = None
) -> Reading:
    """With `generates`, a language model is read with a cache, or raises `GenerationError`.

    With `parts`, the model's own training step is read too.
    """
    opened.is_converted, opened.is_trained_on = True, opened.compiled is not None
    source = sources.source_of(opened, given)
    if generates and isinstance(source, Generating):
        try:
            if decoding := source.find_decoding():
                source.decoding = decoding
                reading = _read(opened, source, given)
                reading.graph.decoding = decoding
                refuse_stale_caches(reading.graph)
                return reading
        except PortsError as error:
            raise GenerationError(" ".join(error.args[:2])) from error
    return _read(opened, source, given, parts)


def _read(
    opened: sources.Opened, source: Source, given: Given, parts: Parts | None = None
) -> Reading:
    with (
        effects.stateless(source, given, carries=True),
        _offering_one_length(opened, source, given),
    ):
        try:
            graph = _graph_at_any_or_one_length(source, given, opened)
        except PortsError as error:
            if error.origin:
                error.args += tuple(way_out(opened, source, given, [error.origin]))
            raise
        refuse_unsupported(graph, opened, source, given)
        effects.refuse_rare_updates(graph.signature)
    graph.not_compared += (
        f"other inputs of {node.origin.name} than those tried: it has a registered port, so its "
        "own code was not read"
        for node in graph.all_nodes()
        if isinstance(node.op, Registered)
    )
    if parts and not graph.states:
        try:
            ADAPTERS[source.framework].add_own_step(opened, source, graph, parts)
        except UnportableError as error:
            opened.step_failure = str(error)
    constructor = constructor_of(opened)
    complete(graph, source, opened, constructor)
    return Reading(source, given, graph, constructor, opened.is_trained_on)


@contextmanager
def _offering_one_length(opened: sources.Opened, source: Source, given: Given) -> Iterator[None]:
    """Where a length that we opened is refused, say how to fix it, if that helps."""
    try:
        yield
    except PortsError as error:
        is_ours = getattr(source, "takes_a_dict", False)
        if not (shapes := is_ours and at_the_examples_lengths(source, given)):
            raise
        error.args = tuple(line for line in error.args if line != FIX_THE_SIZE)
        with suppress(PortsError):
            read(opened, Given(shapes, given.arrays))
            flags = " ".join(f"--input-shape {shape}" for shape in shapes)
            error.args += (f"It can be read at fixed lengths, such as the example's: {flags}",)
        raise


def _graph_at_any_or_one_length(source: Source, given: Given, opened: sources.Opened) -> Graph:
    lengths = [opened.first_length] * len(source.inputs) if opened.first_length else None
    if not lengths and has_unlike_first_axes(source, given):
        lengths = only_lengths(source, given)
    if not lengths:
        try:
            return graph_with_state(source, given)
        except PortsError:
            lengths = only_lengths(source, given)
            if not lengths:
                raise
    fix_first_axes(source, lengths)
    opened.not_compared.append(
        f"other lengths of the first axis than {lengths[0]}: the source takes no other batch, "
        "so the port is for that length only"
    )
    return graph_with_state(source, given)


def graph_with_state(source: Source, given: Given) -> Graph:
    """A trace also shows state that our calls left as it was, such as one with a rare update."""
    graph = graph_of(source, given, every_path=True)
    while graph.signature.unread_state:
        carriable = effects.rehearsal_of(source).held().keys() - source.state
        more = [name for name in dict.fromkeys(graph.signature.unread_state) if name in carriable]
        if not more:
            break
        source.state = [*source.state, *more]
        graph = graph_of(source, given, every_path=True)
    return graph


def complete(
    graph: Graph, source: Source, opened: sources.Opened, constructor: Constructor | None
) -> None:
    """Add what a trace does not show, and a reader of the port will want."""
    opened.not_compared += add_initializers(graph, opened.model, constructor)
    if constructor and constructor.shows_functions:
        constructor.framework.add_function_scopes(graph, opened.model)
    add_starts(graph, source)
    recognise_idioms(graph)
    add_settings(graph, opened.model, constructor)
    graph.model_call.settings = {}  # until they are known to hold in the port
