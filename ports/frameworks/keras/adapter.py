"""Keras behind the protocol of `frameworks/adapter.py`, which says what each method is for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ports.errors import PortsError
from ports.frameworks.opened import CustomObjects, Opened
from ports.graph.groups import Course, Trial
from ports.graph.signature import FIX_THE_SIZE, Shapes, Signature
from ports.graph.targets import examples_of
from ports.graph.training import Parts, Setup, UnportableError

if TYPE_CHECKING:
    import numpy as np

    from ports.frameworks.construction import Construction
    from ports.frameworks.constructor import Constructor, FindConstructor
    from ports.frameworks.keras.run import Source
    from ports.frameworks.learner import Learner, Teacher
    from ports.frameworks.loaded import LoadedPort, PortFunctions
    from ports.frameworks.onnx import Exporter, Names
    from ports.frameworks.rehearsal import Rehearsal
    from ports.frameworks.replay import Replay
    from ports.frameworks.source import InputSpecs
    from ports.frameworks.writing import Draft, Port
    from ports.graph.core import Graph


class KerasAdapter:
    runs_a_copy = False

    def open_file(self, path: Path, custom_objects: CustomObjects, trust: bool) -> Opened:
        from ports.frameworks.keras import load

        return load.load_file(path, custom_objects, trust)

    def made_weights(self, model: Any) -> list[np.ndarray]:
        return model.get_weights() if model.built else []

    def prepare(self, opened: Opened, weights: Path | None) -> None:
        from ports.frameworks.keras.training import compiled

        opened.first_length = getattr(opened.model, "only_batch_size", None)
        opened.pending_weights = weights or opened.pending_weights
        opened.compiled = opened.compiled or compiled.of_model(opened.model)

    def source(self, opened: Opened, inputs: InputSpecs, closes_axes: bool) -> Source:
        from ports.frameworks.keras import load, precision, run, screening, without_call

        if opened.is_converted and (dtype := precision.unmix(opened.model)):
            opened.mixed_dtype = dtype
            opened.not_compared.append(screening.IN_FLOAT32)
        source = run.Source(opened.model, inputs, closes_axes)
        if opened.is_converted and without_call.lacks_a_call(source):
            part, opened.model = without_call.give_a_call(source), source.model
            opened.not_compared.append(f"the model's `call`: it has none, so `forward` is {part}")
        source.adds_losses = opened.is_trained_on
        source.build()
        if opened.pending_weights:
            if opened.shared:
                load.restore_weights_on_return(opened.model)
            load.load_weights(opened.model, opened.pending_weights)
        return source

    def names_its_sizes(self, model: Any) -> bool:
        """KerasHub's backbones give them the names that the field has for them."""
        return any(
            kind.__name__ == "Backbone" and kind.__module__.startswith("keras_hub.")
            for kind in type(model).__mro__
        )

    def construction(self) -> Construction:
        from ports.frameworks.keras import construction

        return construction

    def read_graph(self, source: Source, attempts: Iterable[Iterator[Shapes]]) -> Graph:
        graph = self._best_graph(source, attempts)
        if graph.signature.unfollowed:
            raise PortsError(graph.signature.unfollowed, FIX_THE_SIZE)
        return graph

    def read_every_path(self, source: Source, attempts: Iterable[Iterator[Shapes]]) -> Graph:
        from ports.frameworks.keras import autograph

        firsts = [[next(series)] for series in attempts]
        return autograph.read_every_path(
            source.model, lambda: self.read_graph(source, map(iter, firsts))
        )

    def add_initializers(
        self, graph: Graph, model: Any, constructor: Constructor | None, find: FindConstructor
    ) -> list[str]:
        return []  # its layers keep them, so they were read with the weights

    def read_signature(self, source: Source, attempts: Iterable[Iterator[Shapes]]) -> Signature:
        return self._best_graph(source, attempts).signature

    def _best_graph(self, source: Source, attempts: Iterable[Iterator[Shapes]]) -> Graph:
        from ports.frameworks.keras import read

        for series in attempts:  # a branch may hold at the first size only
            graph = read.read(source, next(series))
            if not graph.signature.unfollowed:
                break
        return graph

    def has_own_code(self, source: Source) -> bool:
        from ports.frameworks.keras import rehearsal

        return rehearsal.has_own_code(source)

    def rehearsal(self, source: Source) -> Rehearsal:
        from ports.frameworks.keras import rehearsal

        return rehearsal.of_source(source)

    def replaying(self, replay: Replay) -> AbstractContextManager[None]:
        from ports.frameworks.keras.replay import replaying

        return replaying(replay)

    def exporters(
        self, source: Source, graph: Graph, names: Names, example: list[np.ndarray], opset: int
    ) -> Iterator[Exporter]:
        from ports.frameworks.keras import export

        return export.exporters(source, graph, names, example, opset)

    def check_parts(self, opened: Opened, parts: Parts) -> None:
        if parts.has_torch_parts:
            raise PortsError(
                "A Keras model brings its own optimizer and loss: compile it, and save it."
            )
        if parts.class_weight and not opened.compiled:
            raise PortsError("--class-weight needs a compiled model, and this one is not.")
        if parts.callbacks and not opened.compiled:
            raise PortsError("--callbacks needs a compiled model, and this one is not.")

    def add_own_step(self, opened: Opened, source: Source, graph: Graph, parts: Parts) -> None:
        from ports.frameworks.keras import state
        from ports.frameworks.keras.training import read_step

        if opened.compiled and state.own_methods(opened.model):
            read_step.add_step(source, graph, opened.compiled, examples_of(parts.targets))

    def has_setup(self, opened: Opened, parts: Parts) -> bool:
        from ports.frameworks.keras import precision

        if opened.compiled and precision.float_type(opened.model) != "float32":
            raise UnportableError("it trains in float64, and only float32 is supported")
        return opened.compiled is not None

    def read_setup(
        self, opened: Opened, source: Source, graph: Graph, inputs: list[np.ndarray], parts: Parts
    ) -> AbstractContextManager[Teacher]:
        from ports.frameworks.keras.training import teacher

        return teacher.teaching(opened, source, graph, inputs, parts)

    def missing_parts(self, parts: Parts) -> Iterator[str]:
        if not parts.class_weight:
            yield "class weights (pass --class-weight)"
        if parts.callbacks is None:
            yield "callbacks, such as ReduceLROnPlateau (pass --callbacks)"

    def draft_port(self, graphs: list[Graph], keep_layout: bool) -> Draft:
        from ports.frameworks.keras import write

        return write.drafted(graphs, keep_layout)

    def write_port(self, draft: Draft, folder: Path) -> Port:
        from ports.frameworks.keras import write

        return write.write(draft, folder)

    def write_setup(self, setup: Setup, port: Port, folder: Path) -> None:
        from ports.frameworks.keras.training import write_training

        write_training.write_training(setup, port, folder)

    def port_functions(self) -> PortFunctions:
        from ports.frameworks.keras import port

        return port

    def load_port_in(self, folder: Path, dtype: str) -> LoadedPort:
        from ports.frameworks.keras.port import load_in

        return load_in(folder, dtype)

    def generated(
        self, port: LoadedPort, inputs: dict[str, np.ndarray], count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        from ports.frameworks.keras.port import generated

        return generated(port, inputs, count)

    def courses(self, port: LoadedPort, trials: dict[int, Trial]) -> dict[int, Course]:
        from ports.frameworks.keras.training.port_training import courses

        return courses(port, trials)

    def port_rehearsal(self, port: LoadedPort) -> Rehearsal:
        from ports.frameworks.keras import rehearsal

        return rehearsal.of_port(port)

    def port_learner(self, port: LoadedPort) -> Learner[str]:
        from ports.frameworks.keras.training import port_training

        return port_training.learner_of(port)
