"""`torch.compile(model, backend="autochunk")`."""

import pytest
import torch
from torch import nn

import autochunk
from support import Function, assert_matches, convnet, mlp


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def test_compiles_each_shape_under_the_limit(device, compilations):
    model, x = mlp(device)
    fast = torch.compile(model, backend="autochunk", options={"max_memory": "150KB"})
    for y in (x, x[:100], x + 1):
        assert_matches(fast(y), model(y))
    assert ["--max-memory=150KB" in flags for flags in compilations] == [True, True]


def test_changed_weights_are_seen_and_keep_their_strides(device):
    model, x = convnet(device)
    fast = torch.compile(model, backend="autochunk")
    fast(x)
    model[0].weight.mul_(2)
    model[1].running_var.add_(1)
    assert_matches(fast(x), model(x))
    assert model[0].weight.is_contiguous()


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        y = self.linear(x).relu_()
        values = torch.linalg.eigvalsh(y @ y.T).lgamma()
        x.add_(1)
        return (y.T * values).T.reshape(-1)


def test_an_unsupported_op_runs_in_pytorch_with_one_warning(device, compilations):
    model = nn.Sequential(Spectral()).to(device)
    x = torch.randn(3, 4, device=device) * 4
    theirs = x.clone()
    fast = torch.compile(model, backend="autochunk")
    with pytest.warns(UserWarning, match=r"eigvalsh.*test_backend\.py(.|\n)*max_memory") as warned:
        for _ in range(2):
            assert_matches((fast(x), x), (model(theirs), theirs), tolerance=1e-3)
    assert sum("AutoChunk" in str(warning.message) for warning in warned) == 1
    assert len(compilations) == 2


def test_an_impossible_limit_is_refused(device):
    model, x = mlp(device)
    with pytest.raises(autochunk.MemoryLimitError):
        torch.compile(model, backend="autochunk", options={"max_memory": 100})(x)


def test_an_unknown_option_is_refused():
    fast = torch.compile(Function(torch.neg), backend="autochunk", options={"maxmemory": 1})
    with pytest.raises(Exception, match="unknown options"):
        fast(torch.ones(2))


def test_backward_fails_and_is_not_skipped(device):
    model, x = mlp(device)
    with torch.enable_grad():
        loss = torch.compile(model, backend="autochunk")(x).sum()
        with pytest.raises(autochunk.AutoChunkError, match="compiled for inference"):
            loss.backward()
