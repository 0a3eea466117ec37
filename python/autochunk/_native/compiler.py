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
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from autochunk import _native
from autochunk._native import cache, host, runtime
from autochunk._native.options import Budget, Target, automatic_limit
from autochunk._native.progress import Progress
from autochunk._native.runtime import Program
from autochunk.errors import AutoChunkError, DamagedModelError, MemoryLimitError
from autochunk.report import Report, read_report

_TOOL = "bin/autochunk-compile"
#: A plan made for this much less free memory than there is now is still used.
_AUTO_TOLERANCE = 0.9


class Job(NamedTuple):
    """A graph-dialect module, and all else that its plan depends on."""

    text: str
    target: Target
    budget: Budget
    keep_weight_layout: bool

    def flags(self) -> list[str]:
        """Those other than the limit."""
        slowdown = f"--max-slowdown={float(self.budget.max_slowdown)}"
        layout = ["--keep-weight-layout"] * self.keep_weight_layout
        return [*self.target.flags(), slowdown, "--no-weights", *layout]


def write_page(job: Job, report: Report, title: str, path: Path) -> None:
    """Plans the job again, for the limit that it had then, and for others."""
    limit = report.limit_bytes or job.budget.limit or ""
    flags = [*job.flags(), f"--max-memory={limit}", "--plan-only", f"--html={path.absolute()}"]
    with Progress(title) as progress:
        _run_compiler(job.text, flags, progress, title)


def build(job: Job, progress: Progress) -> tuple[Program, Report]:
    """Compiles the module without its weights, unless the cache has it."""
    text, target, budget, _ = job
    flags = job.flags()
    entry = cache.Entry(json.dumps([text, flags, budget.limit, _toolchain()]))
    is_auto = budget.limit == "auto"
    free = max(automatic_limit(target.device) - budget.reserve, 1) if is_auto else None
    if budget.limit:
        flags.append(f"--max-memory={free or budget.limit}")

    with entry.locked(progress):
        progress.stage("looking in the cache")
        program = _find(entry, target, free)
        if program is None:
            with host.temporary_folder() as scratch:
                _run_compiler(text, [*flags, "-o", str(scratch / "model")], progress)
                program = Program(scratch / "model", target.device.index or 0)
            entry.add(f"plan-{free}" if free else "plan", program)
    report = program.report
    return program, dataclasses.replace(report, limit_bytes=free) if free else report


def _find(entry: cache.Entry, target: Target, free: int | None) -> Program | None:
    for folder in entry.plans():
        with contextlib.suppress(DamagedModelError):
            if free is None or _suits(read_report(folder), free):
                program = Program(folder, target.device.index or 0)
                if program.has_sources():  # The folder may be in the middle of its removal.
                    host.mark_used(folder)
                    return program
    return None


def _suits(report: Report, free: int) -> bool:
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
        raise MemoryLimitError(failure["message"], failure["minimum_bytes"])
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
