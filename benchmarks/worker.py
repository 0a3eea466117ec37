"""Runs a `Session` in a process of its own, so that a crash or a hang costs one case."""

import multiprocessing
import os
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

# Importing these takes seconds, and leaves CUDA untouched.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["benchmarks.session", "torchvision"])


class WorkerError(Exception):
    """A request failed. The message is fit for a row of a table."""


def _serve(pipe: Connection, factory: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    os.environ["AUTOCHUNK_QUIET"] = "1"
    session = factory(*arguments)
    while request := pipe.recv():
        method, *parameters = request
        try:
            answer = True, getattr(session, method)(*parameters)
        except Exception as error:
            traceback.print_exc(limit=-3)
            answer = False, f"{type(error).__name__}: {str(error).strip()[:500]}"
        try:
            session.release_memory()
        except RuntimeError:  # A fault on the GPU spoils the whole process.
            pipe.send((*answer, False))
            return
        pipe.send((*answer, True))


class Worker:
    def __init__(self, timeout: float, factory: Callable[..., Any], *arguments: Any) -> None:
        self._timeout = timeout
        self._recipe = factory, arguments
        self._restarts = 1
        self._start()

    def _start(self) -> None:
        self._pipe, theirs = CONTEXT.Pipe()
        self._process = CONTEXT.Process(target=_serve, args=(theirs, *self._recipe))
        self._process.start()
        theirs.close()

    def call(self, method: str, *parameters: Any) -> Any:
        if self._pipe.closed:
            if not self._restarts:
                raise WorkerError("skipped, as this workload's process has died twice")
            self._restarts -= 1
            self._start()
        try:
            self._pipe.send((method, *parameters))
            if not self._pipe.poll(self._timeout):
                self.close()
                raise WorkerError(f"no answer within {self._timeout:.0f} s")
            succeeded, answer, is_healthy = self._pipe.recv()
        except (EOFError, OSError):
            self.close()
            raise WorkerError(f"the process died with status {self._process.exitcode}") from None
        if not is_healthy:
            self.close()
        if not succeeded:
            raise WorkerError(answer)
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()
