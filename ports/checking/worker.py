"""Running a written port, as a user would: from its files, in a process that knows nothing else."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

from ports.checking.written_port import WrittenPort
from ports.errors import Defect, MismatchError, ModelError, PortsError
from ports.framework import Framework
from ports.frameworks.adapter import ADAPTERS
from ports.frameworks.host import RECURSION_LIMIT
from ports.frameworks.process import prepare, use_onednn, without_extras
from ports.frameworks.replay import Replay

Arguments = TypeVarTuple("Arguments")
Answer = TypeVar("Answer")


class PortRaisedError(MismatchError):
    """The written code raised."""


@dataclass(frozen=True)
class Request:
    folder: Path
    method: Callable[..., object]  # of `WrittenPort`
    arguments: tuple[object, ...]
    replay: Replay | None = None


@dataclass
class Runner:
    """The port works while the caller goes on. It answers in the order of the questions."""

    send: Callable[[Request], Future[Any]]
    folder: Path = Path()
    replay: Replay | None = None  # from which the port is to take its random numbers

    def load(self, folder: Path) -> None:
        """Does not wait. If the port cannot be loaded, the next answer says so."""
        self.folder = folder
        self.ask(WrittenPort.load)

    def ask(
        self, method: Callable[[WrittenPort, *Arguments], Answer], *arguments: *Arguments
    ) -> Future[Answer]:
        return self.send(Request(self.folder, method, arguments, self.replay))


@dataclass
class Server:
    framework: Framework
    port: WrittenPort | None = None

    def answer(self, request: Request) -> object:
        try:
            if self.port is None or request.method is WrittenPort.load:
                self.port = None  # which it stays if this raises
                self.port = WrittenPort(self.framework, request.folder)
            adapter = ADAPTERS[self.framework]
            with adapter.replaying(request.replay) if request.replay else nullcontext():
                return request.method(self.port, *request.arguments)
        except ModelError as error:
            raise PortRaisedError(f"The port does not run: {error}") from error


@contextmanager
def process(framework: Framework) -> Iterator[Runner]:
    """Starts at once, so that the framework is imported while the source is read."""
    root = str(Path(__file__).parents[2])
    start = f"import sys; sys.path.insert(0, {root!r}); from {__name__} import serve; serve()"
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", start, framework],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    )
    requests, replies = child.stdin, child.stdout
    assert requests and replies

    def exchange(request: Request) -> object:
        with suppress(BrokenPipeError):  # the missing reply says why
            pickle.dump(request, requests, pickle.HIGHEST_PROTOCOL)
            requests.flush()
        try:
            reply = pickle.load(replies)
        except (EOFError, pickle.UnpicklingError):
            raise PortsError(
                f"The process that checks the port ended with status {child.wait()}, so nothing "
                "was written. It may have run out of memory."
            ) from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    messenger = ThreadPoolExecutor(1)  # so that neither process waits for the other to read
    try:
        yield Runner(lambda request: messenger.submit(exchange, request))
    finally:
        child.kill()
        messenger.shutdown(cancel_futures=True)
        with suppress(BrokenPipeError):
            child.communicate()


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a registered port may print
    prepare()
    use_onednn(False)
    sys.setrecursionlimit(RECURSION_LIMIT)
    server = Server(Framework(sys.argv[1]))
    with without_extras():
        ADAPTERS[server.framework].port_functions()
    while True:
        request = pickle.load(sys.stdin.buffer)
        try:
            reply = server.answer(request)
        except (PortsError, OSError) as error:
            reply = error
        except (Exception, Defect) as error:  # to be raised in the caller's process
            reply = RuntimeError(
                f"ports failed in {request.method.__name__}: {error.__cause__ or error!r}"
            )
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
