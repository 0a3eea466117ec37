"""A model on the host runs on the device, and the limit is its whole footprint."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from torch import nn

import autochunk
from autochunk._native import host, runtime, sides
from benchmarks.measure import relative_error
from streaming import assert_as_eager, on_host
from support import Function, assert_matches, convnet, needs_gpu, take_step

LIMIT = 300_000


def deep():
    """Its weights are over three times `LIMIT`."""
    model = nn.Sequential(*(x for _ in range(16) for x in (nn.Linear(128, 128), nn.LayerNorm(128))))
    return model.eval(), torch.randn(24, 128)


def test_weights_larger_than_the_limit_stream(link):
    model, x = deep()
    addresses, expected = list(map(sides.address_of, model.parameters())), model(x)
    with link.within(LIMIT):
        fast = link.compile(model, (x,), max_memory=LIMIT)
        assert_as_eager(fast, model, x)
    report = fast.report
    assert report.upload_bytes + report.kept_bytes >= report.weight_bytes > 3 * LIMIT
    assert report.download_bytes == x.nbytes
    assert "uploads" in str(report)
    assert addresses == list(map(sides.address_of, model.parameters()))
    assert torch.equal(model(x), expected)


def test_inputs_and_outputs_larger_than_the_limit_stream(link):
    model = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.Conv2d(8, 4, 3))
    x = torch.randn(1, 4, 400, 400)
    with link.within(x.nbytes // 2):
        assert_as_eager(link.compile(model, max_memory=x.nbytes // 2), model, x)


def test_each_tensor_may_be_on_either_side(link):
    model = Function(lambda self, x, y, t: (self.net(x) * t, y + 1), net=deep()[0][:4])
    x, y, t = torch.randn(24, 128), torch.randn(3), torch.tensor(2.0)
    fast = link.compile(model, max_memory=LIMIT)
    assert_as_eager(fast, model, x, y, t)
    assert_as_eager(fast, model, x, link.put(y), t)
    link.move(model.net[0].weight)
    assert_as_eager(fast, model, link.put(x), link.put(y), t)


def test_functions_and_methods_stream(link):
    (model, x), table = deep(), torch.randn(128, 128)
    for function in (lambda y: model(y) @ table, model.forward):
        with link.within(LIMIT):
            fast = link.compile(function, max_memory=LIMIT)
            assert_matches(fast(x), function(x))
            autochunk.release(fast)


def test_layouts_are_read_as_they_lie(link, tmp_path):
    model, x = convnet()
    model.to(memory_format=torch.channels_last)
    link.move(model[3].weight)
    strides = [w.stride() for w in model.parameters()]
    fast = link.compile(model, max_memory=None)
    image = torch.randn(2, 12, 10, 3).permute(0, 3, 1, 2)
    gaps, odd = link.put(torch.randn(2, 3, 12, 20))[..., ::2], link.put(torch.randn(721))[1:]
    for y in (image, link.put(image), gaps, odd.view(x.shape), on_host(gaps)[:1].expand(x.shape)):
        autochunk.release(fast)
        assert_as_eager(fast, model, y)
        autochunk.release(fast)
        with link.within(fast.report.peak_bytes):
            fast(y)
    assert strides == [w.stride() for w in model.parameters()]
    fast.save(tmp_path / "saved")
    loaded = autochunk.load(tmp_path / "saved")
    assert_as_eager(loaded, model, x)
    assert_as_eager(loaded, model, link.put(x))


def test_what_the_model_changes_stays_on_its_side(link):
    def forward(self, x, total, cache):
        self.latest = y = self.norm(x) * self.scale
        cache.append(y + 1)
        total += y[0]
        return y

    model = Function(forward, norm=nn.BatchNorm1d(4), scale=1.0)
    twin, fast = copy.deepcopy(model), link.compile(model, max_memory=None)
    x, totals, caches = torch.randn(5, 4), [torch.zeros(4), torch.zeros(4)], ([], [])
    for scale in (1.5, 2.5, 3.5):
        model.scale = twin.scale = scale
        y = fast(link.put(x), totals[0], caches[0])
        assert_matches(y.cpu(), twin(x, totals[1], caches[1]))
    assert_matches(
        (totals[0], on_host(caches[0]), model.latest), (totals[1], caches[1], twin.latest)
    )
    assert_matches(model.state_dict(), twin.state_dict())
    assert [sides.is_on_host(x) for x in (model.latest, caches[0][0], y)] == [True, False, False]


def test_a_call_is_done_with_the_hosts_tensors_when_it_returns(link):
    model, x = deep()
    fast, y = link.compile(model, max_memory=LIMIT), link.put(x)
    for _ in range(4):
        expected, result = model(x), fast(y)
        for weight in model.parameters():
            weight.neg_()
        assert_matches(result.cpu(), expected)


def test_threads_share_a_model(link):
    model, x = deep()
    fast, inputs = link.compile(model, max_memory=LIMIT), [x, x[:3], -x, x[3:6]] * 4
    with ThreadPoolExecutor(4) as pool:
        assert_matches(list(pool.map(fast, inputs)), list(map(model, inputs)))


def test_saving_loading_and_copying(link, tmp_path):
    model, x = deep()
    fast = link.compile(model, (x,), max_memory=LIMIT)
    fast(x[:3])
    fast.save(tmp_path / "saved")
    fast.save_report(tmp_path / "report.html")
    autochunk.release(fast)
    for make in (
        lambda: autochunk.load(tmp_path / "saved"),
        lambda: pickle.loads(pickle.dumps(fast)),
    ):
        with link.within(LIMIT):
            other = make()
            for y in (x, x[:3], x):
                assert_as_eager(other, model, y)
            autochunk.release(other)
    with pytest.raises(autochunk.AutoChunkError, match="input input to be on the host"):
        autochunk.load(tmp_path / "saved")(link.put(x))


def test_export_marks_what_is_on_the_host(link, tmp_path):
    model, x = convnet()
    link.move(model[0].bias)
    autochunk.export(model.train(), (x,), tmp_path / "model.mlir", device=link.device)
    text = (tmp_path / "model.mlir").read_text()
    for part in ('"0.weight" on host', '"1.running_mean" on streamed', '"0.bias" :'):
        assert part in text
    assert text.count("graph.host") == text.count("graph.name")


@pytest.mark.slow
def test_the_backend_streams(link):
    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return self.second(x) + torch.arange(128, device=x.device)

    model, x = Function(forward, first=deep()[0][:8], second=deep()[0][:6]), torch.randn(24, 128)
    options = {"device": link.device, "max_memory": LIMIT}
    with link.within(LIMIT):
        assert_as_eager(torch.compile(model, backend="autochunk", options=options), model, x)
    torch._dynamo.reset()


def test_a_host_that_is_too_small_is_named(link, monkeypatch):
    model, x = deep()
    monkeypatch.setattr(host, "free_bytes", lambda: 1000)
    with pytest.raises(autochunk.AutoChunkError, match="results take 12,288 bytes on the host"):
        link.compile(model, (x,))


def test_pins_end_before_their_memory_does(link, monkeypatch):
    pinned, pin = set(), runtime.pin

    def recording(device, address, size):
        unpin = pin(device, address, size)
        pinned.add(address)
        return lambda: (unpin(), pinned.remove(address))

    def addresses(*layers):
        return {sides.address_of(w) for i in layers for w in model[i].parameters()}

    monkeypatch.setattr(runtime, "pin", recording)
    model, x = deep()[0][:4], deep()[1]
    fast = link.compile(model, (x,), max_memory="min")
    assert pinned == addresses(0, 1, 2, 3)
    assert link.device == "cpu" or model[0].weight.is_pinned()
    assert_matches(copy.deepcopy(model).to(link.device)(x.to(link.device)).cpu(), model(x))
    assert torch.equal(model[0].weight.to(link.device).cpu(), model[0].weight)
    model[0].share_memory()
    model[1].double().float()
    assert pinned == addresses(2, 3)
    assert_as_eager(fast, model, x)
    assert pinned == addresses(0, 1, 2, 3)
    del fast
    assert not pinned


def test_a_refusal_to_pin_is_told_once(link, monkeypatch):
    monkeypatch.setenv("AUTOCHUNK_PINNING", "0")
    model, x = deep()
    fast = link.compile(model, max_memory=LIMIT, max_host_memory="1MiB")
    with pytest.warns(UserWarning, match="weights will stream more slowly") as heard:
        for y in (x, x, x[:3]):
            assert_as_eager(fast, model, y)
    assert sum("weights" in str(x.message) for x in heard) == 1


@pytest.mark.slow
def test_a_skip_spills_within_the_hosts_limit(link):
    def forward(self, x):
        skip = self.first(x).cumsum(0)
        return (skip * self.second(skip.sum(0))).softmax(0).sum(1)

    model = Function(forward, first=nn.Linear(4, 256), second=nn.Linear(256, 256))
    x, limits = torch.randn(4096, 4) / 100, {"max_memory": "min", "max_slowdown": 100}
    for limit in (0, 2**20, 2**24):
        fast = link.compile(model, max_host_memory=limit, **limits)
        assert_as_eager(fast, model, x, tolerance=1e-3)
        assert fast.report.host_bytes <= limit


def test_bad_options_are_refused(link):
    model, x = convnet()
    for options, error, message in (
        ({"device": "tpu"}, ValueError, "there is no device 'tpu'"),
        ({"device": "meta"}, ValueError, "runs on cpu and cuda"),
        ({"device": "cuda:99"}, autochunk.AutoChunkError, "PyTorch sees"),
        ({"max_host_memory": 1.5}, TypeError, "max_host_memory must be"),
        ({"max_host_memory": "lots", "device": link.device}, ValueError, "lots"),
    ):
        with pytest.raises(error, match=message):
            autochunk.compile(model, (x,), **options)
    with pytest.raises(autochunk.AutoChunkError, match=r"but 0\.weight is on meta"):
        link.compile(model.to("meta"), (x,))


@needs_gpu
def test_the_trace_is_that_of_the_model_on_the_gpu():
    def forward(self, x):
        y = self.linear(x.to(next(self.parameters()).device)) + (1 if x.is_cuda else 2)
        y = y * torch.tensor([0.5] * 300, device=x.device)[:8] + self.plain.to(y.device)
        return y, nn.functional.interpolate(y[None], scale_factor=1.7), y.sum().cpu()

    model = Function(forward, linear=nn.Linear(8, 8), plain=torch.randn(8))
    x, fast = torch.randn(4, 8), autochunk.compile(model, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        expected = copy.deepcopy(model).cuda()(x.cuda())
        assert_matches(fast(x.cuda()), expected, 1e-2)
        assert_matches(fast(x), on_host(expected), 1e-2)


def assert_same_gradients(fast, model, args):
    expected, found = take_step(on_host(model), on_host(args)), take_step(fast, args)
    for ours, theirs in zip(found, expected, strict=True):
        assert not ours or relative_error(ours, theirs) < 1e-4
    sources = [x for x in (*args, *model.parameters()) if x.requires_grad]
    assert list(map(sides.is_on_host, found[1])) == list(map(sides.is_on_host, sources))


@torch.enable_grad()
@pytest.mark.parametrize("on_device", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_lora_trains_on_a_model_larger_than_the_limit(on_device, link):
    config = peft.LoraConfig(r=2, target_modules=["0", "14", "30"], init_lora_weights=False)
    model, x = peft.get_peft_model(deep()[0], config), torch.randn(8, 128)
    trained = [w for w in model.parameters() if w.requires_grad]
    if on_device:
        link.move(*trained)
    fast = link.compile(model, max_memory=LIMIT, training=True)
    optimiser = torch.optim.SGD(trained, 0.01)
    with link.within(LIMIT + 20_000 * on_device):  # The gradients, too.
        for _ in range(2):
            assert_same_gradients(fast, model, (x,))
            fast(x).sin().sum().backward()
            with torch.no_grad():
                assert_as_eager(fast, model, x)
            optimiser.step()
            optimiser.zero_grad()


@torch.enable_grad()
@pytest.mark.slow
def test_a_whole_model_trains_on_the_host(link):
    model, x = convnet()
    model[0].bias = None  # Its gradient cancels out.
    fast = link.compile(model.train(), max_memory=None, training=True)
    assert_same_gradients(fast, model, (x.requires_grad_(),))
    noisy = link.compile(nn.Dropout(), max_memory=None, training=True)
    (y := noisy(x)).sum().backward()
    assert torch.equal(x.grad, 2.0 * (y != 0))
