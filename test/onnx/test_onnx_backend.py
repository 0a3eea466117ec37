"""`autochunk.onnx_backend` as a user meets it."""

import io
import subprocess

import numpy as np
import onnx
import pytest
import torch
from huggingface_hub import hf_hub_download
from onnx import helper
from onnx_helpers import assert_matches_onnxruntime, parse, reference

import autochunk
from autochunk import _native, onnx_backend

RESHAPE = """
    g (float[n, 6] x, float[n, 1] z, int64[2] shape) => (float[?, ?] y) {
        t = Add(x, z)
        y = Reshape(t, shape)
    }"""


def ones(*shape):
    return np.ones(shape, np.float32)


def relative_error(actual, wanted):
    return np.linalg.norm(actual - wanted) / np.linalg.norm(wanted)


def test_compiles_once_for_each_shape_and_each_value_that_decides_one(monkeypatch):
    compiled = []
    load = onnx_backend.load_mlir
    monkeypatch.setattr(onnx_backend, "load_mlir", lambda *it: compiled.append(it) or load(*it))
    model = onnx_backend.prepare(parse(RESHAPE))
    for call, (rows, shape) in enumerate([(2, [3, 4]), (2, [-1, 2]), (1, [-1, 2]), (2, [3, 4])]):
        x = np.arange(call, call + rows * 6, dtype=np.float32)[::-1].reshape(rows, 6)
        outputs = model.run({"shape": shape, "x": x, "z": ones(rows, 1)})
        np.testing.assert_array_equal(outputs["y"], (x + 1).reshape(shape), strict=True)
    assert len(compiled) == 3


def test_a_model_streams_from_the_host():
    random = np.random.default_rng(0)
    w, x = random.standard_normal((2, 256, 256), np.float32)
    model = parse("g (float[256, 256] x) => (float[256, 256] y) { y = MatMul(x, w) }", w=w)
    prepared = onnx_backend.prepare(model, max_memory=w.nbytes, on_host=True)
    assert relative_error(prepared.run(x)[0], x @ w) < 1e-5
    assert prepared.report.peak_bytes <= w.nbytes == prepared.report.download_bytes


def test_an_input_with_an_initializer_may_be_given():
    model = parse("g (float[2] w, float[2] x) => (float[2] y) { y = Sub(x, w) }", w=ones(2))
    prepared = onnx_backend.prepare(model)
    assert prepared.run(ones(2) * 5)[0].tolist() == [4, 4]
    assert prepared.run({"x": ones(2) * 5, "w": ones(2) * 3})[0].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("op", "updates", "bad"), [("ScatterElements", "1, 2", [[0, -3]]), ("ScatterND", "1", [[0, 4]])]
)
def test_a_scatter_out_of_range_is_an_error(op, updates, bad):
    inputs = f"float[2, 4] x, int64[1, 2] i, float[{updates}] u"
    model = parse(f"g ({inputs}) => (float[2, 4] y) {{ y = {op}(x, i, u) }}")
    x, u = np.zeros((2, 4), "f"), np.ones((1, 2) if "," in updates else 1, "f")
    prepared, good = onnx_backend.prepare(model), {"x": x, "i": np.array([[1, -1]]), "u": u}
    assert_matches_onnxruntime(model, good, prepared.run(good))
    with pytest.raises(IndexError, match="out of range"):
        prepared.run([x, np.array(bad), u])


def test_runs_a_node():
    node = helper.make_node("TopK", ["x", "k"], ["values", "indices"])
    values, indices = onnx_backend.run_node(node, [np.float32([3, 9, 5]), np.int64([2])])
    assert (values.tolist(), indices.tolist()) == ([9, 5], [1, 2])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([ones(2, 6)], "but got 1 inputs"),
        ({"x": ones(2, 6), "z": ones(2, 1), "size": [3, 4]}, "but got .*'size'"),
        ([ones(2, 5), ones(2, 1), [3, 4]], r"should be float32\[n=2, 6\], but is float32\[2, 5\]"),
        ([ones(2, 6), ones(3, 1), [3, 4]], r"'z' should be float32\[n=2, 1\]"),
        ([np.ones((2, 6)), ones(2, 1), [3, 4]], "but is float64"),
        ([ones(2, 6), ones(2, 1), [5, 4]], "12 elements cannot take the shape"),
    ],
)
def test_refuses_wrong_inputs(inputs, message):
    with pytest.raises(autochunk.AutoChunkError, match=message):
        onnx_backend.run_model(parse(RESHAPE), inputs)


def test_prepare_lists_every_unsupported_operator():
    model = parse("g (float[n] x) => (float y) { t = NonZero(x) y = Det(t) }")
    with pytest.raises(autochunk.UnsupportedOpError) as error:
        onnx_backend.prepare(model)
    assert [op.name for op in error.value.ops] == ["NonZero", "Det"]
    assert not onnx_backend.is_compatible(model)
    assert onnx_backend.is_compatible(parse(RESHAPE))


def test_refuses_a_device_that_is_not_there():
    with pytest.raises(autochunk.AutoChunkError, match="not available"):
        onnx_backend.prepare(parse(RESHAPE), "CUDA:99")


class SmallUNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.inner = nn.Sequential(
            nn.MaxPool2d(2),
            nn.ReflectionPad2d(1),
            nn.Conv2d(16, 32, 3),
            nn.GroupNorm(4, 32),
            nn.SiLU(),
            nn.Upsample(scale_factor=2, mode="bilinear"),
        )
        self.head = nn.Sequential(nn.Conv2d(48, 12, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, x):
        skip = self.stem(x)
        return self.head(torch.cat([skip, self.inner(skip)], 1))


@pytest.mark.filterwarnings("ignore")
def test_a_pytorch_export_compiles_from_the_command_line_under_a_limit(tmp_path):
    torch.manual_seed(0)
    exported = io.BytesIO()
    axes = {"x": {2: "height", 3: "width"}}
    example = (torch.randn(1, 3, 8, 8),)
    torch.onnx.export(
        SmallUNet().eval(), example, exported, input_names=["x"], dynamic_axes=axes, dynamo=False
    )
    model = onnx.load_from_string(exported.getvalue())
    x = torch.randn(1, 3, 126, 94)
    (tmp_path / "m.onnx").write_bytes(exported.getvalue())
    flags = ["--dim", "height=126,width=94", "--max-memory=50%", "--target=cpu"]
    tool = _native.find("bin/autochunk-compile")
    subprocess.run([tool, tmp_path / "m.onnx", *flags, "-o", tmp_path / "m"], check=True)

    compiled = autochunk.load(tmp_path / "m")
    assert compiled.report.peak_bytes <= compiled.report.unchunked_bytes / 2
    assert_matches_onnxruntime(model, {"x": x.numpy()}, [compiled(x).numpy()])


@pytest.mark.parametrize("name", ["?", "", "unk", "None", "-1", -1, -2])
def test_unknown_sizes_need_not_be_equal(name):
    ends = ([onnx.helper.make_tensor_value_info(it, 1, [name, name])] for it in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Neg", ["x"], ["y"])], "neg", *ends)
    x = np.arange(15, dtype=np.float32).reshape(3, 5)
    np.testing.assert_array_equal(onnx_backend.run_model(onnx.helper.make_model(graph), [x])[0], -x)


def test_minilm_matches_onnxruntime_under_a_limit():
    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    ids = np.random.default_rng(0).integers(1000, 30000, (4, 200))
    mask = (np.arange(200) < np.array([[200], [131], [7], [64]])).astype(np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    prepared = onnx_backend.prepare(model, max_memory="50%")
    (actual,) = prepared.run(inputs)
    assert prepared.report.peak_bytes <= prepared.report.unchunked_bytes / 2
    assert relative_error(actual, reference(model, inputs)[0]) < 1e-5
