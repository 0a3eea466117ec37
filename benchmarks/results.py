"""Checks what the harness measured, and writes it as a table, JSON and a plot."""

import json
import math
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import torch

from benchmarks.harness import Case, Figures, Harness, Settings
from benchmarks.workloads import ZOO

Results: TypeAlias = Mapping[Case, Figures]

_EXACT_TOLERANCE = 1e-4
#: How many times further from the f32 reference than PyTorch a half-precision result may be.
_HALF_TOLERANCE = 1.5


def problems(case: Case, results: Results) -> list[str]:
    """The promises that an AutoChunk case broke."""
    figures = results[case]
    if case.runner != "autochunk":
        return []
    if "failed" in figures:
        return [figures["failed"].splitlines()[0]]
    found = []
    if figures.get("peak_bytes", 0) > (figures.get("limit_bytes") or math.inf):
        found.append("over the limit")
    if figures.get("later_driver_bytes", 0) > 0:
        found.append(f"{mebibytes(figures['later_driver_bytes'])} MiB allocated on the side")
    bounds = {"exact_error": _EXACT_TOLERANCE, "error": math.inf}
    theirs = results.get(Case(case.workload, "eager"), {}).get("error")
    if case.workload.dtype == "f64" or (
        case.workload.dtype == "f32" and figures.get("device") == "cpu"
    ):
        bounds["error"] = _EXACT_TOLERANCE
    elif case.workload.dtype in ("f16", "bf16") and figures.get("reference") == "f32" and theirs:
        bounds["error"] = _HALF_TOLERANCE * theirs
    if any(not (figures.get(name) or 0) <= bound for name, bound in bounds.items()):
        found.append("inaccurate")
    return found


def mebibytes(size: int | None) -> str:
    return "" if size is None else f"{size / 2**20:,.1f}"


def _number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _times_floor(case: Case, results: Results) -> float | None:
    """Time over the roofline: the FLOPs, or the weights, inputs and outputs, at full rate."""
    figures = results[case]
    plans = [f for c, f in results.items() if c.workload == case.workload and "flops" in f]
    if not plans or "ms" not in figures or "flops_per_second" not in figures:
        return None
    traffic = figures["parameter_bytes"] + figures["input_bytes"] + plans[0]["output_bytes"]
    floor = max(
        min(plan["flops"] for plan in plans) / figures["flops_per_second"],
        traffic / figures["bytes_per_second"],
    )
    return float(figures["ms"] / 1e3 / floor)


def _throughput(case: Case, figures: Figures) -> float | None:
    """For the models whose size is their batch."""
    if case.workload.name not in ZOO or "ms" not in figures:
        return None
    return float(case.workload.size / figures["ms"] * 1e3)


def cells_of(case: Case, results: Results) -> dict[str, str]:
    figures = results[case]
    peak = figures.get("peak_bytes")
    beside = "parameter_bytes", "input_bytes", "gradient_bytes"
    notes = problems(case, results) or figures.get("failed", "").splitlines()[:1]
    if "minimum_bytes" in figures:
        notes.append(f"cannot be met; the minimum is {mebibytes(figures['minimum_bytes'])} MiB")
    if figures.get("reference") in ("f16", "bf16") and "error" in figures:
        notes.append(f"error against eager in {figures['reference']}")
    return {
        "workload": str(case.workload),
        "run": case.label,
        "limit MiB": mebibytes(figures.get("limit_bytes")),
        "ms": _number(figures.get("ms"), ",.2f"),
        "samples/s": _number(_throughput(case, figures), ",.0f"),
        "activation MiB": mebibytes(peak),
        "gradient MiB": mebibytes(figures.get("gradient_bytes") or None),
        "parameter MiB": mebibytes(figures.get("parameter_bytes")),
        "total MiB": mebibytes(peak and peak + sum(figures.get(name, 0) for name in beside)),
        "error": _number(figures.get("error"), ".1e"),
        "error, TF32 off": _number(figures.get("exact_error"), ".1e"),
        "gradient error": _number(figures.get("gradient_error"), ".1e"),
        "x roofline": _number(_times_floor(case, results), ".1f"),
        "estimated ms": _number(figures.get("estimated_ms"), ",.2f"),
        "compile s": _number(figures.get("compile_seconds"), ".0f"),
        "note": "; ".join(notes),
    }


def markdown(rows: Sequence[Mapping[str, str]]) -> str:
    """A table without the columns that are empty throughout."""
    names = [name for name in rows[0] if any(row[name] for row in rows)] if rows else []
    lines = [names, *([row[name].replace("|", "/") for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def _profiles(results: Results) -> Iterable[str]:
    for case, figures in results.items():
        if kernels := figures.get("profile"):
            total = sum(kernel["ms"] for kernel in kernels)
            rows = [
                {
                    "ms": f"{k['ms']:.3f}",
                    "launches": str(k["launches"]),
                    "kernel": k["kernel"][:110],
                }
                for k in kernels[:20]
            ]
            yield f"{case.workload}, {case.label}: {total:.2f} ms in kernels\n\n{markdown(rows)}"


def _write(path: Path, results: Results, summary: str) -> str:
    device = next((figures["device"] for figures in results.values() if "device" in figures), "")
    system = {"device": device, "torch": torch.__version__, "python": platform.python_version()}
    rows = [
        {**case.workload._asdict(), "runner": case.runner, "run": case.label}
        | {
            key: str(x) if isinstance(x, float) and not math.isfinite(x) else x
            for key, x in f.items()
        }
        for case, f in results.items()
    ]
    path.with_suffix(".json").write_text(json.dumps({"system": system, "rows": rows}, indent=1))
    heading = f"{device}, PyTorch {torch.__version__}\n"
    table = markdown([cells_of(case, results) for case in results])
    text = "\n".join(filter(None, [heading, table, summary, *_profiles(results)]))
    path.with_suffix(".md").write_text(text)
    return text


def run_benchmark(
    name: str,
    cases: Sequence[Case],
    settings: Settings,
    summarise: Callable[[Results], str] = lambda _: "",
) -> int:
    """Writes NAME.md and NAME.json as results come, and then NAME.png. Returns an exit code."""
    settings.output.mkdir(parents=True, exist_ok=True)
    path = settings.output / name

    def on_result(case: Case, results: Results) -> None:
        cells = cells_of(case, results)
        shown = ("ms", "activation MiB", "error", "error, TF32 off", "note")
        details = "; ".join(f"{key}: {cells[key]}" for key in shown if cells[key])
        print(f"{case.workload}, {case.label}: {details}", flush=True)
        _write(path, results, summarise(results))

    results = Harness(cases, settings, on_result).run()
    print("\n" + _write(path, results, summarise(results)))
    from benchmarks.plot import plot  # Here, so that no worker spends time on matplotlib.

    plot(path.with_suffix(".json"))
    return int(any(problems(case, results) for case in results))
