"""`autochunk.export`, and what it refuses."""

import inspect
import pickle
import re
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import autochunk
import unet
from autochunk import _native
from autochunk._api.compile import describe, example_call
from autochunk._state.numbers import Changes
from autochunk._tracing.trace import Request, trace
from autochunk._translation.capture import Capture
from support import Function, convnet


def verify(path):
    tool = _native.find("bin/autochunk-opt")
    return subprocess.run([tool, path], check=True, capture_output=True, text=True).stdout


def unsupported_ops(model, args, tmp_path):
    with pytest.raises(autochunk.UnsupportedOpError) as refusal:
        autochunk.export(model, args, tmp_path / "model.mlir")
    assert list(tmp_path.iterdir()) == []
    return refusal.value


def test_writes_a_module_and_its_weights(tmp_path):
    model, x = convnet()
    path = tmp_path / "new folder" / "modèle 'a'.mlir"
    autochunk.export(model.to(memory_format=torch.channels_last), (x,), path)
    assert verify(path).count("graph.conv") == 2
    stored = safetensors.torch.load_file(path.with_suffix(".safetensors"))
    expected = {k: v for k, v in model.state_dict().items() if "num_batches" not in k}
    torch.testing.assert_close(stored, expected, rtol=0, atol=0)
    assert len(list(path.parent.iterdir())) == 2


def test_the_example_is_current(tmp_path):
    autochunk.export(*unet.build(), tmp_path / "unet.mlir", weights=False)
    assert [path.name for path in tmp_path.iterdir()] == ["unet.mlir"]
    committed = Path(unet.__file__).with_suffix(".mlir").read_text()
    assert (tmp_path / "unet.mlir").read_text() == committed, "run: python examples/unet.py"
    assert re.search(r'graph\.attention .* loc\("attention"\("unet\.py":\d+:0\)\)', committed)


def test_names_stay_text(tmp_path):
    name = 'a"b\\%0 {é}\n'
    model = nn.Sequential()
    model.add_module(name, nn.Linear(2, 2))
    autochunk.export(model, torch.ones(2), tmp_path / "model.mlir")
    assert "graph.matmul" in verify(tmp_path / "model.mlir")
    assert f"{name}.bias" in safetensors.torch.load_file(tmp_path / "model.safetensors")


def test_tied_weights_are_stored_once(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    autochunk.export(model, torch.tensor([1]), tmp_path / "model.mlir")
    assert len(safetensors.torch.load_file(tmp_path / "model.safetensors")) == 1


def test_never_runs_the_model(tmp_path):
    terabytes = Function(lambda x: (x[:, None] * x).softmax(1).sum(0))
    autochunk.export(terabytes, torch.ones(2**21), tmp_path / "model.mlir")
    assert "tensor<2097152x2097152xf32>" in verify(tmp_path / "model.mlir")


def test_a_model_on_the_meta_device_exports_without_weights(tmp_path):
    autochunk.export(*convnet("meta"), tmp_path / "model.mlir", weights=False)
    assert "graph.conv" in verify(tmp_path / "model.mlir")


class Spectral(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x) + torch.rand_like(x)


def test_lists_every_unsupported_op_with_its_place(tmp_path):
    model = nn.ModuleDict({"inner": Spectral(), "drop": nn.Dropout()})
    model.forward = lambda x: model.drop(model.inner(x)).nonzero().float().cos()
    error = unsupported_ops(model, torch.eye(3), tmp_path)
    assert [(op.name.split(".")[1], op.module) for op in error.ops] == [
        ("linalg_eigvalsh", "inner"),
        ("rand_like", "inner"),
        ("dropout", "drop"),
        ("nonzero", "ModuleDict"),
    ]
    line = inspect.getsourcelines(Spectral.forward)[1] + 1
    assert f"in inner (test_export.py:{line})" in str(error)
    assert "call model.eval()" in str(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_names_a_padding_that_wraps_what_it_crops(tmp_path):
    model = Function(lambda x: nn.functional.pad(x, (3, -4), mode="circular"))
    assert "wraps more" in str(unsupported_ops(model, torch.ones(1, 1, 6), tmp_path))


def test_names_control_flow_on_values(tmp_path):
    model = nn.Sequential(Function(lambda x: x if x.sum() > 0 else -x))
    (op,) = unsupported_ops(model, torch.ones(3), tmp_path).ops
    assert (op.name, op.module, op.file) == ("control flow", "0", "test_export.py")


@pytest.mark.parametrize(
    ("state", "advance"),
    [
        (torch.zeros(1), lambda self: setattr(self, "count", self.count + 1)),
        (nn.Buffer(torch.zeros(1)), lambda self: setattr(self, "count", self.count.repeat(2))),
    ],
)
def test_state_that_the_graph_would_freeze_is_refused(state, advance, tmp_path):
    model = Function(lambda self, x: (advance(self), x * self.count)[1], count=state)
    with pytest.raises(autochunk.AutoChunkError, match="carries count"):
        autochunk.export(model, torch.ones(1), tmp_path / "model.mlir")


def test_an_attribute_that_is_only_written_or_converted_is_no_state(tmp_path):
    def forward(self, x):
        self.latest, self.table = x + 1, self.table.to(x)
        return x * self.table

    model = Function(forward, latest=torch.zeros(1), table=nn.Buffer(torch.ones(1)))
    autochunk.export(model, torch.ones(1), tmp_path / "model.mlir")
    assert "graph.map mul" in verify(tmp_path / "model.mlir")


def test_an_unused_op_need_not_be_supported(tmp_path):
    model = Function(lambda x: (torch.rand_like(x), x + 1)[1])
    autochunk.export(model, torch.ones(3), tmp_path / "model.mlir")
    assert "graph.map add" in verify(tmp_path / "model.mlir")


@pytest.mark.parametrize(
    ("model", "args", "error", "message"),
    [
        (nn.ReLU, (torch.ones(2),), TypeError, "must be a torch.nn.Module"),
        (nn.ReLU(), {"input": torch.ones(2)}, TypeError, "kwargs="),
        (nn.Linear(2, 2), torch.ones(2).half(), autochunk.AutoChunkError, "must have one type"),
        (nn.Identity(), torch.ones(2).to(torch.float8_e5m2), autochunk.AutoChunkError, "float8"),
        (Function(lambda x: None), torch.ones(2), autochunk.AutoChunkError, "returns no tensor"),
        (Function(lambda x: x.item()), torch.ones(1), autochunk.AutoChunkError, "Python number"),
        (
            Function(lambda x, cache: cache.append(x) or x),
            (torch.ones(2), []),
            autochunk.AutoChunkError,
            "among its arguments",
        ),
    ],
)
def test_a_refusal_leaves_the_earlier_file(model, args, error, message, tmp_path):
    path = tmp_path / "model.mlir"
    path.write_text("earlier")
    with pytest.raises(error, match=message):
        autochunk.export(model, args, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("flatten", "survives"),
    [(lambda y: y.view(2, -1), False), (lambda y: y.view(2, 2, -1), True), (torch.flatten, True)],
)
@pytest.mark.parametrize("training", [False, True])
def test_knows_whether_filters_can_be_restrided(flatten, survives, training):
    model, x = convnet()
    model.append(Function(flatten))
    subject, entry = describe(model, training=training)
    with torch.set_grad_enabled(training):
        request = Request.of(entry.parameters, example_call(entry, x, None), training=training)
    traced, recording, binding = trace(subject, request, [model], Changes())
    filters = Capture(subject, request, traced, recording).filters
    assert filters == ["0.weight", "3.weight"]
    assert traced.survives_channels_last(filters, request, binding, ()) == survives
