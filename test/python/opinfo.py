"""Checks compiled operators against PyTorch's, on the samples of PyTorch's own tests.

Each sample is right, refused (by an UnsupportedOpError) or wrong (anything else). The exit
status is 1 if any is wrong. PyTorch's test modules change global settings when they are
imported, so this runs as a process of its own.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import math
import multiprocessing
import random
import re
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import autochunk

torch.backends.cudnn.allow_tf32 = False
from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402
from torch.testing._internal.common_utils import set_default_dtype  # noqa: E402
from torch.testing._internal.opinfo import core  # noqa: E402

OPS = {op.full_name: op for op in op_db}
TYPES = "float32 bfloat16 float16 float64 int64 int32 uint8 bool complex64 complex128"
SAMPLES_PER_PROGRAM = 120
MOST_ELEMENTS = 100_000
#: A few roundings, but for f64, in which nothing wider tells how much an operator magnifies them.
TOLERANCES = {
    torch.bfloat16: 2**-6,
    torch.float16: 2**-9,
    torch.float32: 2**-19,
    torch.float64: 1e-10,
    torch.complex32: 2**-8,
    torch.complex64: 2**-18,
    torch.complex128: 1e-10,
}

#: These return memory that nothing has written, or compile kernels of their own.
LEFT_OUT = re.compile(r"(new_)?empty.*|jiterator.*")
#: PyTorch does not say which of several equal elements they point to.
BREAKS_TIES_FREELY = re.compile(r"(arg)?sort|topk|kthvalue|(nan)?median|mode")


class Sample(nn.Module):
    """One call of an operator, as a module that takes the call's tensors."""

    def __init__(self, op, sample, label, device):
        super().__init__()
        self.op, self.label = op, label
        leaves, self.spec = pytree.tree_flatten(
            ((sample.input, *sample.args), sample.kwargs), lambda x: isinstance(x, torch.Size)
        )
        self.tensors = [x.to(device) for x in leaves if isinstance(x, Tensor)]
        self.leaves = [Tensor if isinstance(x, Tensor) else x for x in leaves]

    def arguments(self, tensors):
        tensors = iter(tensors)
        leaves = [next(tensors) if x is Tensor else x for x in self.leaves]
        return pytree.tree_unflatten(leaves, self.spec)

    def forward(self, tensors):
        args, kwargs = self.arguments(tensors)
        results = pytree.tree_leaves(self.op(*args, **kwargs))
        return [torch.tensor(x) if isinstance(x, bool | int | float) else x for x in results]

    def inputs(self):
        """Copies, as a few operators change their arguments."""
        return [x.clone() for x in self.tensors]

    def __str__(self):
        shown = (f"{str(x.dtype)[6:]}{list(x.shape)}" for x in self.tensors)
        return f"{self.label} {self.arguments(shown)}".replace("'", "")


class Batch(nn.ModuleList):
    def forward(self, inputs):
        return [sample(tensors) for sample, tensors in zip(self, inputs, strict=True)]


def special_values(dtype, device):
    if dtype == torch.bool:
        return torch.tensor([False, True], device=device)
    if dtype.is_complex:  # Libraries disagree on their infinities.
        numbers = [0.9, -2.5, 3j, -0.5j, 1e-5 + 1e-6j, -0.1 + 7j, 30 - 2j, -30 - 0.3j]
    elif dtype.is_floating_point:
        sizes = [0.0, 0.1, 0.5, 1, 2.5, 3, 300, math.inf]
        numbers = [math.nan, *sizes, *(-x for x in sizes)]
    else:
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        numbers = [x for x in (least, least + 1, -7, 1, 2, 7, 65, most - 1, most) if x >= least]
    return torch.tensor(numbers, dtype=dtype, device=device)


def special_samples(op, dtype, device):
    """NaN, infinities, both zeros and extreme integers, in every pair."""
    values = special_values(dtype, device)
    if isinstance(op, core.UnaryUfuncInfo):
        yield core.SampleInput(values, kwargs=op.sample_kwargs(device, dtype, values)[0])
    # PyTorch's gcd of the least integer kills the process.
    if isinstance(op, core.BinaryUfuncInfo) and op.name not in ("gcd", "lcm"):
        divisors = values if dtype.is_floating_point else values[values != 0]
        yield core.SampleInput(*torch.cartesian_prod(values, divisors).T.contiguous())
    if isinstance(op, core.ReductionOpInfo):
        pairs = torch.cartesian_prod(values, values)
        args, kwargs = next(op.generate_args_kwargs(pairs, dim=1))
        yield core.SampleInput(pairs, args=args, kwargs=kwargs | {"dim": 1})


def draw(name, dtype, options):
    """The samples of one operator that PyTorch itself accepts."""
    op, device = OPS[name], options.device
    if dtype not in op.supported_dtypes(device):
        return
    torch.manual_seed(options.seed)
    usual = [(str(i), x) for i, x in enumerate(op.sample_inputs(device, dtype, set_seed=False))]
    random.Random(f"{options.seed} {name} {dtype}").shuffle(usual)
    special = [("special", x) for x in special_samples(op, dtype, device)]
    for label, arguments in usual[: options.samples] + special:
        sample = Sample(op, arguments, f"{name} {str(dtype)[6:]} #{label}", device)
        if all(x.numel() <= MOST_ELEMENTS for x in sample.tensors):
            try:
                sample.expected = sample(sample.inputs())
            except Exception:
                continue
            yield sample


def pick_equal_values(x, ours, theirs):
    """Whether two tensors of positions along some dimension of `x` differ only among ties."""
    for dim in range(x.dim()):
        positions = [i if i.dim() == x.dim() else i.unsqueeze(dim) for i in (ours, theirs)]
        with contextlib.suppress(RuntimeError):
            if torch.allclose(*(x.gather(dim, i) for i in positions), 0, 0, equal_nan=True):
                return True
    return False


def is_inexact(x):
    return x.is_floating_point() or x.is_complex()


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float64)) if is_inexact(x) else x


def find_difference(sample, results):
    """A float may be as far from the result in f64 as PyTorch's own is, twice over."""

    @functools.cache
    def exact():
        with set_default_dtype(torch.float64):  # To which integers are promoted.
            return sample([widened(x) for x in sample.inputs()])

    if len(results) != len(sample.expected):
        return f"{len(results)} results for {len(sample.expected)}"
    for number, (ours, theirs) in enumerate(zip(results, sample.expected, strict=True)):
        if theirs is None and ours is None:
            continue
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"{ours.dtype}{list(ours.shape)} for {theirs.dtype}{list(theirs.shape)}"
        ours, theirs = ours.cpu(), theirs.cpu()
        is_right = ours == theirs
        if is_inexact(theirs):
            step = TOLERANCES[theirs.dtype]
            ours, theirs = widened(ours), widened(theirs)
            is_right = torch.isclose(ours, theirs, step, step, equal_nan=True)
            if not is_right.all():
                truth = widened(exact()[number]).cpu()
                error = (theirs - truth).abs().nan_to_num(0, 0, 0).max().item()
                is_right |= torch.isclose(ours, truth, step, step + 2 * error, equal_nan=True)
        elif BREAKS_TIES_FREELY.fullmatch(sample.op.name) and theirs.dtype == torch.int64:
            is_right |= pick_equal_values(sample.tensors[0].cpu(), ours, theirs)
        if not is_right.all():
            wrong = ~is_right
            at = [x.cpu()[wrong][:4].tolist() for x in sample.tensors if x.shape == wrong.shape]
            return (
                f"result {number}: {wrong.sum()} of {wrong.numel()} differ, "
                f"{ours[wrong][:4].tolist()} for {theirs[wrong][:4].tolist()} at {at}"
            )
    return None


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def run(samples):
    """Yields each sample, its verdict and the reason. A program that fails is halved."""
    try:
        inputs = [sample.inputs() for sample in samples]
        results = autochunk.compile(Batch(samples), (inputs,), max_memory=None)(inputs)
    except Exception as error:
        if len(samples) == 1:
            yield samples[0], "wrong", describe(error)
        else:
            yield from run(samples[: len(samples) // 2])
            yield from run(samples[len(samples) // 2 :])
        return
    for sample, result in zip(samples, results, strict=True):
        difference = find_difference(sample, result)
        yield sample, "wrong" if difference else "right", difference


def check(samples, folder):
    accepted = []
    for sample in samples:
        try:
            autochunk.export(sample, (sample.inputs(),), folder / "model.mlir", weights=False)
        except autochunk.UnsupportedOpError as error:
            yield sample, "refused", f"{error.ops[0].name} {error.ops[0].reason}"
        except autochunk.AutoChunkError as error:
            yield sample, "refused", describe(error)
        except Exception as error:
            yield sample, "wrong", describe(error)
        else:
            accepted.append(sample)
        if len(accepted) == SAMPLES_PER_PROGRAM:
            yield from run(accepted)
            accepted = []
    if accepted:
        yield from run(accepted)


def work(options, jobs):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    samples = itertools.chain.from_iterable(draw(*job, options) for job in jobs)
    counts = collections.Counter()
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for sample, verdict, reason in check(samples, Path(folder)):
            counts[sample.label.split()[1], verdict] += 1
            if verdict == "wrong" or options.verbose:
                print(f"{verdict}: {sample}: {reason or ''}\n", end="", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", default=".*", help="a pattern for the operators' names")
    parser.add_argument("--types", nargs="+", default=TYPES.split())
    parser.add_argument("--pairs", type=int, help="draw so many pairs of an operator and a type")
    parser.add_argument("--samples", type=int, help="draw so many samples for each pair")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument("--verbose", action="store_true", help="list every sample")
    options = parser.parse_args()

    names = [x for x in OPS if re.fullmatch(options.ops, x) and not LEFT_OUT.fullmatch(x)]
    jobs = [(name, getattr(torch, dtype)) for dtype in options.types for name in names]
    random.Random(options.seed).shuffle(jobs)
    shares = [jobs[: options.pairs][i :: options.jobs] for i in range(options.jobs)]
    if options.jobs == 1:
        counts = work(options, *shares)
    else:
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            counts = sum(pool.map(functools.partial(work, options), shares), collections.Counter())
    for dtype in options.types:
        print(dtype, *(f"{counts[dtype, x]} {x}" for x in ("right", "refused", "wrong")), sep="\t")
    return any(verdict == "wrong" for _, verdict in counts)


if __name__ == "__main__":
    sys.exit(main())
