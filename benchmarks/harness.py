"""Measures a list of cases: compiles them side by side, and then times them one at a time.

No other process works while one is timed. f32 is timed with TF32 allowed, for
every runner alike, and its error is checked again with TF32 off.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from benchmarks.session import Method, Session
from benchmarks.worker import CONTEXT, Worker, WorkerError
from benchmarks.workloads import Workload

Runner: TypeAlias = Literal["eager", "switch", "torch.compile", "autochunk"]
#: What was measured for a case. It has "ms", or "minimum_bytes" for a refused limit, or "failed".
Figures: TypeAlias = dict[str, Any]
#: These change their model or its library, or hold the interpreter, so they have another process.
_APART: tuple[Runner, ...] = ("torch.compile", "switch")


class ShareOfEager(NamedTuple):
    """A limit relative to eager's measured peak, by default on the case's own model."""

    percent: int
    model: str | None = None

    def __str__(self) -> str:
        return f"{self.percent}% of {f'{self.model} ' if self.model else ''}eager"


@dataclass(frozen=True)
class ShareOfFree:
    """A limit relative to the device's free memory, once every model is on it."""

    percent: float

    def __str__(self) -> str:
        return f"{self.percent:.0f}% of free"


class Case(NamedTuple):
    workload: Workload
    runner: Runner
    #: For torch.compile, its `activation_memory_budget`.
    limit: ShareOfEager | ShareOfFree | str | None = None

    @property
    def label(self) -> str:
        if self.runner == "autochunk":
            return str(self.limit or "unchunked")
        return f"{self.runner}, budget {self.limit}" if self.limit else self.runner

    @property
    def yardstick(self) -> Case | None:
        """The eager case on whose peak the limit depends."""
        if not isinstance(self.limit, ShareOfEager):
            return None
        return Case(self.workload._replace(name=self.limit.model or self.workload.name), "eager")


@dataclass(frozen=True)
class Settings:
    method: Method
    output: Path
    exact: str
    profile: bool
    timeout: float
    #: Whether first calls, which load and choose kernels, are made side by side. That saves
    #: minutes on many small models, but hides what they take from the driver.
    starts_together: bool = False

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        default = "cuda" if torch.cuda.is_available() else "cpu"
        add("--device", choices=["cuda", "cpu"], default=default)
        add("--output", type=Path, default=Path("build/benchmarks"), help="a folder for results")
        add(
            "--exact",
            choices=["all", "last", "none"],
            default="all",
            help="which of a workload's f32 cases are compiled again, to check them with TF32 off",
        )
        add("--profile", action="store_true", help="list the GPU kernels of each AutoChunk case")
        add("--timeout", type=float, default=900, help="the seconds allowed for one step")

    @staticmethod
    def parse(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Settings:
        if options.device == "cuda" and not torch.cuda.is_available():
            parser.error("PyTorch sees no GPU; pass --device cpu")
        if options.profile and options.device == "cpu":
            parser.error("--profile lists GPU kernels; on the CPU use autochunk-run")
        return Settings(
            Method(options.device), options.output, options.exact, options.profile, options.timeout
        )


def _budget(case: Case) -> float:
    return float(str(case.limit or 1))


class Harness:
    def __init__(
        self,
        cases: Iterable[Case],
        settings: Settings,
        on_result: Callable[[Case, dict[Case, Figures]], None],
    ) -> None:
        cases = list(cases)
        self._cases = list(dict.fromkeys([*cases, *(c.yardstick for c in cases if c.yardstick)]))
        self._workloads = list(dict.fromkeys(case.workload for case in self._cases))
        self._settings = settings
        self._on_result = on_result
        self._start = time.monotonic()
        self._workers: dict[tuple[Workload, bool], Worker] = {}
        self._facts: dict[Workload, Figures] = {workload: {} for workload in self._workloads}
        self._results: dict[Case, Figures] = {}

    def run(self) -> dict[Case, Figures]:
        cores = CONTEXT.Semaphore(len(os.sched_getaffinity(0)))
        with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
            needed = [(w, False) for w in self._workloads]
            needed += [(case.workload, True) for case in self._of(*_APART)]
            for workload, is_apart in dict.fromkeys(needed):
                arguments = workload, self._settings.method, Path(scratch), cores
                worker = Worker(self._settings.timeout, Session, *arguments)
                self._workers[workload, is_apart] = stack.enter_context(contextlib.closing(worker))
            self._build_models()
            self._start_together("start_eager", lambda _: ())
            self._measure_pytorch()
            self._compile()
            self._start_together("start_autochunk", lambda w: map(self._limit, self._ours(w)))
            self._measure_compiled()
        self._announce("done")
        return {case: self._results[case] for case in self._cases}

    def _of(self, *runners: Runner) -> list[Case]:
        return [case for case in self._cases if case.runner in runners]

    def _announce(self, text: str) -> None:
        print(f"[{time.monotonic() - self._start:4.0f} s] {text}", file=sys.stderr, flush=True)

    def _record(self, case: Case, method: str, *parameters: Any) -> None:
        worker = self._workers[case.workload, case.runner in _APART]
        figures = self._results.setdefault(case, dict(self._facts[case.workload]))
        try:
            figures |= worker.call(method, *parameters)
        except WorkerError as error:
            figures["failed"] = str(error)
        self._on_result(case, self._results)

    def _side_by_side(self, jobs: Sequence[Callable[[], object]]) -> None:
        """A failure here comes again when the case is measured, and is recorded then."""

        def attempt(job: Callable[[], object]) -> None:
            with contextlib.suppress(WorkerError):
                job()

        pool = ThreadPoolExecutor(max(len(jobs), 1))
        try:
            list(pool.map(attempt, jobs))
        finally:
            pool.shutdown(wait=False)  # On an interrupt, the jobs end as their workers close.

    def _build_models(self) -> None:
        def describe(workload: Workload, worker: Worker) -> None:
            self._facts[workload] |= worker.call("describe")

        self._announce(f"building {len(self._workloads)} workloads")
        self._side_by_side([functools.partial(describe, k[0], w) for k, w in self._workers.items()])

    def _start_together(self, method: str, of: Callable[[Workload], Iterable[object]]) -> None:
        if self._settings.starts_together:
            self._announce("warming up")
            jobs = [
                functools.partial(self._workers[workload, False].call, method, *of(workload))
                for workload in self._workloads
            ]
            self._side_by_side(jobs)

    def _measure_pytorch(self) -> None:
        self._announce("measuring PyTorch")
        rates: dict[str, tuple[float, float]] = {}
        for workload in self._workloads:
            worker, facts = self._workers[workload, False], self._facts[workload]
            with contextlib.suppress(WorkerError):  # Too large for eager: errors stay unknown.
                if workload.dtype not in rates:
                    rates[workload.dtype] = worker.call("rates")
                facts["flops_per_second"], facts["bytes_per_second"] = rates[workload.dtype]
                facts["reference"] = worker.call("compute_reference")
        for case in self._of("eager", "switch"):
            self._record(case, f"measure_{case.runner}")
        for workload in self._workloads:
            with contextlib.suppress(WorkerError):
                self._facts[workload]["free_bytes"] = self._workers[workload, False].call(
                    "free_bytes"
                )

    def _limit(self, case: Case) -> str | int | None:
        if isinstance(case.limit, ShareOfEager) and case.yardstick:
            return int(self._results[case.yardstick]["peak_bytes"] * case.limit.percent // 100)
        if isinstance(case.limit, ShareOfFree):
            return int(self._facts[case.workload].get("free_bytes", 1) * case.limit.percent / 100)
        return None if case.limit is None else str(case.limit)

    def _ours(self, workload: Workload | None = None) -> list[Case]:
        """The AutoChunk cases whose limits are known."""
        return [
            case
            for case in self._of("autochunk")
            if workload in (None, case.workload)
            and (not case.yardstick or "peak_bytes" in self._results[case.yardstick])
        ]

    def _checked_exactly(self, workload: Workload) -> list[Case]:
        if workload.dtype != "f32" or self._settings.method.device != "cuda":
            return []  # There is no TF32 to turn off.
        ours = self._ours(workload)
        return {"all": ours, "last": ours[-1:], "none": []}[self._settings.exact]

    def _compile(self) -> None:
        self._announce("compiling")
        jobs = [
            functools.partial(
                self._workers[case.workload, True].call, "compile_with_torch", _budget(case)
            )
            for case in self._of("torch.compile")
        ]
        for workload in self._workloads:
            requests = [(self._limit(case), True) for case in self._ours(workload)]
            requests += [(self._limit(case), False) for case in self._checked_exactly(workload)]
            jobs.append(
                functools.partial(self._workers[workload, False].call, "compile_limits", requests)
            )
        self._side_by_side(jobs)

    def _measure_compiled(self) -> None:
        self._announce("measuring compiled models")
        for case in self._of("autochunk"):
            if case not in self._ours():
                self._results[case] = {"failed": "eager's peak, and so the limit, is unknown"}
                self._on_result(case, self._results)
                continue
            self._record(case, "measure_autochunk", self._limit(case))
            if case in self._checked_exactly(case.workload) and "ms" in self._results[case]:
                self._record(case, "error_without_tf32", self._limit(case))
        for case in self._of("torch.compile"):
            self._record(case, "measure_torch_compile", _budget(case))
        # Last, because a process launches kernels more slowly once it has been profiled.
        for case in self._ours() if self._settings.profile else ():
            if "ms" in self._results[case]:
                self._record(case, "profile", self._limit(case))
