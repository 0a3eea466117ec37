"""Each kind of axis that a person could chunk by hand: the smallest limit is small, and exact."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import autochunk
from support import Function, assert_matches, assert_same_step, compile_tightly, needs_gpu

MODELS = {}


def model(build):
    """`build` gives a module and its inputs."""
    MODELS[build.__name__] = build
    return build


def with_layer(function, inputs, outputs):
    return Function(function, up=nn.Linear(inputs, outputs))


@model
def flattened_loss():
    def forward(self, x, labels):
        return F.cross_entropy(self.up(x)[:, :-1].reshape(-1, 1000), labels[:, 1:].flatten())

    return with_layer(forward, 4, 1000), torch.randn(2, 1000, 4), torch.randint(1000, (2, 1000))


@model
def last_token_only():
    def forward(self, x):
        return (self.up(x).tanh() @ self.up.weight).softmax(2)[:, -1]

    return with_layer(forward, 4, 1000), torch.randn(1, 1000, 4)


@model
def windows_of_a_batch():
    def forward(self, x):
        windows = self.up(x).unflatten(1, (-1, 8)).flatten(0, 1).unflatten(2, (3, 2, 16))
        q, k, v = windows.permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v).reshape(2, -1, 256).sum(2)

    return with_layer(forward, 2, 96), torch.randn(2, 8 * 1001, 2)


@model
def causal_window_and_padding():
    def forward(self, x, is_token):
        q, k, v = self.up(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        at = torch.arange(x.shape[1], device=x.device)
        mask = (at <= at[:, None]) & (at > at[:, None] - 100) & is_token[:, None, None]
        return F.scaled_dot_product_attention(q, k, v, mask)

    return with_layer(forward, 2, 24), torch.randn(2, 2003, 2), torch.rand(2, 2003) < 0.9


@model
def attention_along_its_keys():
    def forward(self, x, latents, mask):
        k, v = self.up(x).unflatten(2, (2, 1, 32)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(latents, k, v, mask, enable_gqa=True)

    mask = torch.rand(3, 30_011) < torch.tensor([[0], [0.5], [1]])
    return with_layer(forward, 2, 64), torch.randn(1, 30_011, 2), torch.randn(1, 2, 3, 32), mask


@model
def causal_attention_along_its_keys():
    def forward(self, x, q):
        k = self.up(x).tanh()
        return F.scaled_dot_product_attention(q, k, k[..., :2], is_causal=True, enable_gqa=True)

    return with_layer(forward, 2, 256), torch.randn(1, 1, 509, 2), torch.randn(1, 2, 509, 256)


@model
def attention_across_channels():
    def forward(self, x):
        q, k, v = self.up(x).mT.chunk(3, 1)
        return ((q @ k.mT / x.shape[1]).softmax(-1) @ v).sum(1)

    return with_layer(forward, 2, 96), torch.randn(1, 20_011, 2)


@model
def overlapping_frames():
    def forward(self, x):
        return self.up(x).unfold(0, 7, 3).tanh().sum((1, 2))

    return with_layer(forward, 2, 64), torch.randn(30_011, 2)


@model
def folded_patches():
    def forward(self, x):
        return F.fold(self.up(x).tanh().mT, (600, 25), (3, 2), (1, 3), (1, 0), (2, 1)).amax(1)

    return with_layer(forward, 2, 192), torch.randn(1, 300 * 22, 2)


@model
def lookup_by_batch():
    def forward(self, x, picks):
        return self.up(x)[torch.arange(len(x), device=x.device)[:, None], picks]

    return with_layer(forward, 2, 64), torch.randn(100, 300, 2), torch.randint(-300, 300, (100, 3))


@model
def sum_into_nodes():
    def forward(self, x, target):
        return x.new_ones(50, 64).index_add(0, target, self.up(x).tanh())

    return with_layer(forward, 2, 64), torch.randn(30_011, 2), torch.randint(50, (30_011,))


@model
def circular_padding():
    def conv(inputs, outputs):
        return nn.Conv2d(inputs, outputs, (5, 3), padding=(2, 1), padding_mode="circular")

    layers = conv(1, 64), nn.GroupNorm(4, 64), nn.SiLU(), conv(64, 1)
    return nn.Sequential(*layers), torch.randn(1, 1, 1009, 31)


@model
def shifted_windows():
    def forward(self, x):
        windows = self.up(x).roll((-2, -2), (0, 1)).view(100, 4, 8, 4, 32).transpose(1, 2)
        tokens = windows.reshape(800, 1, 16, 32)
        mixed = F.scaled_dot_product_attention(tokens, tokens, tokens).view(windows.shape)
        return mixed.transpose(1, 2).reshape(400, 32, 32).roll((2, 2), (0, 1)) @ self.up.weight

    return with_layer(forward, 1, 32), torch.randn(400, 32, 1)


@model
def many_short_scans():
    def forward(self, x):
        values, places = self.up(x).softmax(1).logcumsumexp(0).sin().cummax(0)
        return (values + places / len(x)).softmax(1).amax(1)

    return with_layer(forward, 2, 1100), torch.randn(1024, 2)


@model
def top_of_one_line():
    def forward(self, x):
        scores = self.up(x).flatten()
        return *scores.topk(5), *scores.topk(3, largest=False), scores.argmax(), scores.argmin()

    return with_layer(forward, 2, 64), torch.randn(2**15, 2)


@model
def running_sum_of_one_line():
    def forward(self, x):
        return self.up(x).square().flatten().cumsum(0).view(len(x), -1).amax(1)

    return with_layer(forward, 2, 64), torch.randn(2**15, 2)


def moved(build, device, dtype=torch.float32):
    module, *args = build()
    return module.to(device, dtype), [
        x.to(device, dtype if x.is_floating_point() else None) for x in args
    ]


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_an_eighth_of_the_memory_is_enough(build, device):
    module, args = moved(build, device)
    fast = autochunk.compile(module, args, max_memory="12%" if device == "cpu" else "30%")
    assert_matches(fast(*args), module(*args))


def test_circular_padding_needs_about_what_zeros_do():
    def get_minimum(mode):
        sizes = (1, 32), (32, 32), (32, 32), (32, 1)
        layers = nn.Sequential(*(nn.Conv2d(*s, 3, padding=1, padding_mode=mode) for s in sizes))
        with pytest.raises(autochunk.MemoryLimitError) as refusal:
            autochunk.compile(layers, (torch.randn(1, 1, 100, 150),), max_memory=1)
        return refusal.value.minimum_bytes

    assert get_minimum("circular") <= 1.2 * get_minimum("zeros")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sums_that_pytorch_repeats_are_repeated(dtype, device):
    def forward(updates, at):
        return updates.new_zeros(50, 8).index_put((at,), updates, accumulate=True)

    args = torch.randn(30_011, 8).to(device, dtype), torch.randint(-50, 50, (30_011,)).to(device)
    fast = autochunk.compile(Function(forward), args, max_memory=None)
    assert all(torch.equal(fast(*args), fast(*args)) for _ in range(5))
    if dtype == torch.float32:
        assert_matches(fast(*args), forward(*args))


@pytest.mark.slow
@pytest.mark.parametrize("build", [flattened_loss, sum_into_nodes, causal_window_and_padding])
def test_half_types_sum_their_chunks_in_f32(build, device):
    module, args = moved(build, device, torch.bfloat16)
    result = autochunk.compile(module, args, max_memory="30%")(*args)
    exact = module.float()(*(x.float() if x.is_floating_point() else x for x in args))
    assert_matches(result.float(), exact, 1e-2)


@needs_gpu
@pytest.mark.parametrize("size", [64, 256])
def test_causal_chunks_share_a_plan_of_cudnn(size):
    def forward(self, x, key):
        query = self.up(x).unflatten(2, (8, size)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True)
        return mixed.square().sum((1, 3))

    args = torch.randn(1, 9001, 8), torch.randn(1, 1, 9001, size)
    module, args = moved(lambda: (with_layer(forward, 8, 8 * size), *args), "cuda", torch.float16)
    fast = autochunk.compile(module, args, max_memory="25%")
    assert_matches(fast(*args), module(*args), 2e-3)


def contrastive_pairs():
    def forward(self, a, b):
        logits, labels = self.up(a) @ self.up(b).T, torch.arange(len(a), device=a.device)
        return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)

    return with_layer(forward, 4, 4), torch.randn(1009, 4), torch.randn(1009, 4)


def joint_lattice():
    def forward(self, frames, text):
        joint = (frames[:, :, None] * self.gain + text[:, None]).tanh()
        return self.up(joint).log_softmax(-1)[..., 0].sum()

    module = Function(forward, up=nn.Linear(8, 300), gain=nn.Parameter(torch.ones(8)))
    return module, torch.randn(2, 101, 8), torch.randn(2, 17, 8)


@pytest.mark.parametrize("build", [flattened_loss, contrastive_pairs, joint_lattice])
def test_a_loss_holds_neither_its_matrix_nor_the_gradient(build, device):
    module, args = moved(build, device, torch.float64)
    with torch.enable_grad():
        fast = autochunk.compile(module.train(), args, max_memory="1MiB", training=True)
        assert_same_step(fast, module, args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_runs_keep_the_order_of_ties_and_of_nan(dtype, device):
    def forward(x):
        first = [x.sort(stable=True, descending=d).indices[:, :7] for d in (False, True)]
        return *first, x.argmax(1), x.argmin(1), x.cummax(1).values[:, ::500]

    x = torch.randint(3, (4, 20_011), device=device).to(dtype)
    if dtype.is_floating_point:
        x[0, 9000::4000], x[1], x[2], x[3] = math.nan, math.nan, -math.inf, math.inf
    fast = compile_tightly(Function(forward), (x,))
    torch.testing.assert_close(fast(x), forward(x), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool], ids=str)
def test_masks_and_reductions_in_whole_vectors(dtype, device):
    def forward(x, mask):
        masked = torch.where(mask & (x != x[0]), x, x.flip(1))
        return (x > x[1]) ^ mask, masked.max(0), masked.min(1), (mask | (x > 0)).all(1)

    x = torch.randint(40, (24, 2312), device=device).to(dtype)
    if dtype.is_floating_point:
        x[2::7, 900::400], x[3] = math.nan, -math.inf
    args = x, torch.rand(x.shape, device=device) < 0.5
    fast = autochunk.compile(Function(forward), args)
    torch.testing.assert_close(fast(*args), forward(*args), equal_nan=True)
