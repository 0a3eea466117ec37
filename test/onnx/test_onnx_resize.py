"""Random Resize nodes against onnxruntime, and against ONNX's reference evaluator."""

import itertools
import random

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_helpers import parse, random_inputs, reference, side_by_side

from autochunk import onnx_backend

MAPPINGS = [
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
]
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
SCALES = [0.1, 0.25, 0.3, 1 / 3, 0.5, 0.6, 2 / 3, 0.7, 0.9, 1, 1.02, 1.1, 1.5, 1.7, 2, 2.1, 3]


def resize(shape, attributes, **inputs):
    listed = ", ".join(f"{name} = {value!r}" for name, value in attributes.items())
    names = ", ".join(name if name in inputs else '""' for name in ("roi", "scales", "sizes"))
    node = f"y = Resize<{listed}>(x, {names})".replace("'", '"')
    arrays = {k: np.array(v, "int64" if k == "sizes" else "float32") for k, v in inputs.items()}
    model = parse(f"g (float{shape} x) => (float[?, ?, ?, ?] y) {{ {node} }}", **arrays)
    model.doc_string = f"{shape} {attributes} {inputs}"
    return model


def random_resize(rng, mode, mapping, by_sizes=False):
    extents = [rng.choice([1, 2, 3, 5, 6, 7, 10, 14, 21, 33, 60]) for _ in range(2)]
    attributes, inputs = {"mode": mode, "coordinate_transformation_mode": mapping}, {}
    if mode == "nearest":
        # In this mapping onnxruntime mixes f32 and f64, so a whole position may fall either way.
        choices = ROUNDINGS[2:] if mapping == "half_pixel_symmetric" else ROUNDINGS
        attributes["nearest_mode"] = rng.choice(choices)
    else:
        attributes["antialias"] = rng.randrange(2)
    if mode == "cubic":
        attributes |= {
            "cubic_coeff_a": rng.choice([-0.75, -0.5]),
            "exclude_outside": rng.randrange(2),
        }
    if mapping == "tf_crop_and_resize":
        starts, ends = ([rng.uniform(low, low + 0.7) for _ in range(2)] for low in (-0.1, 0.4))
        inputs["roi"] = [0, 0, *starts, 1, 1, *ends]
        attributes["extrapolation_value"] = 7.0
    if not by_sizes and rng.random() < 0.5:
        inputs["scales"] = [1, 1, *(rng.choice([s for s in SCALES if n * s >= 1]) for n in extents)]
        sizes = (np.float32(inputs["scales"][2:]) * np.float32(extents)).astype(int)
    else:
        sizes = [rng.randint(1 + by_sizes, 3 * n) for n in extents]
        inputs["sizes"] = [1, 2, *sizes]
    if "roi" in inputs and not by_sizes and np.equal(sizes, extents).any():
        return random_resize(rng, mode, mapping)  # onnxruntime may not crop such an axis.
    return resize([1, 2, *extents], attributes, **inputs)


def evaluate(model, inputs):
    return ReferenceEvaluator(model).run(None, inputs)


def assert_resizes_agree(models, judge=reference):
    whole = side_by_side({str(i): model for i, model in enumerate(models)})
    inputs = random_inputs(whole)
    results = onnx_backend.run_model(whole, inputs)
    wrong = [
        model.doc_string
        for model, x, ours in zip(models, inputs.values(), results, strict=True)
        for theirs in judge(model, {"x": x})
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    ]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(i, marks=pytest.mark.slow) for i in range(1, 12))]
)
def test_random_resizes(seed):
    rng = random.Random(seed)
    variants = list(itertools.product(["nearest", "nearest", "linear", "cubic"], MAPPINGS))
    assert_resizes_agree([random_resize(rng, *it) for it in variants * (3 if seed else 1)])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_filters_match_the_reference_evaluator(seed):
    """Given sizes above 1, it and onnxruntime mean the same, but for ties."""
    rng = random.Random(seed)
    variants = list(itertools.product(["linear", "cubic"], MAPPINGS)) * 3
    assert_resizes_agree([random_resize(rng, *it, by_sizes=True) for it in variants], evaluate)


def test_what_pytorch_exports():
    nearest = {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    aligned = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    cases = [(60, 1 / 3, nearest), (10, 0.7, nearest), (33, 1.5, aligned), (33, 0.5, aligned)]
    assert_resizes_agree([resize([1, 1, n, n], it, scales=[1, 1, s, s]) for n, s, it in cases])
