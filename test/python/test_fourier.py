"""Complex numbers and Fourier transforms, against PyTorch."""

import copy
import functools

import pytest
import torch
from torch import fft, nn

import autochunk
from autochunk._state.snapshot import TensorType
from autochunk._tracing.record import Recorder
from streaming import assert_as_eager
from support import (
    Function,
    assert_matches,
    assert_same_step,
    assert_within_limit,
    compile_tightly,
    needs_gpu,
)

slow = pytest.mark.slow


def noise(*shape, device="cpu", dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype, device=device)


class Operator(nn.Module):
    """A layer of a Fourier neural operator."""

    def __init__(self, width=8, modes=4):
        super().__init__()
        self.lift, self.project = nn.Conv2d(1, width, 1), nn.Conv2d(width, 1, 1)
        self.weight = nn.Parameter(noise(width, width, modes, modes))

    def forward(self, x):
        spectrum, modes = fft.rfft2(self.lift(x)), self.weight.shape[-1]
        mixed = torch.zeros_like(spectrum)
        low = spectrum[..., :modes, :modes]
        mixed[..., :modes, :modes] = torch.einsum("bixy,ioxy->boxy", low, self.weight)
        return self.project(fft.irfft2(mixed, x.shape[-2:]).tanh())


class Separator(nn.Module):
    """Masks a spectrogram."""

    def __init__(self, size=64, **framing):
        super().__init__()
        self.framing = {"n_fft": size, **framing}
        self.window = nn.Parameter(torch.hamming_window(framing.get("win_length", size)))
        self.body = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 1, 1))

    def forward(self, wave):
        spectrum = torch.stft(wave, window=self.window, return_complex=True, **self.framing)
        mask = self.body(spectrum.abs()[:, None])[:, 0].sigmoid()
        return torch.istft(
            spectrum * mask, window=self.window, length=wave.shape[-1], **self.framing
        )


class Rotary(nn.Module):
    """As in Llama's reference code, with a complex result beside."""

    def __init__(self):
        super().__init__()
        self.turns = nn.Buffer(torch.polar(torch.ones(12, 4), torch.randn(12, 4)))
        self.gain = nn.Parameter(noise(4))

    def forward(self, x, z):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * self.turns).flatten(-2), z.conj() * self.gain


def doubled(model):
    for x in (*model.parameters(), *model.buffers()):
        x.data = x.data.to(torch.promote_types(x.dtype, torch.float64))
    return model


def every_transform(x, z):
    return [
        *(
            fft.fft(z),
            fft.ifft(z, 16, 0),
            fft.fft(x, norm="forward"),
            fft.rfft(x, 37, norm="ortho"),
        ),
        *(fft.irfft(z), fft.irfft(z, 7, 1), fft.hfft(z), fft.ihfft(x), fft.rfft(x, 1)),
        *(fft.rfftn(x, (4, 9), (2, 0)), fft.ifftn(z, norm="ortho"), fft.fftshift(fft.fft2(z))),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=slow)])
def test_transforms(dtype, device):
    args = noise(3, 5, 14, dtype=dtype), noise(3, 5, 6, dtype=dtype.to_complex())
    results = autochunk.compile(every_transform)(*(x.to(device) for x in args))
    # On a GPU, PyTorch reads the imaginary parts that it says it ignores.
    expected = [x.to(device) for x in every_transform(*args)]
    assert_matches(results, expected, 10 * torch.finfo(dtype).eps)


def test_a_gpus_transforms_are_traced_in_any_order_of_dimensions():
    recorder, gpu = Recorder(), torch.device("cuda", 0)
    with recorder.entered():
        like = TensorType((3, 5, 14, 2), (1, 3, 15, 210), torch.float32, gpu, None)
        x = recorder.placeholder(like, None)
        for dims in ((2, 0), (0, 1, 2), (3, 1, 0, 2)):
            z = recorder.call(fft.rfftn, (x, None, dims), {})
            assert (
                recorder.call(fft.irfftn, (z, [x.shape[d] for d in dims], dims), {}).shape
                == x.shape
            )


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "length", [2, 255, 400, 1009, 4096, 3**9, 65537, 2 * 65537, 3 << 18, 1 << 21]
)
def test_each_kind_of_length_fits_its_workspace(length, dtype, device):
    def transforms(x, z):
        """Those that are given a view read it where it lies, between two complex numbers."""
        shifted = x.flatten()[1 : length + 1]
        return fft.rfft(x), fft.irfft(z, length), fft.fft(z), fft.rfft(shifted)

    lines = max(300_000 // length, 2) | 1
    args = noise(lines, length, dtype=dtype), noise(lines, length, dtype=dtype.to_complex())
    expected = tuple(x.to(device) for x in transforms(*args))
    args = tuple(x.to(device) for x in args)
    for limit in (None, "10%"):
        fast = compile_tightly(transforms, args, limit=limit)
        for _ in range(2):
            assert_matches(fast(*args), expected, 50 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (Operator, (4, 1, 31, 45)),
        (Separator, (1, 20_000)),
        pytest.param(
            functools.partial(Separator, 51, hop_length=7, win_length=40), (2, 9000), marks=slow
        ),
    ],
)
def test_spectral_models_are_chunked(make, shape, device):
    model, x = make(), torch.randn(shape)
    expected = model(x).to(device)
    args = (x.to(device),)
    fast = autochunk.compile(model.to(device), args, max_memory="40%")
    assert_matches(fast(*args), expected)
    assert_within_limit(fast, args, device)


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (Rotary, [(2, 12, 8), (3, 4)]),
        pytest.param(Operator, [(3, 1, 10, 9)], marks=slow),
        pytest.param(Separator, [(2, 700)], marks=slow),
        pytest.param(lambda: Function(every_transform), [(3, 5, 14), (3, 5, 6)], marks=slow),
    ],
)
def test_gradients(make, shapes, device):
    model, types = doubled(make()).to(device), (torch.float64, torch.complex128)
    args = [noise(*x, device=device, dtype=y) for x, y in zip(shapes, types, strict=False)]
    args = tuple(x.requires_grad_() for x in args)
    with torch.enable_grad():
        assert_same_step(compile_tightly(model, args, training=True), model, args)


def test_complex_tensors_cross_the_boundary(device, tmp_path):
    model = Rotary().to(device)
    x, z = torch.randn(2, 12, 8, device=device), noise(3, 4, device=device)
    fast = autochunk.compile(model)
    assert_matches(fast(x, z), model(x, z))
    assert_matches(fast(x, z.conj()), model(x, z.conj()))
    fast.save(tmp_path / "saved")
    assert_matches(autochunk.load(tmp_path / "saved")(x, z), model(x, z))


@slow
def test_complex_tensors_stream(link):
    model = Rotary()
    model.turns = model.turns.T.contiguous().T
    fast = link.compile(model, max_memory=100_000)
    assert_as_eager(fast, model, torch.randn(500, 12, 8), noise(4, 4000).T)


@slow
def test_complex_state_and_changing_numbers(device, compilations):
    def step(self, x, rate):
        self.state.mul_(rate * 1.0).add_(x * 1j)
        self.state.real.sub_(1)
        return self.state.angle()

    model = Function(step, state=nn.Buffer(noise(5))).to(device)
    twin, fast = copy.deepcopy(model), autochunk.compile(model)
    for rate in (0.5, 0.25, 0.0, 0.75):
        x = torch.randn(5, device=device)
        assert_matches((fast(x, rate), model.state), (twin(x, rate), twin.state))
    assert len(compilations) == 2


@slow
def test_windows_that_leave_a_gap_fail_the_call(device):
    fast = autochunk.compile(lambda z, window: torch.istft(z, 8, 8, window=window))
    with pytest.raises(RuntimeError, match="add up to zero"):
        fast(noise(5, 6, device=device), torch.hann_window(8, device=device))


@needs_gpu
def test_transforms_inside_a_callers_graph():
    model, x = Separator().cuda(), torch.randn(2, 5000, device="cuda")
    fast, other = (autochunk.compile(model, (x,), max_memory=limit) for limit in ("50%", None))
    fast(x), other(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fast(x)
        del other
    x.normal_()
    graph.replay()
    assert_matches(y, model(x))
