"""Variants of operators that ONNX's node tests leave out, against onnxruntime."""

import pytest
from onnx_helpers import assert_matches_onnxruntime, parse, random_inputs, side_by_side

from autochunk import onnx_backend


def variant(inputs, body, opset=21):
    """The outputs are the body's `y` and, if it has them, `y2` and `y3`."""
    model = parse(f"g ({inputs}) => (float y) {{ {body} }}", opset)
    del model.graph.output[:]
    for name in (name for node in model.graph.node for name in node.output):
        if name in ("y", "y2", "y3"):
            model.graph.output.add(name=name)
    return model


def ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>()\n"


def windows():
    for padding in ['auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"', "pads=[2, 0, 1, 1]"]:
        x, both = "float[2, 4, 7, 6] x", f"{padding}, strides=[2, 1]"
        yield f"{x}, float[6, 2, 3, 2] w, float[6] b", f"y = Conv<{both}, group=2>(x, w, b)"
        yield (
            f"{x}, float[4, 3, 3, 2] w, float[6] b",
            f"y = ConvTranspose<{both}, group=2>(x, w, b)",
        )
        both += ", kernel_shape=[3, 2]"
        yield x, f"y, y2 = MaxPool<{both}>(x)"
        yield x, f"y = AveragePool<{both}, count_include_pad=1>(x)"
        yield x, f"y = AveragePool<{both}>(x)"
    yield (
        "float[1, 3, 9] x, float[3, 1, 3] w",
        "y = Conv<group=3, dilations=[2], pads=[7, 0]>(x, w)",
    )
    yield "float[1, 2, 4, 5, 3] x, float[3, 2, 2, 3, 1] w", "y = Conv<strides=[1, 2, 3]>(x, w)"
    yield "float[2, 3, 4, 5] x", "y = GlobalLpPool<p=3>(x)"


def products():
    for equation, inputs in [
        ("bij,bjk,bkl->bli", "float[2, 3, 4] a, float[1, 4, 5] b, float[2, 5, 2] c"),
        ("...ij,...kj,i", "float[2, 1, 3, 4] a, float[1, 5, 2, 4] b, float[3] c"),
        ("iij,jk,l->kli", "float[3, 3, 4] a, float[4, 2] b, float[5] c"),
        ("ab,cd,ad->", "float[2, 3] a, float[4, 5] b, float[2, 5] c"),
    ]:
        yield inputs, f'y = Einsum<equation="{equation}">(a, b, c)'
    yield "float[2, 1, 3, 4] a, float[5, 4, 2] b, float[4] v", "y = MatMul(a, b) y2 = MatMul(v, b)"


def recurrences():
    lengths = "n = Constant<value = int32[3] {4, 1, 3}>()\n"
    for name, gates, extra, outputs in [
        ("RNN", 1, 'activations=["Relu", "Tanh"]', "y, y2"),
        ("GRU", 3, "linear_before_reset=1", "y, y2"),
        ("GRU", 3, "clip=0.5", "y, y2"),
        ("LSTM", 4, "clip=0.5", "y, y2, y3"),
        ("LSTM", 4, "input_forget=1", "y, y2, y3"),
    ]:
        size = 2 * gates
        yield (
            f"float[4, 3, 5] x, float[2, {size}, 5] w, float[2, {size}, 2] r, "
            f"float[2, {2 * size}] b, float[2, 3, 2] h",
            f'{lengths} {outputs} = {name}<hidden_size=2, direction="bidirectional", {extra}>'
            "(x, w, r, b, n, h)",
        )


def movement():
    x = "float[3, 4, 5] x"
    for mode in ("constant", "edge", "reflect", "wrap"):
        yield x, ints("p", 0, 2, 1, 1, 0, 3) + f'y = Pad<mode="{mode}">(x, p)'
        yield "float[2, 6] x", ints("p", 0, -2, 0, 3) + f'y = Pad<mode="{mode}">(x, p)'
        yield "float[2, 6] x", ints("p", 0, 2, -1, -3) + f'y = Pad<mode="{mode}">(x, p)'
    yield "float[5] x", "zero = Sub(x, x)\ny, y2, y3 = DynamicQuantizeLinear(zero)"
    yield x, ints("p", 0, -1, 2, 1, 2, -3) + "y = Pad(x, p)"
    yield (
        x,
        (
            ints("a", -1, 100)
            + ints("b", -(2**63) + 1, 0)
            + ints("c", 2, 0)
            + ints("d", -2, -1)
            + "y = Slice(x, a, b, c, d)"
        ),
    )
    yield (
        f"{x}, float[1, 2, 2] u",
        (
            "i = Constant<value = int64[1, 2, 2] {3, -1, 0, 1}>()\n"
            'y = ScatterElements<axis=1, reduction="add">(x, i, u)\n'
            "y2 = GatherElements<axis=1>(x, i)"
        ),
    )
    yield (
        f"{x}, float[2, 5] u",
        (
            "i = Constant<value = int64[2, 2] {-1, 2, 0, -4}>()\n"
            "y = ScatterND(x, i, u) y2 = GatherND(x, i)"
        ),
    )


def shapes_and_control_flow():
    x = "float[3, 4, 6] x"
    yield (
        x,
        ints("one", 1)
        + ints("two", 2)
        + ints("three", 3)
        + ints("open", -1)
        + """
        s = Shape(x)
        all = ReduceProd(s)
        last = Slice(s, two, three)
        half = Div(last, two)
        rest = Mod(all, three)
        same = Equal(rest, one)
        rows = Where(same, all, half)
        target = Concat<axis=0>(rows, open)
        y = Reshape(x, target)
        size = Cast<to=1>(last)
        root = Sqrt(size)
        y2 = Div(x, root)""",
    )
    yield (
        x,
        """
        n = Size(x)
        limit = Constant<value_int = 10>()
        large = Greater(n, limit)
        y = If(large) <
            then_branch = a () => (float[3, 4, 6] t) { t = Neg(x) },
            else_branch = b () => (float[3, 4, 6] e) { e = Abs(x) }>""",
    )
    yield (
        x,
        """
        limit = Constant<value_int = 2>()
        go = Constant<value = bool {1}>()
        y, y2 = Loop("", go, x) <
            body = b (int64 i, bool c, float[3, 4, 6] v)
                  => (bool on, float[3, 4, 6] w, float[4, 6] row) {
                on = Less(i, limit)
                w = Add(v, x)
                row = Gather(w, i)
            }>""",
    )
    yield (
        f"{x}, float[3, 6] s",
        """
        y, y2 = Scan(s, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[3, 6] v, float[3, 6] row) => (float[3, 6] w, float[3, 6] t) {
                w = Add(v, row)
                t = Tanh(w)
            }>""",
    )


def opset_11():
    x = "float[2, 3, 4] x"
    yield x, "y = Softmax(x) y2 = LogSoftmax<axis=0>(x) y3 = Hardmax(x)", 11
    yield x, "t = Unsqueeze<axes=[-1, 0]>(x) y = Squeeze<axes=[0]>(t)", 11
    yield x, "y, y2 = Split<axis=2, split=[1, 3]>(x) y3 = ReduceSum<axes=[0, 2]>(x)", 11


def signals():
    def number(name, value):
        return f"{name} = Constant<value_int = {value}>()\n"

    yield "float[2, 9, 3, 1] x", number("axis", 1) + 'y = DFT<onesided=1>(x, "", axis)'
    yield "float[2, 3, 6, 2] x", number("n", 10) + "y = DFT<inverse=1>(x, n)"
    yield "float[7, 3, 2] x", number("n", 4) + number("axis", 0) + "y = DFT(x, n, axis)"
    yield "float[2, 40, 1] x, float[8] w", number("step", 3) + "y = STFT<onesided=0>(x, step, w)"


@pytest.mark.parametrize(
    "family", [windows, signals, products, recurrences, movement, shapes_and_control_flow, opset_11]
)
def test_variants_match_onnxruntime(family):
    model = side_by_side({str(i): variant(*it) for i, it in enumerate(family())})
    inputs = random_inputs(model)
    assert_matches_onnxruntime(model, inputs, onnx_backend.run_model(model, inputs))


def test_local_functions_take_attributes_defaults_overloads_and_optional_inputs():
    model = parse("""
        g (float[8] x, float high) => (float[8] a, float[8] b, float[8] c) {
            a = local.Leak(x)
            b = local.Leak<slope = 0.5>(x, high)
            c = local.Leak:twice(x)
        }
        <domain: "local", opset_import: ["": 21]>
        Leak <slope: float = 0.25> (x, high) => (y) {
            t = LeakyRelu<alpha: float = @slope>(x)
            y = Clip(t, "", high)
        }
        <domain: "local", overload: "twice", opset_import: ["": 21, "local": 1]>
        Leak (x) => (y) { t = local.Leak<slope = 3.0>(x) y = Add(t, t) }""")
    inputs = random_inputs(model)
    assert_matches_onnxruntime(model, inputs, onnx_backend.run_model(model, inputs))
