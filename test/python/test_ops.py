"""Each operator against PyTorch."""

import functools
import inspect
from pathlib import Path

import pytest
import torch

import autochunk
import op_cases
import op_table
from support import Function

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def call_case(case, inputs):
    return case(*(inputs[name] for name in inspect.signature(case).parameters))


def group_model(group):
    cases = op_cases.GROUPS[group]
    return Function(lambda inputs: {name: call_case(case, inputs) for name, case in cases.items()})


@functools.cache
def compiled_results(group, device):
    inputs = op_cases.make_inputs(device)
    try:
        return autochunk.compile(group_model(group), (inputs,), max_memory=None)(inputs)
    except autochunk.AutoChunkError as error:  # Kept, so that the group compiles only once.
        return error


@pytest.mark.parametrize(
    ("group", "name"), [(group, name) for group, cases in op_cases.GROUPS.items() for name in cases]
)
def test_op_matches_pytorch(group, name, device):
    results = compiled_results(group, device)
    if isinstance(results, Exception):
        raise results
    expected = call_case(op_cases.GROUPS[group][name], op_cases.make_inputs(device))
    torch.testing.assert_close(results[name], expected, equal_nan=True)


def test_every_core_op_is_tested_or_a_known_gap():
    called = set()

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            called.add(function.__name__.partition(".")[0])
            return function(*args, **kwargs or {})

    class DispatchRecorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            called.add(op._opname)
            return op(*args, **kwargs or {})

    inputs = op_cases.make_inputs("cpu")
    with Recorder(), DispatchRecorder():
        for group in op_cases.GROUPS:
            group_model(group)(inputs)
    assert (
        op_table.core_ops() - called - op_table.GRADIENTS
        <= op_table.GAPS.keys() | op_table.SIZE_QUERIES
    )


def test_the_list_of_ops_is_current():
    page = Path(__file__).parents[2] / "docs/pytorch-ops.md"
    assert page.read_text() == op_table.page(), "run: python test/python/op_table.py"
