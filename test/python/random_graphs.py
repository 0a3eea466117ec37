"""Seeded random networks of the ops that can be chunked, on prime and tiny sizes.

A maker looks at its input and returns a module for it, or None if it does not apply.
"""

import random

import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

from support import Function

SIZES = {1: (3, 31, 97, 257, 509), 2: (1, 2, 7, 23, 37, 61), 3: (1, 3, 7, 13, 19)}
MAX_ELEMENTS = 400_000


def _layer(name, x):
    return getattr(nn, f"{name}{x.dim() - 2}d")


def _each(rng, x, choices):
    return [rng.choice(choices) for _ in x.shape[2:]]


def _channels(rng, x):
    groups = rng.choice([n for n in (1, 1, 1, 2, x.shape[1]) if x.shape[1] % n == 0])
    outputs = max(rng.choice((3, 8, 16, 24)) // groups, 1) * groups
    return {"in_channels": x.shape[1], "out_channels": outputs, "groups": groups}


def conv(rng, x):
    window = _each(rng, x, (1, 2, 3, 3, 5))
    dilation = _each(rng, x, (1, 1, 1, 2, 5))
    return _layer("Conv", x)(
        **_channels(rng, x),
        kernel_size=window,
        dilation=dilation,
        stride=_each(rng, x, (1, 1, 1, 2, 3)),
        padding=[rng.randint(0, (k - 1) * d + 1) for k, d in zip(window, dilation, strict=True)],
        padding_mode=rng.choice(("zeros", "zeros", "reflect", "replicate", "circular")),
        bias=rng.random() < 0.7,
    )


def causal_conv(rng, x):
    padding = (4, 0) * (x.dim() - 2)
    layer = _layer("Conv", x)(**_channels(rng, x), kernel_size=3, dilation=2)
    return nn.Sequential(_layer("ConstantPad", x)(padding, rng.choice((0, 0.5))), layer)


def transposed_conv(rng, x):
    stride = _each(rng, x, (1, 2, 3))
    return _layer("ConvTranspose", x)(
        **_channels(rng, x),
        kernel_size=_each(rng, x, (2, 3, 4)),
        stride=stride,
        padding=_each(rng, x, (0, 1)),
        output_padding=[rng.randrange(s) for s in stride],
    )


def pool(rng, x):
    window, stride = rng.choice((2, 3)), rng.choice((1, 2))
    layer = _layer(rng.choice(("MaxPool", "AvgPool")), x)
    return layer(window, stride, rng.randint(0, 1), ceil_mode=rng.random() < 0.5)


def resize(rng, x):
    mode = rng.choice(("nearest", ("linear", "bilinear", "trilinear")[x.dim() - 3]))
    corners = None if mode == "nearest" else rng.random() < 0.5
    return nn.Upsample(
        scale_factor=rng.choice((2, 2, 3, 1.5, 0.6)), mode=mode, align_corners=corners
    )


def pixel_shuffle(rng, x):
    return (
        nn.Sequential(_layer("Conv", x)(x.shape[1], 12, 1), nn.PixelShuffle(2))
        if x.dim() == 4
        else None
    )


def norm(rng, x):
    if x[0, 0].numel() < 16:  # A spread of so few values is too sensitive to rounding.
        return None
    groups = rng.choice([n for n in (1, 2, 4, x.shape[1]) if x.shape[1] % n == 0])
    layer = rng.choice(
        (
            nn.GroupNorm(groups, x.shape[1]),
            _layer("InstanceNorm", x)(x.shape[1], affine=True),
            _layer("BatchNorm", x)(x.shape[1]),
        )
    )
    nn.init.normal_(layer.weight)
    nn.init.normal_(layer.bias)
    return layer


def activation(rng, x):
    return rng.choice((nn.ReLU, nn.SiLU, nn.GELU, nn.Tanh))()


def reduction(rng, x):
    dim, space = rng.randrange(x.dim()), tuple(range(2, x.dim()))
    functions = (
        lambda y: y.softmax(dim) + y,
        lambda y: y.log_softmax(dim),
        lambda y: y * y.mean(space, keepdim=True).sigmoid(),
        lambda y: y - y.amax(space, keepdim=True) / 2,
        lambda y: y + y.sum(dim, keepdim=True) / y.shape[dim],
    )
    return Function(rng.choice(functions))


def mixing(rng, x):
    def attend(y):
        tokens = y.flatten(2).mT
        return ((tokens @ tokens.mT / y.shape[1]).softmax(-1) @ tokens).mT.reshape(y.shape)

    def gram(y):
        rows = y.flatten(2)
        return ((rows @ rows.mT / rows.shape[2]).tanh() @ rows).reshape(y.shape)

    return Function(attend if x[0, 0].numel() < 1000 and rng.random() < 0.5 else gram)


def _on_tokens(function, **members):
    """Applies `function` with the positions as a sequence, and the channels as its features."""

    def forward(self, y):
        return function(self, y.flatten(2).mT).mT.unflatten(2, y.shape[2:])

    return Function(forward, **members)


def feed_forward(rng, x):
    def forward(self, tokens):
        value, gate = self.up(self.norm(tokens)).chunk(2, -1)
        return tokens + self.down(value * F.gelu(gate))

    size, width = x.shape[1], rng.choice((7, 32, 61))
    if size < 8:  # A spread of so few values is too sensitive to rounding.
        return None
    norm = rng.choice((nn.LayerNorm, nn.RMSNorm))(size, eps=1e-5)
    return _on_tokens(
        forward, norm=norm, up=nn.Linear(size, 2 * width), down=nn.Linear(width, size)
    )


def attention(rng, x):
    heads, size, length = rng.choice((1, 2, 5)), rng.choice((3, 8, 16)), x[0, 0].numel()
    if length > 1000:
        return None
    mask = rng.choice((None, None, torch.randn(heads, 1, length), torch.rand(length, length) < 0.7))
    causal, window = mask is None and rng.random() < 0.7, rng.choice((0, 0, 5, 40))

    def forward(self, tokens):
        q, k, v = self.project(tokens).unflatten(2, (3, heads, size)).permute(2, 0, 3, 1, 4)
        options = {"attn_mask": self.mask, "is_causal": causal}
        if causal and window:
            at = torch.arange(length, device=q.device)
            options = {"attn_mask": (at <= at[:, None]) & (at > at[:, None] - window)}
        mixed = F.scaled_dot_product_attention(q, k, v, **options)
        return tokens + self.merge(mixed.transpose(1, 2).flatten(2))

    return _on_tokens(
        forward,
        project=nn.Linear(x.shape[1], 3 * heads * size),
        merge=nn.Linear(heads * size, x.shape[1]),
        mask=mask if mask is None else nn.Buffer(mask),
    )


def lopsided_attention(rng, x):
    """A few latents attend to all the positions, or the channels to each other."""

    def pool(self, tokens):
        key, value = self.project(tokens).unflatten(2, (2, 1, 8)).permute(2, 0, 3, 1, 4)
        latents = self.latents.expand(len(tokens), -1, -1, -1)
        pooled = F.scaled_dot_product_attention(latents, key, value, enable_gqa=True)
        return tokens + pooled.mean((1, 2, 3))[:, None, None]

    def across_channels(y):
        rows = y.flatten(2)[:, None]
        return F.scaled_dot_product_attention(rows, rows, rows, scale=1 / rows.shape[3]).view_as(y)

    if rng.random() < 0.5:
        return Function(across_channels)
    latents = nn.Parameter(torch.randn(2, 3, 8))
    return _on_tokens(pool, project=nn.Linear(x.shape[1], 16), latents=latents)


def merged_rows(rng, x):
    """Works on rows that merge the batch with the positions, as a loss does."""
    width = rng.choice((7, 61))
    labels = nn.Buffer(torch.randint(width, (x[:, 0].numel(),)))
    functions = (
        lambda self, y: y * F.cross_entropy(y, self.labels, reduction="none")[:, None],
        lambda _, y: y - y.mean(0),
        lambda _, y: y @ (y.T @ y).tanh() / width,
        lambda _, y: torch.cat([y[:, 3:], y[:, :3].cumsum(1)], 1),
    )
    function = rng.choice(functions)

    def forward(self, y):
        rows = y.movedim(1, -1)
        mixed = self.down(function(self, self.up(rows).reshape(-1, width)))
        return mixed.view(rows.shape).movedim(-1, 1)

    up, down = nn.Linear(x.shape[1], width), nn.Linear(width, x.shape[1])
    return Function(forward, up=up, down=down, labels=labels)


def windows(rng, x):
    """Splits axes and merges them again: groups of channels, and overlapping frames."""
    groups, size, step = rng.choice((1, 2, 4)), rng.choice((2, 5)), rng.choice((1, 2, 3))
    if x[0, 0].numel() < 16 or x.shape[1] % groups or rng.random() < 0.5:
        dim = rng.randrange(2, x.dim())
        return Function(lambda y: y.unfold(dim, size, step).tanh().mean(-1))
    return Function(lambda y: F.instance_norm(y.reshape(len(y), groups, -1)).view(y.shape))


def selection(rng, x):
    """Along all the positions, which may make a line long enough to be cut into runs."""
    count = min(rng.choice((1, 3, 20)), x[0, 0].numel())
    functions = (
        lambda y: y - y.topk(count).values.mean(2, keepdim=True) / 2,
        lambda y: y + y.topk(count, largest=False).values[..., -1:] / 2,
        lambda y: y - y.gather(2, y.argmax(2, keepdim=True)) / 2,
        lambda y: y + y.cumsum(2) / y.shape[2],
        lambda y: y + y.cummax(2).values,
        lambda y: y - y.logcumsumexp(2),
    )
    function = rng.choice(functions)
    # Without the ramp, equal elements would share a gradient in another way than PyTorch's.
    ramp = nn.Buffer(torch.rand(x[0, 0].numel()) / 100)
    return Function(lambda self, y: function(y.flatten(2) + self.ramp).view(y.shape), ramp=ramp)


def scatter(rng, x):
    dim, size = rng.randrange(1, x.dim()), rng.choice((3, 16))
    index = torch.randint(size, x.shape if rng.random() < 0.5 else (x.shape[dim],))

    def forward(self, y):
        total = y.new_ones(*y.shape[:dim], size, *y.shape[dim + 1 :])
        add = total.index_add if self.index.dim() == 1 else total.scatter_add
        return add(dim, self.index, y / y.shape[dim])

    return Function(forward, index=nn.Buffer(index))


def lines(rng, x):
    dim = rng.randrange(1, x.dim())
    if rng.random() < 0.5:
        return Function(lambda y: y.cumsum(dim) / y.shape[dim])
    index = nn.Buffer(torch.randint(x.shape[dim], (rng.choice((2, 13, x.shape[dim])),)))
    return Function(lambda self, y: y.index_select(dim, self.index), index=index)


def rearrange(rng, x):
    functions = (
        *(lambda y: y.mT, lambda y: y.flip(2), lambda y: y.roll(3, -1)),
        *(lambda y: y[..., 1:], lambda y: y[:, :, ::2]),
    )
    return Function(rng.choice(functions))


def periodic(rng, x):
    """Several steps that wrap around, with others between them that commute with a shift or not."""

    def wrap(rng, x):
        window = _each(rng, x, (1, 3, 3, 4))
        sizes = x.shape[1], rng.choice((8, 24)), window
        return _layer("Conv", x)(*sizes, padding="same", padding_mode="circular")

    def roll(rng, x):
        shifts, dims = _each(rng, x, (0, 1, -2, 5)), tuple(range(2, x.dim()))
        return Function(lambda y: y.roll(shifts, dims) + y / 2)

    return chain(rng, x, rng.randint(2, 4), (wrap, wrap, roll, resize, pool, norm, pixel_shuffle))


def fork(rng, x):
    """A residual connection, or a skip connection around any other steps."""
    if rng.random() < 0.5:
        width, same = rng.choice((8, 32)), _layer("Conv", x)
        first, last = same(x.shape[1], width, 3, padding=1), same(width, x.shape[1], 3, padding=1)
        branch = nn.Sequential(first, norm(rng, first(x)) or nn.Identity(), nn.SiLU(), last)
        return Function(lambda self, y: y + self.branch(y), branch=branch)
    return Function(
        lambda self, y: torch.cat([y, F.interpolate(self.branch(y), y.shape[2:])], 1),
        branch=chain(rng, x, rng.randint(1, 3), [m for m in MAKERS if m is not fork]),
    )


MAKERS = (
    *(conv, conv, causal_conv, transposed_conv, pool, resize, pixel_shuffle, norm, norm),
    *(activation, reduction, mixing, feed_forward, attention, lines, rearrange, fork, fork),
    *(lopsided_attention, merged_rows, windows, selection, scatter, periodic),
)


def chain(rng, x, length, makers=MAKERS):
    layers = nn.Sequential()
    while len(layers) < length:
        layer = rng.choice(makers)(rng, x)
        if layer is None:
            continue
        try:
            y = layer.eval()(x)
        except RuntimeError:  # Such as a window that is larger than its input.
            continue
        if 0 < y.numel() <= MAX_ELEMENTS:
            layers.append(layer)
            x = y
    return layers


def build(seed):
    """A model that widens its input and narrows it again, that input, and a limit.

    One model in three has a second output, which is taken from between two layers.
    """
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rank = rng.choice((1, 2, 2, 2, 3))
    x = torch.randn(rng.choice((1, 1, 2, 3)), 2, *(rng.choice(SIZES[rank]) for _ in range(rank)))
    stem = _layer("Conv", x)(2, rng.choice((8, 16)), 3, padding=1)
    body = chain(rng, stem(x), rng.randint(3, 7))
    y = body(stem(x))
    head = _layer("Conv", y)(y.shape[1], 2, 1)
    tap = rng.randrange(3 * len(body))

    def forward(self, y):
        y, taps = self.stem(y), []
        for layer in self.body:
            y = layer(y)
            taps.append(y[:, :1].sin() + 1)  # Zeros have no relative error.
        return self.head(y), *taps[tap : tap + 1]

    model = Function(forward, stem=stem, body=body, head=head)
    return model.eval(), x, f"{rng.randint(5, 80)}%"
