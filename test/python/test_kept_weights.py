"""The copies of weights that stay on the device are never stale, and count in the limit."""

import gc

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import autochunk
from autochunk._native import host, sides
from autochunk._streaming.residence import Block
from streaming import assert_as_eager
from support import Function


@pytest.fixture
def uploads(monkeypatch):
    """The name of each weight that has been copied to its place on the device."""
    names, upload = [], Block._upload

    def recording(self, index, x):
        names.append(self.contents.specs[index].name)
        upload(self, index, x)

    monkeypatch.setattr(Block, "_upload", recording)
    return names


def layers():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)), torch.randn(5, 64)


def _step(model):
    model[0].weight.grad = torch.ones(64, 64)
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def _load(assign):
    return lambda model: model.load_state_dict(layers()[0].state_dict(), assign=assign)


def _twice(model):
    """The second storage is likely to get the address of the one that was watched."""
    for _ in range(2):
        model[0].weight.data = model[0].weight.data * 2


CHANGES = {
    "in place": lambda m: m[0].weight.mul_(2),
    "data in place": lambda m: m[0].weight.data[3].add_(1),
    "data assigned": lambda m: setattr(m[0].weight, "data", torch.randn(64, 64)),
    "data assigned twice": _twice,
    "data transposed": lambda m: setattr(m[0].weight, "data", m[0].weight.data.T),
    "data repeated": lambda m: setattr(m[0].weight, "data", m[0].weight.data[1].expand(64, 64)),
    "swapped": lambda m: setattr(m[0].weight, "data", m[2].weight.data),
    "parameter": lambda m: setattr(m[0], "weight", nn.Parameter(torch.randn(64, 64))),
    "set_": lambda m: m[0].weight.set_(torch.randn(64, 64)),
    "storage": lambda m: m[0].weight.untyped_storage().fill_(0),
    "load": _load(assign=False),
    "load by assignment": _load(assign=True),
    "state_dict": lambda m: m.state_dict()["0.weight"].neg_(),
    "optimiser": _step,
    "numpy": lambda m: m[0].weight.detach().numpy().fill(0.1),
    "shared": lambda m: m.share_memory()[0].weight.data.neg_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_in_the_next_call(change, link):
    model, x = layers()
    fast = link.compile(model, max_memory=None)
    before = fast(x)
    assert fast.report.kept_bytes >= fast.report.weight_bytes
    CHANGES[change](model)
    assert_as_eager(fast, model, x)
    assert not torch.allclose(fast(x), before)


def test_another_model_does_not_hide_a_change(link):
    model, x = layers()
    both = [link.compile(model, (x,), max_memory=None) for _ in range(2)]
    model[0].weight.data.mul_(2)
    for fast in both:
        assert_as_eager(fast, model, x)


def test_only_what_has_changed_is_uploaded(link, uploads):
    model, x = layers()
    model[0].register_buffer("view", torch.randn(1, 64)[0])
    model[0].register_forward_hook(lambda self, _, y: y * self.view)
    state = model.state_dict()
    fast = link.compile(model, (x,), max_memory=None)
    assert sorted(uploads) == sorted(state)
    uploads.clear()
    for _ in range(2):
        assert_as_eager(fast, model, x)
        model(x)
    state["2.bias"].add_(1)
    for _ in range(2):
        assert_as_eager(fast, model, x)
    assert uploads == ["2.bias"]


@pytest.mark.parametrize("is_early", [True, False])
@pytest.mark.parametrize("export", [torch.Tensor.numpy, np.from_dlpack])
def test_a_pointer_that_is_out_may_write_at_any_time(export, is_early, link, uploads):
    model, x = layers()
    fast = link.compile(model, None if is_early else (x,), max_memory=None)
    array = export(model[0].weight.detach())
    for _ in range(3):
        array *= -1.5
        assert_as_eager(fast, model, x)
    del array
    assert_as_eager(fast, model, x)
    uploads.clear()
    fast(x)
    assert not uploads


def test_memory_that_numpy_owns_stays_numpys(link):
    model, x = layers()
    array = np.ones((64, 64), np.float32) / 64
    model[0].weight.data = torch.from_numpy(array)
    fast = link.compile(model, (x,), max_memory=None)
    array[3] = -1
    assert model[0].weight[3, 0] == -1
    assert_as_eager(fast, model, x)


def _from_safetensors(state, path):
    safetensors.torch.save_file(state, path)
    return safetensors.torch.load_file(path)


def _from_torch(mmap):
    return lambda state, path: torch.save(state, path) or torch.load(path, mmap=mmap)


@pytest.mark.parametrize("read", [_from_safetensors, _from_torch(True), _from_torch(False)])
def test_a_checkpoints_weights_are_kept(read, link, uploads, tmp_path):
    model, x = layers()
    model.load_state_dict(read(model.state_dict(), tmp_path / "weights"), assign=True)
    fast = link.compile(model, (x,), max_memory=None)
    assert len(uploads) == 4
    model[0].weight.data.neg_()
    for _ in range(2):
        assert_as_eager(fast, model, x)
    assert uploads[4:] == ["0.weight"]


def test_a_mapping_that_another_holds_is_read_in_place(link, tmp_path):
    model, x = layers()
    state = _from_safetensors(model.state_dict(), tmp_path / "weights")
    model.load_state_dict(state, assign=True)
    fast = link.compile(model, (x,), max_memory=None)
    state["0.weight"].neg_()
    assert torch.equal(model[0].weight, state["0.weight"])
    assert_as_eager(fast, model, x)


def test_a_mapping_stays_if_the_host_has_no_room(link, tmp_path, monkeypatch):
    model, x = layers()
    model.load_state_dict(_from_safetensors(model.state_dict(), tmp_path / "weights"), assign=True)
    address = sides.address_of(model[0].weight)
    monkeypatch.setattr(host, "free_bytes", lambda: 1000)
    fast = link.compile(model, (x,), max_memory=None, max_host_memory="1MiB")
    model[0].weight.data.neg_()
    assert_as_eager(fast, model, x)
    assert sides.address_of(model[0].weight) == address


@pytest.mark.slow
def test_a_pretrained_models_weights_are_kept(link, uploads, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)
    model, ids = transformers.BertModel.from_pretrained(tmp_path), torch.randint(32, (2, 5))
    fast = link.compile(model, (ids,), max_memory=None)
    assert set(uploads) >= dict(model.named_parameters()).keys()
    uploads.clear()
    assert_as_eager(fast, model, ids)
    assert not uploads
    assert fast.device == torch.device("cpu")


def test_they_are_given_back(link):
    model, x = layers()
    gc.collect()
    before = link.held_bytes()
    fast = link.compile(model, (x,), max_memory=None)
    assert 0 < link.held_bytes() - before <= fast.report.kept_bytes
    autochunk.release(fast)
    assert link.held_bytes() == before
    assert_as_eager(fast, model, x)
    assert link.held_bytes() > before
    del fast
    assert link.held_bytes() == before
    with pytest.raises(TypeError, match="takes a compiled model, not Sequential"):
        autochunk.release(model)


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(*(nn.Linear(128, 128) for _ in range(3))) for _ in range(2)
        )

    def forward(self, x):
        return self.second(self.first(x))

    def encode(self, x):
        return self.first(x)

    def decode(self, x):
        return self.second(x)


def test_one_limit_covers_all_of_a_models_programs(link):
    model, limit = Halves(), 300_000
    fast = link.compile(model, max_memory=limit)
    with link.within(limit):
        for name, rows in 2 * [("encode", 4), ("decode", 4), ("forward", 4), ("forward", 150)]:
            x = torch.randn(rows, 128)
            torch.testing.assert_close(getattr(fast, name)(x), getattr(model, name)(x))
            assert fast.report.kept_bytes


def test_programs_keep_their_weights_while_there_is_room(link, uploads):
    model = Halves()
    fast = link.compile(model, max_memory="8MiB")
    for rows in (4, 4, 150):
        fast.decode(fast.encode(torch.randn(rows, 128)))
    assert sorted(uploads) == sorted(model.state_dict())


def test_a_constant_of_one_program_is_not_anothers(link):
    model = Function(lambda x, start: x + torch.tensor([start + i for i in range(300)]))
    fast, x = link.compile(model, max_memory=None), torch.zeros(300)
    for start in (True, False, True):
        assert torch.equal(fast(x, start), model(x, start))
