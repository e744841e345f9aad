"""All that `sources/`, `checking/` and `conversion/` ask of Keras or PyTorch.

Each method imports only what it needs, when it is called. So writing a port does not import the
framework that it is written in, and a command pays only for what it uses.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ports.framework import Framework
from ports.frameworks.keras.adapter import KerasAdapter
from ports.frameworks.opened import keras_version
from ports.frameworks.torch.adapter import TorchAdapter

if TYPE_CHECKING:
    import numpy as np

    from ports.frameworks.construction import Construction
    from ports.frameworks.constructor import Constructor, FindConstructor
    from ports.frameworks.learner import Learner, Teacher
    from ports.frameworks.loaded import LoadedPort, PortFunctions
    from ports.frameworks.onnx import Exporter, Names
    from ports.frameworks.opened import CustomObjects, Opened
    from ports.frameworks.rehearsal import Rehearsal
    from ports.frameworks.replay import Replay
    from ports.frameworks.source import InputSpecs, Source
    from ports.frameworks.writing import Draft, Port
    from ports.graph.core import Graph
    from ports.graph.signature import Shapes, Signature
    from ports.graph.training import Parts, Setup

OwnSource = TypeVar("OwnSource", bound="Source")  # the framework's own class of it


class Adapter(Protocol[OwnSource]):
    runs_a_copy: bool  # of the user's model, so that our calls cannot change theirs

    # Opening a model

    def open_file(self, path: Path, custom_objects: CustomObjects, trust: bool) -> Opened: ...

    def made_weights(self, model: Any) -> list[np.ndarray]:
        """Those that a new model has before it is called."""

    def prepare(self, opened: Opened, weights: Path | None) -> None:
        """Finish opening it. `weights` is a file to load in place of its own."""

    def source(self, opened: Opened, inputs: InputSpecs, closes_axes: bool) -> OwnSource:
        """With `closes_axes`, `inputs` fix the sizes of axes that the model declares open."""

    def construction(self) -> Construction:
        """How its models are made, and made again."""

    # Reading it. Each attempt is a series of shapes to trace at, best first.

    def read_graph(self, source: OwnSource, attempts: Iterable[Iterator[Shapes]]) -> Graph: ...

    def read_every_path(self, source: OwnSource, attempts: Iterable[Iterator[Shapes]]) -> Graph:
        """With both sides of its branches, as a port needs, at the cost of more traces."""

    def add_initializers(
        self, graph: Graph, model: Any, constructor: Constructor | None, find: FindConstructor
    ) -> list[str]:
        """Those that reading did not give. `find` is for parts of the model. Gives assumptions."""

    def read_signature(self, source: OwnSource, attempts: Iterable[Iterator[Shapes]]) -> Signature:
        """Also for a model whose ops cannot be read."""

    def has_own_code(self, source: OwnSource) -> bool:
        """Whether calling it runs code of the user's, which may have effects."""

    def rehearsal(self, source: OwnSource) -> Rehearsal: ...

    def replaying(self, replay: Replay) -> AbstractContextManager[None]:
        """Meanwhile its models, sources and ports alike, draw the replay's numbers."""

    def exporters(
        self, source: OwnSource, graph: Graph, names: Names, example: list[np.ndarray], opset: int
    ) -> Iterator[Exporter]:
        """The ways to write it as ONNX, best first."""

    # Reading its training setup

    def check_parts(self, opened: Opened, parts: Parts) -> None:
        """Refuse parts that are for the other framework, or that make only half a setup."""

    def add_own_step(self, opened: Opened, source: Any, graph: Graph, parts: Parts) -> None:
        """Set `graph.step`, where the port's modules are to serve one. Raises `UnportableError`."""

    def has_setup(self, opened: Opened, parts: Parts) -> bool:
        """Raises `UnportableError` where the model trains by methods of its own."""

    def read_setup(
        self,
        opened: Opened,
        source: OwnSource,
        graph: Graph,
        inputs: list[np.ndarray],
        parts: Parts,
    ) -> AbstractContextManager[Teacher]:
        """Meanwhile the source can take steps. It then ends as it began."""

    def missing_parts(self, parts: Parts) -> Iterator[str]:
        """What a training script may have had that neither the file nor `parts` hold."""

    # Writing a port in this framework

    def draft_port(self, graphs: list[Graph], keep_layout: bool) -> Draft:
        """One piece of code for the source and its variants. Or else `UnfollowedError`."""

    def write_port(self, draft: Draft, folder: Path) -> Port: ...

    def write_setup(self, setup: Setup, port: Port, folder: Path) -> None: ...

    # Running that port, in the worker's process

    def port_functions(self) -> PortFunctions: ...

    def port_rehearsal(self, port: LoadedPort) -> Rehearsal: ...

    def port_learner(self, port: LoadedPort) -> Learner[str]:
        """It takes the steps of the port's `training.py`."""


# Only the one knows the models of `transformers`, and only the other's ports generate.
TORCH, KERAS = TorchAdapter(), KerasAdapter()
# Any, since a source only ever goes back to the adapter of its own framework.
ADAPTERS: dict[Framework, Adapter[Any]] = {
    Framework.KERAS: KERAS,
    Framework.TORCH: TORCH,
}


def as_model(item: Any) -> Any:
    """A plain `tf.Module` as a Keras model, and anything else as it is."""
    tf = sys.modules.get("tensorflow")
    if tf and isinstance(item, tf.Module) and not keras_version(item):
        from ports.frameworks.keras import tf_module

        return tf_module.of_live(item)
    return item
