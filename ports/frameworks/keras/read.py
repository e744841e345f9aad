"""From a live model to its graph, with notes on what the graph lacks in training."""

import functools
from collections.abc import Collection, Hashable
from contextlib import suppress
from typing import Any

from ports.errors import ModelError, PortsError, explained
from ports.frameworks.keras import added_losses, layers
from ports.frameworks.keras.assignments import assigned, influential
from ports.frameworks.keras.modes import differing_layers, has_draws
from ports.frameworks.keras.open_sizes import LIBRARIES, Watcher
from ports.frameworks.keras.owners import owned_ops
from ports.frameworks.keras.reader import ASSIGNMENTS, Reader
from ports.frameworks.keras.run import Source
from ports.frameworks.keras.seeds import note_shared_seeds
from ports.frameworks.keras.trace import Trace, Tracer
from ports.frameworks.keras.weights import Weights
from ports.frameworks.raising import is_deliberate
from ports.frameworks.training_noise import add_training_noise
from ports.graph.core import Graph, Node, Note, Origin, Unsupported, Value, Weight, signature_taking
from ports.graph.signature import Shapes
from ports.graph.text import plain_input
from ports.report.causes import Cause


def read(source: Source, shapes: Shapes | None = None) -> Graph:
    """`shapes` are those of likely inputs, and decide which way a branch on a size goes."""
    shapes = shapes or _any_shapes(source)
    tracer = Tracer(source.model)
    try:
        inference = tracer.trace(source.call, source.inputs, False, Watcher(shapes))
    except ModelError as error:
        origin = tracer.open[-1].origin if tracer.open else Origin(source.model.name, "model", 0)
        refusal = PortsError(
            f"{origin.name} ({origin.kind}) cannot be traced: {error}",
            "A layer that branches on values, or leaves TensorFlow, needs ports.register.",
        )
        refusal.origin = origin
        raise refusal from error
    try:
        training = tracer.trace(source.call, source.inputs, True, Watcher(shapes))
    except ModelError:
        training, differing = inference, [call.origin for call in tracer.open[-1:]]
    else:
        differing = differing_layers(inference, training)

    def raises(in_training: bool, flipped: int) -> bool:
        watcher = Watcher(shapes, flipped)
        try:
            tracer.trace(source.call, source.inputs, in_training, watcher)
        except ModelError as error:
            at_once = len(watcher.decisions) == flipped + 1
            return at_once and is_deliberate(error.__cause__ or error, LIBRARIES)
        return False

    # The training trace cannot stand for both if inference alone branches on a size.
    shared = {decision.place for decision in training.decisions}
    own = (n for n, decision in enumerate(inference.decisions) if decision.place not in shared)
    if not differing and not all(raises(False, number) for number in own):
        differing = [Origin(source.model.name, "model", 0)]

    weights = Weights(source)
    has_plain_losses = added_losses.can_be_read(inference, training, tracer.operations)

    def read_trace(trace: Trace) -> Reader:
        reader = Reader(source, weights, trace)
        reader.trains = {call.key for call in training.calls if call.training}
        reader.always_trains = {call.key for call in inference.calls if call.training}
        reader.adds_losses = source.adds_losses and has_plain_losses
        reader.read(functools.partial(raises, trace is not inference), shapes)
        return reader

    # The training trace also has the dropout that stands under `if training:`.
    reader = read_trace(inference if differing else training)
    graph = reader.graph
    if differing and training is not inference and has_draws(training):
        with suppress(PortsError):  # the notes then say what is lost
            differing = [] if add_training_noise(graph, read_trace(training).graph) else differing
    graph.signature.traced_at = shapes
    _refuse_writes(inference, weights, graph, reader.updates.keys())

    fix = "Add that to the port by hand."
    for origin in differing:
        message = "It computes something else in training; the port always does as in inference."
        graph.notes.append(Note(Cause.TRAINING_BRANCH, origin.name, message, fix))
    for call in training.calls:
        is_norm = call.whole and call.whole.kind == "BatchNormalization"
        if is_norm and call.key in training.stepwise and call.training and call.layer.trainable:
            message = "In training Keras normalises each step by itself; the port pools the steps."
            graph.notes.append(Note(Cause.TRAINING_BRANCH, call.origin.name, message, fix))
    graph.notes += added_losses.notes(training)
    note_shared_seeds(graph, training)
    used = set(graph.weights())
    for weight, name in weights.layer_names.items():
        if weight.trainable and weight not in used:
            message = "It has weights that no output depends on, which the port leaves out."
            graph.notes.append(
                Note(Cause.UNUSED_WEIGHTS, name, message, "None is needed for inference.")
            )
    graph.notes += weights.notes
    return graph


def _any_shapes(source: Source) -> Shapes:
    return [(2, *(size or 32 for size in value.shape[1:])) for value in source.inputs]


def _refuse_writes(
    inference: Trace, weights: Weights, graph: Graph, state: Collection[Weight]
) -> None:
    """Unless they were read as state, or nothing depends on the variable, as on a metric."""
    captured = {inner.name: outer for outer, inner in inference.graph.captures}
    used = set(graph.weights())
    for op, call in owned_ops(inference, inference.graph):
        for handle in assigned(op) if call and not call.whole else ():
            weight = weights.by_handle.get(id(captured.get(handle.name)))
            if weight in state and op.type in ASSIGNMENTS:
                continue
            if call and (weight in used or handle.name in influential(inference)):
                problem = Unsupported("it assigns to a variable in inference, and so keeps state")
                graph.nodes.append(Node(problem, (), (), call.origin))
                name = weight.locations[0].name if weight else f"a variable of {call.origin.name}"
                graph.signature.unread_state.append(name)


def read_layers(source: Source) -> Graph:
    """For a model that cannot be traced: its stock layers with weights, as they run."""
    graph = Graph(source.name, source.inputs, signature=signature_taking(source.inputs))
    calls: dict[Hashable, None] = {}
    ones = [
        plain_input(shape, v.dtype)
        for shape, v in zip(_any_shapes(source), source.inputs, strict=True)
    ]
    with explained("Keras cannot run the model"):
        source.run(ones, lambda key, results: calls.setdefault(key[0]))
    by_id: dict[Hashable, Any] = {id(layer): layer for layer in layers.operations(source.model)}
    last = source.inputs
    for layer in filter(None, map(by_id.get, calls)):
        stock = layers.is_layer(layer) and layers.stock_class(layer) and layers.own_weights(layer)
        if stock and (shape := (layer.get_build_config() or {}).get("input_shape")):
            alone = Source(source.keras.Sequential([layer]), [Value((None, *shape[1:]))], False)
            alone.build()
            part = read(alone)
            (x,) = part.inputs
            x.node = Node(
                Unsupported("it cannot be traced"), tuple(last), (x,), part.nodes[0].origin
            )
            graph.nodes += [x.node, *part.nodes]
            last = graph.outputs = part.outputs
    return graph
