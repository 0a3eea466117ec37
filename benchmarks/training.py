"""Training steps of ResNet-152: large batches in the memory that is free, and a sweep of limits."""

import argparse
import sys

from benchmarks.harness import Case, Settings, ShareOfFree
from benchmarks.results import run_benchmark
from benchmarks.workloads import DTYPES, ZOO, Workload


def list_cases(options: argparse.Namespace) -> list[Case]:
    def workload(batch: int) -> Workload:
        return Workload(options.model, batch, options.dtype, training=True)

    cases = [Case(workload(batch), "autochunk", ShareOfFree(95)) for batch in options.batches]
    fixed = workload(options.sweep_batch)
    cases += [Case(fixed, "eager"), Case(fixed, "autochunk", options.max_memory)]
    if "res" in options.model:
        cases.append(Case(fixed, "switch"))
    if options.budget:
        cases.append(Case(fixed, "torch.compile", str(options.budget)))
    shares = (20 + 80 * i / max(options.limits - 1, 1) for i in range(options.limits))
    return cases + [Case(fixed, "autochunk", ShareOfFree(share)) for share in shares]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", choices=ZOO, default="resnet152", metavar="NAME", help="one of torchvision's")
    add("--dtype", choices=DTYPES, default="f32")
    add("--batches", nargs="*", type=int, default=[2048, 1024, 512], help="each in 95%% of free")
    add("--sweep-batch", type=int, default=512, help="the batch for the sweep and the peers")
    add("--limits", type=int, default=20, help="how many, from a fifth of free memory to all")
    add("--max-memory", default="22000MiB", help="a further limit, to set beside the peers")
    add("--budget", type=float, default=0.25, help="torch.compile's activation_memory_budget, or 0")
    Settings.add_arguments(parser)
    parser.set_defaults(exact="none")
    return parser


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    return run_benchmark("training", list_cases(options), Settings.parse(parser, options))


if __name__ == "__main__":
    sys.exit(main())
