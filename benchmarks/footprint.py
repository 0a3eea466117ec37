"""Models that start on the host, under one limit for all that they put on the GPU."""

import argparse
import contextlib
import fnmatch
import functools
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import autochunk
from autochunk._native import compiler, runtime, sides
from autochunk._native.options import automatic_limit
from autochunk._native.progress import Progress
from autochunk._streaming.pinning import Pins
from benchmarks.measure import bytes_outside_allocator, median_ms, relative_error, tf32
from benchmarks.results import markdown
from benchmarks.workloads import DTYPES, Workload

MIB = 2**20
Figures = dict[str, Any]


class Case(NamedTuple):
    """A model, which one process runs at each of its limits."""

    workload: Workload
    limits: tuple[str, ...]
    #: What is timed beside it: "eager", or diffusers' "offload" or "tiling". Eager gives the
    #: expected result, unless there is no peer.
    peer: str | None
    options: Mapping[str, int] = {}

    def row(self, limit: str) -> str:
        return f"{self.workload.name}{self.workload.size}-{limit}"


#: They take their turns in this order, so the last has the host's memory to itself.
CASES = (
    Case(Workload("unet", 192, "f32"), ("311MiB",), "eager"),
    Case(Workload("flux", 4096, "bf16"), ("512MiB", "4GiB"), "offload"),
    Case(Workload("flux", 16384, "bf16"), ("1GiB",), "offload"),
    Case(Workload("wan14b", 81, "bf16"), ("2GiB",), "offload"),
    Case(Workload("wan_vae", 81, "bf16"), ("6GiB", "1820MiB"), "tiling"),
    Case(Workload("volume", 512, "f16"), ("2GiB",), "eager"),
    Case(Workload("volume", 1024, "f16"), ("8GiB",), None),
)
_SMALL_FLUX = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1}
TINY_CASES = (
    Case(Workload("flux", 64, "f32"), ("40%", "90%"), "offload", _SMALL_FLUX),
    Case(Workload("volume", 32, "f32"), ("40%",), "eager", {"width": 8, "depth": 2}),
)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def error_of(result: Tensor, expected: Tensor) -> float:
    """The relative L2 distance, or for labels the share that differ."""
    if result.is_floating_point():
        return relative_error([result], [expected])
    return int((result != expected).count_nonzero()) / result.numel()


@contextlib.contextmanager
def timed_compilation() -> Iterator[Figures]:
    """Planning is timed in a second compiler, which runs beside the first and only plans."""
    figures: Figures = {}
    run, start = compiler._run_compiler, time.perf_counter()

    def both(text: str, flags: Sequence[str], progress: Progress) -> None:
        figures["trace_s"] = round((traced := time.perf_counter()) - start, 1)
        with ThreadPoolExecutor() as pool:
            whole = pool.submit(run, text, flags, progress)
            run(text, [*flags[: flags.index("-o")], "--plan-only"], progress)
            figures["planning_s"] = round(time.perf_counter() - traced, 1)
            whole.result()

    with mock.patch.object(compiler, "_run_compiler", both):
        yield figures
    figures["compile_s"] = round(time.perf_counter() - start, 1)


class Session:
    def __init__(self, case: Case, options: argparse.Namespace) -> None:
        """Builds and compiles, which all cases do at once."""
        self._case, self._options, self._device = case, options, options.device
        self._on_gpu = self._device == "cuda"
        torch.set_default_dtype(DTYPES[case.workload.dtype])  # In f32, Wan 14B takes 54 GiB.
        model, inputs = case.workload.build(self._device, **case.options)
        torch.set_default_dtype(torch.float32)
        self._resident = resident_bytes()
        self._model, self._inputs = model.cpu(), tuple(x.cpu() for x in inputs)
        del inputs
        torch.cuda.empty_cache()
        self._pins = Pins()
        self._compiled: dict[str, tuple[Any, Figures]] = {}
        for limit in case.limits:
            fast = None
            try:
                with timed_compilation() as figures:
                    limits = {"max_memory": limit, "max_host_memory": options.max_host_memory}
                    fast = autochunk.compile(model, self._inputs, device=self._device, **limits)
                self._pin()
                autochunk.release(fast)  # Its kept weights are not to count for another row.
            except autochunk.AutoChunkError as error:
                figures = {"failed": str(error)}
            self._compiled[limit] = fast, figures

    def _pin(self) -> None:
        """Keeps the weights pinned from row to row.

        diffusers would otherwise make pinned copies, which are no faster and take a minute.
        """
        self._pins.add(self._model.state_dict().values(), torch.device(self._device))

    def take_turn(self) -> Iterator[Figures]:
        """Gives each row as soon as it has a time, and again with its peers."""
        rows, results = [], {}
        for limit in self._case.limits:
            fast, figures = self._compiled.pop(limit)
            rows.append(row := {"row": self._case.row(limit)} | figures)
            if fast is not None:
                results[row["row"]] = self._measure(functools.partial(fast, *self._inputs), row, "")
                row |= self._plan_of(fast.report)
                (self._options.output / f"{row['row']}.txt").write_text(f"{fast.report}\n")
                autochunk.release(fast)
            yield row
        peers: Figures = {}
        expected = {}
        if self._on_gpu:
            peers["link_ms"] = round(self._link_ms(), 1)
        if self._options.held:
            expected["error_held"] = self._run_held(peers)
        if self._case.peer and not self._options.no_peers:
            expected["error"] = self._run_peer(peers)
        for row in rows:
            if (result := results.get(row["row"])) is not None:
                row |= {name: error_of(result, x) for name, x in expected.items()}
            yield row | peers

    def _measure(self, call: Callable[[], Tensor], figures: Figures, prefix: str) -> Tensor:
        """The peaks include the first call, and all that is on the GPU."""
        if self._on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        outside, start = bytes_outside_allocator(self._device), time.perf_counter()
        result = call().cpu()
        first = time.perf_counter() - start
        call()  # The first may have left the model in another state, which is traced too.
        ms = median_ms(call, self._device, 1 if first > 3 else None)
        found = {"ms": round(ms, 1), "first_s": round(first, 1)}
        if self._on_gpu:
            found["mib"] = round(torch.cuda.max_memory_allocated() / MIB, 1)
            found["reserved_mib"] = torch.cuda.max_memory_reserved() // MIB
            found["driver_mib"] = (bytes_outside_allocator(self._device) - outside) // MIB
        found["resident_mib"] = (resident_bytes() - self._resident) // MIB
        figures |= {prefix + name: x for name, x in found.items()}
        return result

    @staticmethod
    def _plan_of(report: autochunk.Report) -> Figures:
        sizes = ("limit", "peak", "weight", "kept", "upload", "download", "host")
        return {
            "estimated_ms": round(report.seconds * 1e3, 1),
            "estimated_link_ms": round(report.link_seconds * 1e3, 1),
            "estimated_stall_ms": round(report.stall_seconds * 1e3, 1),
            "regions": len(report.regions),
            **{f"{x}_mib": round((getattr(report, f"{x}_bytes") or 0) / MIB, 1) for x in sizes},
        }

    def _link_ms(self) -> float:
        """The time that all the weights would take from pinned memory, in one piece."""
        source = torch.empty(2**27, dtype=torch.uint8, pin_memory=True)
        target = source.cuda()
        ms = median_ms(lambda: target.copy_(source, non_blocking=True), self._device)
        return ms * sum(x.nbytes for x in self._model.state_dict().values()) / source.nbytes

    def _run_held(self, figures: Figures) -> Tensor:
        inputs = [x.to(self._device) for x in self._inputs]
        fast = autochunk.compile(self._model.to(self._device))
        result = self._measure(lambda: fast(*inputs), figures, "held_")
        self._model.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        return result

    def _run_peer(self, figures: Figures) -> Tensor:
        model: Any = self._model
        figures["peer"] = self._case.peer if self._on_gpu else "eager"
        inputs = [x.to(self._device) for x in self._inputs]
        model.to(self._device)
        if figures["peer"] == "eager":
            return self._measure(lambda: model(*inputs), figures, "peer_")
        # Tiles are inexact, and offloading on a second stream has given wrong results.
        exact = self._measure(lambda: model(*inputs), figures, "eager_")
        if figures["peer"] == "offload":
            model.cpu()
            self._pin()
            options = {"offload_type": "leaf_level", "use_stream": True, "record_stream": True}
            model.model.enable_group_offload(torch.device("cuda"), **options)
        else:
            model.model.enable_tiling()
        self._measure(lambda: model(*inputs), figures, "peer_")
        return exact


def serve(case: Case, options: argparse.Namespace, parent: Connection) -> None:
    """Says when it is ready, waits for its turn, and sends its rows."""
    simulation = sides.simulation() if options.device == "cpu" else contextlib.nullcontext()
    try:
        with torch.no_grad(), tf32(True), simulation:
            session = Session(case, options)
            parent.send(None)
            parent.recv()
            for row in session.take_turn():
                parent.send(row)
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # Freeing each weight takes long.


def run(cases: Sequence[Case], options: argparse.Namespace) -> Iterator[Figures]:
    context, workers = multiprocessing.get_context("spawn"), []
    for case in cases:
        ours, theirs = context.Pipe()
        process = context.Process(target=serve, args=(case, options, theirs), daemon=True)
        process.start()
        theirs.close()
        workers.append((case, process, ours))
    for _, _, pipe in workers:
        with contextlib.suppress(EOFError):
            pipe.recv()
    for case, process, pipe in workers:
        rows: dict[str, Figures] = {x: {"row": x} for x in map(case.row, case.limits)}
        with contextlib.suppress(EOFError, ConnectionError):
            pipe.send(None)
            while row := pipe.recv():
                rows[row["row"]] = row
                yield row
        process.join()
        if process.exitcode:
            failure = {"failed": f"its process ended with {process.exitcode}"}
            yield from (row | failure for row in rows.values())


def table(rows: Sequence[Figures]) -> str:
    columns = {
        "row": "row",
        "ms": "ms",
        "mib": "MiB",
        "reserved_mib": "reserved MiB",
        "resident_mib": "host MiB",
        "planning_s": "planning s",
        "error": "error",
        "link_ms": "link ms",
        "peer": "peer",
        "peer_ms": "peer ms",
        "peer_mib": "peer MiB",
        "peer_reserved_mib": "peer reserved MiB",
        "failed": "failed",
    }

    def show(key: str, x: object) -> str:
        return "" if x is None else f"{x:.1e}" if key == "error" else str(x)

    return markdown([{b: show(a, row.get(a)) for a, b in columns.items()} for row in rows])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=["*"], help="such as 'flux*' or wan14b81-2GiB")
    parser.add_argument("--tiny", action="store_true", help="small models, to rehearse")
    parser.add_argument("--limits", nargs="+", help="in place of the chosen models' own")
    parser.add_argument("--no-peers", action="store_true", help="and so no error either")
    parser.add_argument("--held", action="store_true", help="also compile each wholly on the GPU")
    # Not "auto" in each process: the others have ended by the time that the largest runs.
    parser.add_argument("--max-host-memory", default=automatic_limit(sides.HOST) * 9 // 10)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=default)
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks/footprint"))
    options = parser.parse_args()

    cases = []
    for case in TINY_CASES if options.tiny else CASES:
        limits = [
            x for x in case.limits if any(fnmatch.fnmatch(case.row(x), y) for y in options.rows)
        ]
        cases += [case._replace(limits=tuple(options.limits or limits))] * bool(limits)
    if not cases:
        parser.error(f"no row matches {' or '.join(options.rows)}")
    options.output.mkdir(parents=True, exist_ok=True)
    if options.device == "cuda":  # The GPU is measured while it is idle.
        torch.cuda.init()
        print(json.dumps(json.loads(runtime.describe_machine(torch.device("cuda", 0)))), flush=True)
    rows = {}
    for row in run(cases, options):
        rows[row["row"]] = row
        print(json.dumps(row), flush=True)
        (options.output / "footprint.json").write_text(json.dumps(list(rows.values()), indent=1))
    (options.output / "footprint.md").write_text(text := table(list(rows.values())))
    print(f"\n{text}")
    return any("failed" in x or x.get("mib", 0) > x["limit_mib"] for x in rows.values())


if __name__ == "__main__":
    sys.exit(main())
