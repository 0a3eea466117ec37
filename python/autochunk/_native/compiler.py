"""Runs autochunk-compile, and keeps what it builds in a cache on disk."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import platform
import re
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from autochunk import _native
from autochunk._native import cache, host, runtime, sides
from autochunk._native.options import Budget, Target, automatic_limit
from autochunk._native.progress import Progress
from autochunk._native.runtime import Program
from autochunk.errors import AutoChunkError, DamagedModelError, MemoryLimitError
from autochunk.report import Report, read_report

_TOOL = "bin/autochunk-compile"
#: A plan made for this much less free memory than there is now is still used.
_AUTO_TOLERANCE = 0.9
_NO_HOST_LIMIT = "1024TiB"


class Job(NamedTuple):
    """A graph-dialect module, and all else that its plan depends on."""

    text: str
    target: Target
    budget: Budget
    keep_weight_layout: bool
    #: Whether the plan may use the host's memory.
    has_host: bool = False
    #: As `--on-host` takes it.
    on_host: str = ""

    def flags(self) -> list[str]:
        """Those other than the limits and the machine."""
        slowdown = f"--max-slowdown={float(self.budget.max_slowdown)}"
        layout = ["--keep-weight-layout"] * self.keep_weight_layout
        on_host = [f"--on-host={self.on_host}"] * bool(self.on_host)
        return [*self.target.flags(), slowdown, "--no-weights", *layout, *on_host]


def write_page(job: Job, report: Report, title: str, path: Path) -> None:
    """Plans the job again, for the limit that it had then, and for others."""
    limit = report.limit_bytes or job.budget.limit or ""
    flags = [*job.flags(), f"--max-memory={limit}", "--plan-only", f"--html={path.absolute()}"]
    with Progress(title) as progress, _machine_flags(job.target) as machine:
        flags += [*machine, *_host_flags(job, report.host_limit_bytes)]
        _run_compiler(job.text, flags, progress, title)


def build(job: Job, progress: Progress) -> Program:
    """Compiles the module without its weights, unless the cache has it."""
    text, target, budget, *_ = job
    flags = job.flags()
    limits = budget.limit, job.has_host and budget.host_limit
    entry = cache.Entry(json.dumps([text, flags, limits, _machine(target), _toolchain()]))
    free_host = _free_on_host(job)
    is_auto = budget.limit == "auto"
    free = max(automatic_limit(target.device) - budget.reserve, 1) if is_auto else None
    if budget.limit:
        flags.append(f"--max-memory={free or budget.limit}")

    with entry.locked(progress):
        progress.stage("looking in the cache")
        program = _find(entry, target, free, free_host)
        if program is None:
            with host.temporary_folder() as scratch, _machine_flags(target) as machine:
                flags += [*machine, *_host_flags(job, free_host)]
                _run_compiler(text, [*flags, "-o", str(scratch / "model")], progress)
                program = Program(scratch / "model", target.device.index or 0)
            entry.add(f"plan-{free}" if free else "plan", program)
    if free:
        program.report = dataclasses.replace(program.report, limit_bytes=free)
    return program


def _free_on_host(job: Job) -> int | None:
    """What "auto" stands for on the host, if that is its limit."""
    if not job.has_host or job.budget.host_limit != "auto":
        return None
    free, results = automatic_limit(sides.HOST), job.budget.host_reserve
    if results > free:
        raise AutoChunkError(
            f"the results take {results:,} bytes on the host, where only {free:,} are free"
        )
    return free - results


def _host_flags(job: Job, size: int | None) -> list[str]:
    limit = job.budget.host_limit or _NO_HOST_LIMIT
    return [f"--max-host-memory={limit if size is None else size}"] * job.has_host


def _machine(target: Target) -> str | None:
    return runtime.describe_machine(target.device) if target.device.type == "cuda" else None


@contextlib.contextmanager
def _machine_flags(target: Target) -> Iterator[list[str]]:
    if (description := _machine(target)) is None:
        yield []
        return
    with host.temporary_folder() as scratch:
        (scratch / "machine.json").write_text(description)
        yield [f"--machine={scratch / 'machine.json'}"]


def _find(
    entry: cache.Entry, target: Target, free: int | None, free_host: int | None
) -> Program | None:
    for folder in entry.plans():
        with contextlib.suppress(DamagedModelError):
            if _suits(read_report(folder), free, free_host):
                program = Program(folder, target.device.index or 0)
                if program.has_sources():  # The folder may be in the middle of its removal.
                    host.mark_used(folder)
                    return program
    return None


def _suits(report: Report, free: int | None, free_host: int | None) -> bool:
    if free_host is not None and report.host_bytes > free_host:
        return False
    if free is None:
        return True
    is_fastest = report.peak_bytes >= report.unchunked_bytes
    is_near = (report.limit_bytes or 0) >= free * _AUTO_TOLERANCE
    return report.peak_bytes <= free and (is_fastest or is_near)


def _run_compiler(text: str, flags: Sequence[str], progress: Progress, name: str = "model") -> None:
    progress.stage("compiling")
    log = []
    with host.temporary_folder() as scratch:
        source, answer = (
            Path(scratch, re.sub(r"\W", "_", name) + ".mlir"),
            Path(scratch, "answer.json"),
        )
        source.write_text(text, encoding="utf-8")
        command = [str(_native.find(_TOOL)), str(source), "--json", "--json-progress", *flags]
        with (
            answer.open("wb") as stdout,
            subprocess.Popen(
                command,
                stdout=stdout,
                stderr=subprocess.PIPE,
                env=_native.tool_environment(),
                text=True,
                errors="replace",
            ) as compiler,
        ):
            try:
                for line in compiler.stderr or ():
                    try:
                        progress.stage(json.loads(line)["phase"])
                    except (ValueError, LookupError, TypeError):
                        log.append(line)
            except BaseException:
                compiler.terminate()
                raise
        if compiler.returncode == 0:
            return
        try:
            failure = json.loads(answer.read_bytes())
        except ValueError:
            code = compiler.returncode
            cause = signal.Signals(-code).name if code < 0 else f"status {code}"
            status = f"autochunk-compile ended with {cause}"
            raise AutoChunkError(f"{status}:\n{''.join(log)}") from None
    if failure.get("error") == "memory_limit":
        raise MemoryLimitError(
            failure["message"], failure["minimum_bytes"], failure.get("host_bytes")
        )
    raise (ValueError if "option" in failure else AutoChunkError)(failure["message"])


def _toolchain() -> list[str]:
    """All that makes one graph give another program: versions, host compiler and processor."""
    tool = _native.find(_TOOL)
    status = tool.stat()
    return [
        runtime.version(),
        _digest(tool, status.st_mtime_ns),
        _processor(),
        os.environ.get("CXX", ""),
    ]


@functools.cache
def _digest(tool: Path, _modified: int) -> str:
    """Covers the compiler and the headers that its output includes."""
    digest = hashlib.sha256(tool.read_bytes())
    for header in sorted((tool.parent.parent / "include/autochunk/Runtime").glob("**/*.*h")):
        digest.update(header.read_bytes())
    return digest.hexdigest()


@functools.cache
def _processor() -> str:
    with Path("/proc/cpuinfo").open() as lines:
        features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return platform.machine() + features
