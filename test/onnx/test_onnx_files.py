"""`autochunk-translate --import-onnx` on good and bad files."""

import subprocess

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import TensorProto, helper
from onnx_helpers import parse

from autochunk import _native

WEIGHT = np.arange(12, dtype=np.float32).reshape(3, 4)


def linear():
    return parse('g (float[2, 3] x) => (float[2, 4] y) { ["fc"] y = MatMul(x, w) }', w=WEIGHT)


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "a model's földer"
    path.mkdir()
    return path


def translate(folder, model, *flags):
    if model is not None:
        data = model if isinstance(model, bytes) else model.SerializeToString()
        (folder / "m.onnx").write_bytes(data)
    tool = _native.find("bin/autochunk-translate")
    command = [tool, "--import-onnx", folder / "m.onnx", "-o", folder / "m.mlir", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def imported(folder, model, *flags):
    result = translate(folder, model, *flags)
    assert result.returncode == 0, result.stderr
    return (folder / "m.mlir").read_text()


def refusal(folder, model, *flags):
    result = translate(folder, model, *flags)
    assert result.returncode == 1, result.stderr
    assert "m.onnx" in result.stderr
    assert not list(folder.glob("m.mlir*")) + list(folder.glob("m.safetensors*"))
    return result.stderr


def weights(folder):
    return safetensors.numpy.load_file(folder / "m.safetensors")


def with_external_weight(**entries):
    model = linear()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


def test_writes_a_module_that_parses_with_names_locations_and_used_weights(folder):
    model = linear()
    model.graph.initializer.append(helper.make_tensor("unused", TensorProto.STRING, [1], [b"a"]))
    text = imported(folder, model)
    for part in ('loc("fc")', 'graph.name = "x"', 'graph.name = "y"', '= "m.safetensors"'):
        assert part in text
    np.testing.assert_equal(weights(folder), {"w": WEIGHT})
    subprocess.run([_native.find("bin/autochunk-opt"), folder / "m.mlir"], check=True)


def test_names_the_weights_relative_to_the_output(folder):
    text = imported(folder, linear(), f"--weights={folder.parent / 'w.safetensors'}")
    assert 'graph.weights = "../w.safetensors"' in text
    assert (folder.parent / "w.safetensors").exists()


@pytest.mark.parametrize(
    "dtype", ["float16", "float64", "bool", "int8", "uint16", "uint32", "int64"]
)
def test_reads_tensors_from_typed_fields(folder, dtype):
    values = np.arange(-20, 20).astype(dtype)
    code = helper.np_dtype_to_tensor_dtype(values.dtype)
    model = parse("g () => (float[40] y) { y = Cast<to=1>(w) }")
    model.graph.initializer.append(helper.make_tensor("w", code, [40], values))
    imported(folder, model)
    np.testing.assert_array_equal(weights(folder)["w"], values, strict=True)


def test_keeps_constants_of_one_name_apart(folder):
    model = parse("g (float[2] x) => (float[2] y) { a = Add(x, w) y = Mul(a, v) }", w=WEIGHT[0, :2])
    tensor = onnx.numpy_helper.from_array(WEIGHT[1, :2])
    model.graph.node.insert(0, helper.make_node("Constant", [], ["v"], name="w", value=tensor))
    imported(folder, model)
    assert sorted(it.tolist() for it in weights(folder).values()) == [[0, 1], [4, 5]]


def test_keeps_layers_whole_and_evaluates_shapes(folder):
    text = imported(folder, parse("""
        g (float[1, 4, 8, 8] x, float[4, 4, 3, 3] w, float[4] b) => (float[1, 4, 6, 6] y) {
            c = Conv(x, w)
            n = GroupNormalization<num_groups=2>(c, b, b)
            two = Constant<value_floats = [1.0, 1.0, 2.0, 2.0]>()
            r = Resize(n, "", two)
            p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
            a = Attention<is_causal=1>(p, p, p)
            s = Shape(c)
            t = Reshape(a, s)
            y = Softmax(t)
        }""", opset=23))  # fmt: skip
    for op in ("conv", "norm", "resample", "pool", "attention", "softmax"):
        assert f"graph.{op} " in text
    assert "i64>" not in text


SYMBOLIC = "g (float[batch, tokens, ?] x, float[batch, 1, 1] z) => (float y) { y = Add(x, z) }"


def test_binds_symbolic_and_unnamed_dimensions(folder):
    text = imported(folder, parse(SYMBOLIC), "--dim", "batch=2,tokens=7", "--dim=x:2=5")
    assert "-> tensor<2x7x5xf32>" in text


@pytest.mark.parametrize("name", ["?", "unk", "None", "-1"])
def test_placeholders_are_bound_one_by_one(folder, name):
    model = parse("g (float[a, b] x) => (float y) { y = Neg(x) }")
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_param = name
    assert '--dim "x:1=SIZE"' in refusal(folder, model, "--dim=x:0=3")
    assert "-> tensor<3x5xf32>" in imported(folder, model, "--dim=x:0=3,x:1=5")
    assert "-> tensor<4x4xf32>" in imported(folder, model, f"--dim={name}=4")


@pytest.mark.parametrize(
    ("flag", "messages"),
    [
        ("batch=2", ['"tokens": it is unbound', '--dim "x:2=SIZE"']),
        ("batch=2,tokens=1,x:2=1,token=3", ['"token": no input has']),
        ("batch", ["takes NAME=SIZE"]),
        ("batch=-1", ["takes NAME=SIZE"]),
        ("batch=1,batch=2", ["two sizes"]),
        (f"batch={2**40},tokens={2**40},x:2=1", ["too large"]),
    ],
)
def test_refuses_wrong_dimensions(folder, flag, messages):
    errors = refusal(folder, parse(SYMBOLIC), "--dim", flag)
    assert all(message in errors for message in messages), errors


def test_lists_everything_unsupported_at_once(folder):
    errors = refusal(folder, parse("""
        g (float[4] x, string[1] s) => (float y) {
            ["first"] a = NonZero(x)
            b = Relu(a)
            ["second"] c = NonZero(b)
            d = local.Mystery(c)
            e = Relu<twist=1>(x)
            f = Relu(x, x)
            y = If(d) <then_branch = t () => (float u) { u = Det(x) },
                       else_branch = t () => (float u) { u = Abs(x) }>
        }"""))  # fmt: skip
    assert [line.split("m.onnx: ")[1] for line in errors.splitlines()] == [
        'input "s": unsupported element type string',
        'NonZero "first", "second": unsupported operator',
        'local.Mystery "d": unsupported operator',
        'Relu "e": unsupported attribute "twist"',
        'Relu "f": unsupported input 1',
        'Det "u": unsupported operator',
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, ghost)", '"ghost" is not defined'),
        ("z = Relu(x)", '"y" is not defined'),
        ("y = Add(x)", "input 1 is missing"),
        ("y = MatMul(x, x)", "float[2, 3] cannot be multiplied by float[2, 3]"),
        ("t = Transpose(x) y = Add(x, t)", "do not broadcast"),
        ("t = Cast<to=7>(x) y = Add(x, t)", "differ in type"),
        ("y = Cast<to=7>(x)", "declared as float, but computed as int64[2, 3]"),
        ("y = Softmax<axis=2>(x)", "has no axis 2"),
        ("y = Softmax<axis=1.0>(x)", "axis is of the wrong kind"),
        ("y = Transpose<perm=[0, 0]>(x)", "repeat"),
        ("y = Conv(x, x)", "has no spatial axis"),
        ("s = Constant<value_ints=[4, -1]>() y = Reshape(x, s)", "6 elements cannot take"),
        ("s = Cast<to=7>(x) y = Reshape(x, s)", 'depends on the inputs ["x"]'),
        ("i = Constant<value_int=2>() y = Gather(x, i)", "has no 1 elements from 2"),
        (f"s = Constant<value_ints=[{2**62}, 4]>() y = ConstantOfShape(s)", "too large"),
    ],
)
def test_refuses_a_malformed_graph(folder, body, message):
    assert message in refusal(folder, parse(f"g (float[2, 3] x) => (float y) {{ {body} }}"))


def test_refuses_a_recursive_function(folder):
    model = parse("""
        g (float[1] x) => (float[1] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        F (x) => (y) { t = local.F(x) y = local.F(t) }""")
    assert "nests more than 64" in refusal(folder, model)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"module {}\n", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (linear().SerializeToString()[:60], "truncated"),
        (linear().graph.initializer[0].SerializeToString(), "not an ONNX model"),
    ],
    ids=["empty", "text", "pointer", "truncated", "tensor"],
)
def test_refuses_a_file_that_is_no_model(folder, data, message):
    assert message in refusal(folder, data)


@pytest.mark.parametrize(
    ("dims", "message"),
    [([3, 5], "has 48 bytes of data"), ([-3, -4], "negative"), ([2**62, 4], "too large")],
)
def test_refuses_a_tensor_that_does_not_fit_its_shape(folder, dims, message):
    model = linear()
    model.graph.initializer[0].dims[:] = dims
    assert message in refusal(folder, model)


def test_a_refusal_leaves_earlier_output_alone(folder):
    text = imported(folder, linear())
    assert translate(folder, parse(SYMBOLIC)).returncode == 1
    assert (folder / "m.mlir").read_text() == text
    np.testing.assert_equal(weights(folder), {"w": WEIGHT})


def test_reports_weights_that_cannot_be_written(folder):
    assert "nowhere" in refusal(folder, linear(), f"--weights={folder / 'nowhere' / 'w'}")


def test_reads_external_data(folder):
    (folder / "data").mkdir()
    (folder / "data" / "w 1.bin").write_bytes(b"pad" + WEIGHT.tobytes() + b"more")
    imported(folder, with_external_weight(location="data/w 1.bin", offset=3, length=48))
    np.testing.assert_equal(weights(folder), {"w": WEIGHT})


def test_reads_external_data_from_a_cache_of_links(folder):
    blobs = folder.parent / "blobs"
    blobs.mkdir()
    (blobs / "1").write_bytes(with_external_weight(location="w.bin").SerializeToString())
    (blobs / "2").write_bytes(WEIGHT.tobytes())
    (folder / "m.onnx").symlink_to("../blobs/1")
    (folder / "w.bin").symlink_to("../blobs/2")
    imported(folder, None)
    np.testing.assert_equal(weights(folder), {"w": WEIGHT})


@pytest.mark.parametrize("location", ["../w.bin", "{parent}/w.bin", "link.bin", "up/w.bin"])
def test_refuses_external_data_outside_the_folder(folder, location):
    (folder.parent / "w.bin").write_bytes(WEIGHT.tobytes())
    (folder / "link.bin").symlink_to("../w.bin")
    (folder / "up").symlink_to("..")
    model = with_external_weight(location=location.format(parent=folder.parent))
    assert "outside the model's folder" in refusal(folder, model)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone.bin"}, "cannot open"),
        ({"location": "."}, "is not a file"),
        ({"offset": 1}, "is truncated"),
        ({"offset": 2**64 - 8}, "is truncated"),
        ({"offset": -1}, 'has the offset "-1"'),
        ({"length": 2**70}, "has the length"),
        ({"length": 44}, "has 44 bytes of data"),
    ],
)
def test_refuses_external_data_that_does_not_fit(folder, entries, message):
    (folder / "w.bin").write_bytes(WEIGHT.tobytes())
    assert message in refusal(folder, with_external_weight(**{"location": "w.bin", **entries}))
