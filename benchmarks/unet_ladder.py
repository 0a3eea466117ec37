"""The UNet's memory against its speed, down a ladder of limits, at batch 1."""

import argparse
import itertools
import sys

from benchmarks.harness import Case, Settings, ShareOfEager
from benchmarks.results import run_benchmark
from benchmarks.workloads import BUILDERS, DTYPES, Workload


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=BUILDERS, default=["unet", "unet_plain"])
    parser.add_argument("--sizes", nargs="+", type=int, default=[96, 128, 160, 192])
    parser.add_argument("--dtype", choices=DTYPES, default="f32")
    parser.add_argument(
        "--shares",
        nargs="*",
        type=int,
        default=[50, 40, 30, 20],
        help="limits, in percent of eager's measured activation memory",
    )
    Settings.add_arguments(parser)
    options = parser.parse_args()

    limits: list[ShareOfEager | str | None] = [None, *map(ShareOfEager, options.shares), "min"]
    cases = []
    for name, size in itertools.product(options.models, options.sizes):
        workload = Workload(name, size, options.dtype)
        cases += [Case(workload, "eager"), *(Case(workload, "autochunk", x) for x in limits)]
    return run_benchmark("unet_ladder", cases, Settings.parse(parser, options))


if __name__ == "__main__":
    sys.exit(main())
