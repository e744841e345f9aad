"""PyTorch behind the protocol of `frameworks/adapter.py`, which says what each method is for."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from ports.errors import PortsError
from ports.frameworks.opened import CustomObjects, Opened
from ports.graph.signature import Shapes, Signature
from ports.graph.training import Parts, Setup

if TYPE_CHECKING:
    import numpy as np
    from torch import nn

    from ports.frameworks.construction import Construction
    from ports.frameworks.constructor import Constructor, FindConstructor
    from ports.frameworks.evaluator import Evaluator
    from ports.frameworks.learner import Learner, Teacher
    from ports.frameworks.loaded import LoadedPort, PortFunctions
    from ports.frameworks.onnx import Exporter, Names
    from ports.frameworks.rehearsal import Rehearsal
    from ports.frameworks.replay import Replay
    from ports.frameworks.source import InputSpecs
    from ports.frameworks.torch.run import Source
    from ports.frameworks.writing import Draft, Port
    from ports.graph.core import Graph


class TorchAdapter:
    runs_a_copy = True

    def open_file(self, path: Path, custom_objects: CustomObjects, trust: bool) -> Opened:
        from ports.frameworks.torch import load

        return Opened(load.load_module(path, trust))

    def open_checkpoint(self, name: str, trust: bool) -> Opened:
        from ports.frameworks.torch.huggingface import hub

        return Opened(hub.load(name, trust))

    def own_example(self, model: nn.Module) -> dict[str, np.ndarray] | None:
        from ports.frameworks.torch import huggingface
        from ports.frameworks.torch.huggingface.examples import example_for

        return example_for(model) if huggingface.is_pretrained(model) else None

    def takes_keywords(self, model: nn.Module) -> bool:
        from ports.frameworks.torch import huggingface

        return huggingface.is_pretrained(model)

    def own_constructor(self, model: nn.Module) -> Constructor | None:
        from ports.frameworks.torch import huggingface

        if not huggingface.is_pretrained(model):
            return None
        from ports.frameworks.torch.huggingface.configuration import constructor_of

        return constructor_of(model)

    def made_weights(self, model: nn.Module) -> list[np.ndarray]:
        from ports.frameworks.torch import load

        return load.made_parameters(model)

    def prepare(self, opened: Opened, weights: Path | None) -> None:
        from ports.frameworks.torch import load

        opened.model = load.unwrapped(opened.model)
        if weights:
            if opened.shared:
                opened.model = copy.deepcopy(opened.model)
            load.load_weights(opened.model, weights, opened.trust)

    def source(self, opened: Opened, inputs: InputSpecs, closes_axes: bool) -> Source:
        from ports.frameworks.torch import huggingface, run

        if huggingface.pretrained_parts(opened.model):
            from ports.frameworks.torch.huggingface import source

            return source.Source(opened.model, inputs)
        return run.Source(opened.model, inputs)

    def construction(self) -> Construction:
        from ports.frameworks.torch import construction

        return construction

    def read_graph(self, source: Source, attempts: Iterable[Iterator[Shapes]]) -> Graph:
        from ports.frameworks.torch import read, spectral_norm

        graph = read.read(source, attempts, follows_loops=False)
        return spectral_norm.with_spectral_norms(graph, source.model)

    def read_every_path(self, source: Source, attempts: Iterable[Iterator[Shapes]]) -> Graph:
        from ports.frameworks.torch import paths, spectral_norm

        graph = paths.read_every_path(source, attempts)
        graph.half_precision = source.half_precision
        return spectral_norm.with_spectral_norms(graph, source.model)

    def add_initializers(
        self, graph: Graph, model: nn.Module, constructor: Constructor | None, find: FindConstructor
    ) -> list[str]:
        from ports.frameworks.torch import read_initializers

        return read_initializers.add_initializers(graph, model, constructor, find)

    def read_signature(self, source: Source, attempts: Iterable[Iterator[Shapes]]) -> Signature:
        from ports.frameworks.torch import read

        return read.read_signature(source, attempts)

    def has_own_code(self, source: Source) -> bool:
        from ports.frameworks.torch import rehearsal

        return rehearsal.has_own_code(source)

    def rehearsal(self, source: Source) -> Rehearsal:
        from ports.frameworks.torch import rehearsal

        return rehearsal.of_source(source)

    def replaying(self, replay: Replay) -> AbstractContextManager[None]:
        from ports.frameworks.torch.replay import replaying

        return replaying(replay)

    def exporters(
        self, source: Source, graph: Graph, names: Names, example: list[np.ndarray], opset: int
    ) -> Iterator[Exporter]:
        from ports.frameworks.torch import export

        return export.exporters(source, graph, names, example, opset)

    def check_parts(self, opened: Opened, parts: Parts) -> None:
        from ports.frameworks.torch.training import lightning

        if parts.callbacks:
            raise PortsError("--callbacks takes Keras's, for a Keras model.")
        has_optimizer = parts.optimizer or lightning.brings_setup(opened.model)
        if (parts.scheduler or parts.clip or parts.optimizer_state) and not has_optimizer:
            raise PortsError("--scheduler, --clip and --optimizer-state need --optimizer.")
        if parts.class_weight:
            raise PortsError("A PyTorch setup has its class weights in the loss.")

    def add_own_step(self, opened: Opened, source: Source, graph: Graph, parts: Parts) -> None:
        """A module's step is read with its setup."""

    def has_setup(self, opened: Opened, parts: Parts) -> bool:
        from ports.frameworks.torch.training import lightning

        return bool(parts.optimizer or parts.loss) or lightning.brings_setup(opened.model)

    def read_setup(
        self, opened: Opened, source: Source, graph: Graph, inputs: list[np.ndarray], parts: Parts
    ) -> AbstractContextManager[Teacher]:
        from ports.frameworks.torch.training import teacher

        return teacher.teaching(opened, source, graph, inputs, parts)

    def missing_parts(self, parts: Parts) -> Iterator[str]:
        if isinstance(parts.optimizer, str) and not parts.optimizer_state:
            yield "the optimizer's state (pass --optimizer-state)"
        if not parts.clip:
            yield "clipping in the loop (pass --clip)"
        if not parts.scheduler:
            yield "a scheduler (pass --scheduler)"
        elif parts.steps_per_epoch == 1:
            yield "when the scheduler steps: here after every batch (else pass --steps-per-epoch)"

    def draft_port(self, graphs: list[Graph], keep_layout: bool) -> Draft:
        from ports.frameworks.torch import write

        return write.drafted(graphs, keep_layout)

    def write_port(self, draft: Draft, folder: Path) -> Port:
        from ports.frameworks.torch import write

        return write.write(draft, folder)

    def write_setup(self, setup: Setup, port: Port, folder: Path) -> None:
        from ports.frameworks.torch.training import write_training

        write_training.write_training(setup, port, folder)

    def port_functions(self) -> PortFunctions:
        from ports.frameworks.torch import port

        return port

    def port_rehearsal(self, port: LoadedPort) -> Rehearsal:
        from ports.frameworks.torch import rehearsal

        return rehearsal.of_port(port)

    def port_learner(self, port: LoadedPort) -> Learner[str]:
        from ports.frameworks.torch.training import port_training

        return port_training.PortLearner(port)

    def port_evaluator(self, port: LoadedPort) -> Evaluator:
        from ports.frameworks.torch.training import port_evaluator

        return port_evaluator.PortEvaluator(port)
