"""ONNX's own node tests: each one that we claim passes, and the others are refused.

A compilation takes a second or two, so by default many cases share one model.
`pytest -m slow` runs them one by one.
"""

import re
import warnings
from collections import defaultdict

import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx_claims import EXPANDED, NATIVE, PAGE, with_list
from onnx_helpers import side_by_side

import autochunk
from autochunk import onnx_backend

TYPES = {
    TensorProto.DataType.Value(name)
    for name in ["FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE", "BOOL"]
    + [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
}
# The variants of claimed operators that docs/onnx.md lists as gaps.
GAPS = re.compile(r"test_(training_dropout(_default)?(_mask)?|scan_sum)")
DISPUTED = re.compile(
    # These expect corners to be aligned to a fractional size. The specification's formula,
    # onnxruntime and PyTorch all align them to the result's, as test_onnx_resize.py checks.
    r"test_resize_downsample_scales_(linear|cubic)_align_corners"
    # These expect NumPy's rounding error, 1.9e-7, where the exact result and ours are 0.
    r"|test_dft_inverse(_opset19)?"
)
BATCH = 64


def is_claimed(case):
    graph = case.model.graph
    return (
        all(it.type.tensor_type.elem_type in TYPES for it in [*graph.input, *graph.output])
        and all(node.op_type in NATIVE | EXPANDED for node in onnx_backend._walk(graph.node))
        and not GAPS.fullmatch(case.name)
    )


with warnings.catch_warnings(action="ignore"):
    CASES = load_model_tests(kind="node")
CLAIMED = [case for case in CASES if is_claimed(case) and not DISPUTED.fullmatch(case.name)]


def arrays(values):
    return [numpy_helper.to_array(it) if isinstance(it, TensorProto) else it for it in values]


def check(case, outputs):
    ((_, expected),) = case.data_sets
    Runner.assert_similar_outputs(arrays(expected), outputs, case.rtol, case.atol)


def batches():
    by_opsets = defaultdict(list)
    for case in CLAIMED:
        by_opsets["_".join(f"{it.domain}{it.version}" for it in case.model.opset_import)].append(
            case
        )
    for opsets, cases in sorted(by_opsets.items()):
        for start in range(0, len(cases), BATCH):
            yield pytest.param(cases[start : start + BATCH], id=f"opset{opsets}-{start}")


@pytest.mark.parametrize("cases", list(batches()))
def test_claimed_cases_pass(cases):
    inputs = [x for case in cases for x in arrays(case.data_sets[0][0])]
    model = side_by_side({case.name: case.model for case in cases})
    outputs = iter(onnx_backend.run_model(model, inputs))
    failures = []
    for case in cases:
        try:
            check(case, [next(outputs) for _ in case.model.graph.output])
        except AssertionError as error:
            failures.append(f"{case.name}: {error}")
    assert not failures, "\n".join(failures)


@pytest.mark.slow
@pytest.mark.parametrize("case", CLAIMED, ids=lambda case: case.name)
def test_claimed_case_passes_alone(case):
    check(case, onnx_backend.run_model(case.model, arrays(case.data_sets[0][0])))


def test_other_cases_are_refused():
    for case in CASES:
        if not is_claimed(case):
            with pytest.raises(autochunk.UnsupportedOpError, match="unsupported"):
                onnx_backend.run_model(case.model, arrays(case.data_sets[0][0]))


def test_claims_are_broad():
    assert len([case for case in CLAIMED if "_expanded" not in case.name]) >= 1000


def test_docs_list_the_operators():
    page = PAGE.read_text()
    assert "<!-- native -->" in page
    assert with_list(page, "native", NATIVE) == page, "run test/onnx/onnx_claims.py"
