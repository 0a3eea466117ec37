"""AutoChunk beside eager, torch.compile and each library's own memory switch."""

import argparse
import fnmatch
import functools
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from benchmarks.harness import Case, Runner, Settings, ShareOfEager
from benchmarks.results import Results, markdown, mebibytes, run_benchmark
from benchmarks.workloads import SWITCHED, Workload

#: What a row's time is set against. "unchunked" is AutoChunk with no limit.
PEERS: dict[str, Runner] = {
    "eager": "eager",
    "torch.compile": "torch.compile",
    "switch": "switch",
    "unchunked": "autochunk",
}


class Row(NamedTuple):
    workload: Workload
    limit: ShareOfEager | str | None
    #: For some peers, the most time that the row should take, as a multiple of theirs.
    #: "fastest" is whichever of PyTorch's is.
    goals: Mapping[str, float]
    #: The peers that cannot run this row, or say nothing new.
    without: Sequence[str] = ()

    def cases(self, peers: Iterable[str]) -> list[Case]:
        peers = [p for p in peers if p != "switch" or self.workload.name in SWITCHED]
        theirs = [Case(self.workload, PEERS[p]) for p in peers if p not in self.without]
        return [*theirs, Case(self.workload, "autochunk", self.limit)]


_UNET = Workload("unet", 192, "f32")
_VAE = Workload("vae", 2048, "bf16")
_WAN = Workload("wan", 81, "bf16")
_QUARTER = ShareOfEager(25)
ROWS = {
    **{
        f"unet{size}": Row(_UNET._replace(size=size), ShareOfEager(40), {"torch.compile": 0.6})
        for size in (96, 128, 160)
    },
    "unet192-50": Row(_UNET, ShareOfEager(50), {"unchunked": 1.15}),
    "unet192": Row(_UNET, ShareOfEager(40), {"torch.compile": 0.3, "unchunked": 1.15}),
    "unet192-30": Row(_UNET, ShareOfEager(30), {"unchunked": 1.4}),
    "unet192-20": Row(_UNET, ShareOfEager(20), {}),
    "unet192-min": Row(_UNET, "min", {}),
    "unet_plain192": Row(
        _UNET._replace(name="unet_plain"), ShareOfEager(40, "unet"), {}, ["torch.compile"]
    ),
    "unet192-f16": Row(_UNET._replace(dtype="f16"), ShareOfEager(50), {"fastest": 0.55}),
    "vae2048": Row(_VAE, "2.5GiB", {"torch.compile": 0.85, "unchunked": 1.15}),
    "vae2048-650": Row(_VAE, "650MiB", {"switch": 0.8, "torch.compile": 1}),
    "vae4096": Row(_VAE._replace(size=4096), "4GiB", {}, ["torch.compile", "switch"]),
    "gpt2": Row(Workload("gpt2", 32768, "bf16"), ShareOfEager(5), {"eager": 0.9}),
    "vit": Row(Workload("vit", 2048, "bf16"), ShareOfEager(35), {"fastest": 0.85}),
    "esmfold": Row(Workload("esmfold", 768, "bf16"), "640MiB", {"torch.compile": 1}),
    "resnet152": Row(Workload("resnet152", 512, "f16"), ShareOfEager(10), {"fastest": 0.7}),
    "swin": Row(Workload("swin", 256, "bf16"), _QUARTER, {"fastest": 0.85}),
    "convnext": Row(Workload("convnext", 512, "f16"), _QUARTER, {"fastest": 0.75}),
    "densenet": Row(Workload("densenet121", 512, "f16"), _QUARTER, {"fastest": 0.75}),
    "t5": Row(Workload("t5", 4096, "bf16"), ShareOfEager(5), {"fastest": 0.2}),
    "wan": Row(_WAN, None, {"fastest": 0.9}),
    "wan-25": Row(_WAN, _QUARTER, {"fastest": 1.05}),
    "flux": Row(Workload("flux", 4096, "bf16"), _QUARTER, {"fastest": 0.92}),
    "llama": Row(Workload("llama", 32768, "bf16"), _QUARTER, {"fastest": 0.8}),
    "llama_loss": Row(
        Workload("llama_loss", 16384, "bf16", training=True),
        "1.5GiB",
        {"switch": 1},
        ["torch.compile"],
    ),
    **{
        name: Row(Workload(name, size, "bf16"), _QUARTER, {"fastest": 1})
        for name, size in {
            "clip": 128,
            "dit": 32,
            "deberta": 64,
            "whisper": 32,
            "deeplab": 32,
            "ltx": 161,
            "esm2": 32,
            "phi3": 4,
            "videomae": 32,
            "efficientnet_v2_s": 256,
            "cogvideox": 49,
            "auraflow": 2,
            "w2v_bert": 8,
            # Nothing was tuned on these.
            "siglip": 64,
            "cogview4": 2,
            "starcoder2": 16384,
            "spectrogram": 64,
            "inception": 256,
        }.items()
    },
}


def summarise(rows: Sequence[Row], results: Results) -> str:
    """Each row's time as a multiple of each peer's."""
    table = []
    for row in rows:
        case = Case(row.workload, "autochunk", row.limit)
        ours = results.get(case, {})
        cells = {
            "workload": str(row.workload),
            "limit": case.label,
            "MiB": mebibytes(ours.get("peak_bytes")),
            "ms": f"{ours['ms']:,.2f}" if "ms" in ours else "no result",
        }
        times = {
            peer: results.get(Case(row.workload, runner), {}).get("ms", math.inf)
            for peer, runner in PEERS.items()
        }
        times["fastest"] = min(ms for peer, ms in times.items() if peer != "unchunked")
        for peer, ms in times.items():
            cell = ""
            if "ms" in ours and ms < math.inf:
                ratio = ours["ms"] / ms
                cell = f"{ratio:.2f}"
                if goal := row.goals.get(peer):
                    cell += f" ({'meets' if ratio <= goal else 'misses'} {goal:.2f})"
            cells[f"x {peer}"] = cell
        table.append(cells)
    return markdown(table)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", default=["*"], help=f"names or patterns out of: {', '.join(ROWS)}"
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--size", type=int, help="run each row at this size, in place of its own")
    Settings.add_arguments(parser)
    options = parser.parse_args()

    names = []
    for pattern in options.rows:
        names += fnmatch.filter(ROWS, pattern) or parser.error(f"no row is called {pattern}")
    rows = [ROWS[name] for name in dict.fromkeys(names)]
    if options.size:
        rows = [r._replace(workload=r.workload._replace(size=options.size), goals={}) for r in rows]
    cases = [case for row in rows for case in row.cases(options.peers)]
    settings = Settings.parse(parser, options)
    return run_benchmark("compare", cases, settings, functools.partial(summarise, rows))


if __name__ == "__main__":
    sys.exit(main())
