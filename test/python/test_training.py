"""Training steps under a limit, against PyTorch."""

import copy
import json
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import autochunk
import model_cases
from autochunk import _native
from benchmarks.architectures import transformers_model
from benchmarks.measure import peak_bytes, relative_error
from support import TWO_RANKS, Function, assert_same_step, compile_tightly, take_step


@pytest.fixture(autouse=True)
def _with_gradients(_seeded):
    with torch.enable_grad():
        yield


def deep_convnet(device, depth=6):
    def block():
        return nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()
        )

    model = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        *(block() for _ in range(depth)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)),
    )
    images = torch.randn(8, 3, 34, 34, dtype=torch.float64, device=device)
    return model.to(device, torch.float64), images


def small_gpt2():
    sizes = {"n_embd": 32, "n_layer": 3, "n_head": 4, "vocab_size": 97, "use_cache": False}
    dropout = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0)
    model, _ = transformers_model("GPT2LMHeadModel", dict, **sizes, **dropout)
    return model, (torch.randint(97, (2, 96)),), {}


def small_unet():
    """With a learned embedding of time, as the sinusoidal one is always computed in f32."""
    model, kwargs = model_cases.unet(time_embedding_type="learned", num_train_timesteps=64)
    return model, (), kwargs


def build(name, device):
    builder = {"gpt2": small_gpt2, "unet": small_unet}.get(name)
    model, args, kwargs = builder() if builder else model_cases.build(name)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0

    def move(x):
        if not isinstance(x, torch.Tensor):
            return x
        return x.to(device, torch.float64 if x.is_floating_point() else x.dtype)

    kwargs = {key: move(x) for key, x in kwargs.items()}
    return model.to(device, torch.float64).train(), [move(x) for x in args], kwargs


QUICK = {("resnet18", "60%"), ("gpt2", "35%"), ("unet", "35%")}


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        pytest.param(name, limit, marks=() if (name, limit) in QUICK else pytest.mark.slow)
        for name in ("unet", "gpt2", *model_cases.TORCHVISION_MODELS)
        for limit in (None, "60%", "35%")
    ],
)
def test_family(name, limit, device):
    model, args, kwargs = build(name, device)
    fast = compile_tightly(model, args, kwargs, limit, training=True)
    assert bool(fast.report.recomputed or fast.report.regions) == bool(limit)
    assert_same_step(fast, model, args, kwargs)


def test_twenty_steps_follow_pytorch_within_the_limit(device):
    model, images = deep_convnet(device)
    original = copy.deepcopy(model)
    fast = autochunk.compile(model, (images,), max_memory="60%", training=True)
    assert fast.report.recomputed
    assert fast.report.gradient_bytes == sum(x.nbytes for x in model.parameters())
    labels = torch.arange(8, device=device) % 5

    def train(module):
        optimiser = torch.optim.AdamW(module.parameters(), lr=0.01)
        for step in range(20):
            optimiser.zero_grad()
            loss = functional.cross_entropy(module(images.roll(step, 2)), labels)
            loss.backward()
            optimiser.step()
            yield loss.item()

    ours, theirs = list(train(fast)), list(train(original))
    assert ours == pytest.approx(theirs, rel=1e-8)
    assert ours[-1] < ours[0] / 2
    assert model[1][1].num_batches_tracked == 20

    fast.zero_grad()
    measured = peak_bytes(lambda: fast(images).sum().backward(), device)
    rounding = 512 * len(model.state_dict())
    assert measured - fast.report.gradient_bytes - rounding <= fast.report.limit_bytes

    original(images)
    with torch.no_grad():
        assert relative_error([fast.eval()(images)], [original.eval()(images)]) < 1e-8


def test_gradients_accumulate_and_frozen_parameters_get_none(device, compilations):
    model, images = deep_convnet(device, depth=2)
    model[0].requires_grad_(False)
    original = copy.deepcopy(model)
    fast = autochunk.compile(model, (images,), max_memory=None, training=True)
    for module in (fast, original):
        module(images).square().sum().backward()
        loss = module(images + 1).sum() + module(images * 2).exp().sum()  # Two passes at once.
        loss.backward(retain_graph=True)
        loss.backward()
        assert module.get_parameter("0.weight").grad is None
        module.requires_grad_(True)
        module(images).square().sum().backward()
    assert len(compilations) == 2
    gradients = ([x.grad for x in module.parameters()] for module in (model, original))
    assert relative_error(*gradients) < 1e-8


def test_recomputation_replays_the_dropout_mask(device):
    """The gradient is that of the function which the seed fixes."""
    blocks = (nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Dropout(0.25)) for _ in range(8))
    model = nn.Sequential(*blocks).to(device, torch.float64)
    x = torch.randn(512, 64, dtype=torch.float64, device=device, requires_grad=True)
    fast = autochunk.compile(model, (x,), max_memory="60%", training=True)
    assert fast.report.recomputed

    def run(x, seed=3):
        torch.manual_seed(seed)
        return fast(x)

    result = run(x)
    assert (result == 0).double().mean().item() == pytest.approx(0.25, abs=0.015)
    assert not torch.equal(result, run(x, seed=4))
    direction, weights = torch.randn(2, *x.shape, dtype=x.dtype, device=device)
    (gradient,) = torch.autograd.grad((result * weights).sum(), x)
    slope = ((run(x + 1e-5 * direction) - run(x - 1e-5 * direction)) * weights).sum() / 2e-5
    assert (gradient * direction).sum().item() == pytest.approx(slope.item(), rel=1e-6)


def test_random_operators_have_their_distributions(device):
    def draw(x):
        return (
            torch.randn_like(x),
            torch.rand_like(x),
            functional.dropout1d(x, 0.3),
            torch.bernoulli(x / 5),
        )

    x = torch.ones(200, 100, 2, device=device)
    normal, uniform, channels, coins = autochunk.compile(Function(draw), (x,), training=True)(x)
    figures = [
        normal.mean(),
        normal.std(),
        uniform.mean(),
        uniform.var(),
        channels.mean(),
        coins.mean(),
    ]
    assert [x.item() for x in figures] == pytest.approx([0, 1, 1 / 2, 1 / 12, 1, 1 / 5], abs=0.02)
    assert torch.equal(channels[..., 0], channels[..., 1])
    assert abs(torch.corrcoef(torch.stack([uniform.flatten(), coins.flatten()]))[0, 1]) < 0.02


@pytest.mark.parametrize("kind", ["mlp", "conv"])
def test_a_stage_that_alone_exceeds_the_limit_is_chunked(kind, device):
    if kind == "mlp":
        model, shape = nn.Sequential(nn.Linear(4, 512), nn.GELU(), nn.Linear(512, 4)), (997, 4)
    else:
        layers = nn.Conv2d(1, 32, 3, padding=1), nn.SiLU(), nn.Conv2d(32, 1, 3, 2, 1)
        model, shape = nn.Sequential(*layers), (1, 1, 131, 120)
    x = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
    model = model.to(device, torch.float64)
    fast = autochunk.compile(model, (x,), max_memory="1.5MiB", training=True)  # A tensor has 3.8.
    assert fast.report.regions
    assert_same_step(fast, model, [x])


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_as_close_as_pytorchs(autocast, device):
    layers = nn.Conv2d(8, 64, 3, padding=1), nn.GroupNorm(4, 64), nn.SiLU(), nn.Conv2d(64, 8, 3)
    dtype = torch.float32 if autocast else torch.bfloat16
    model, x = nn.Sequential(*layers).to(device, dtype), torch.randn(8, 8, 48, 48).to(device, dtype)
    truth = take_step(copy.deepcopy(model).double(), [x.double()])[1]
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        fast = autochunk.compile(model, (x,), max_memory="40%", training=True)
        theirs, ours = (take_step(module, [x])[1] for module in (copy.deepcopy(model), fast))
    assert fast.report.regions
    assert relative_error(ours, truth) <= 1.5 * relative_error(theirs, truth)


def test_long_attention_is_kept_where_its_layer_is_not(tmp_path):
    def layer(self, x):
        heads = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        x = x + functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return x + self.down(self.up(x).tanh())

    def make():
        sizes = {"qkv": (32, 96), "up": (32, 1024), "down": (1024, 32)}
        return Function(layer, **{name: nn.Linear(*size) for name, size in sizes.items()})

    model, x = nn.Sequential(*(make() for _ in range(4))), torch.randn(1, 2048, 32)
    fast = autochunk.compile(model, (x,), max_memory="12%", training=True)
    assert_same_step(fast, model, (x,), tolerance=1e-4)
    autochunk.export(model, (x,), path := tmp_path / "step.mlir", weights=False, training=True)
    command = [_native.find("bin/autochunk-opt"), path, "--target=cpu", "--max-memory=12%"]
    assert subprocess.check_output(command, text=True).count("graph.attention ") == 4


def test_results_may_change_but_not_weights(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(device, torch.float64)
    x = torch.randn(3, 4, dtype=torch.float64, device=device, requires_grad=True)
    fast = autochunk.compile(model, (x,), training=True)
    ours = torch.autograd.grad(fast(x).mul_(2).sum(), x)
    assert relative_error(ours, torch.autograd.grad(2 * model(x).sum(), x)) < 1e-8

    result = fast(x)
    nn.init.zeros_(model[0].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_what_cannot_be_trained_is_refused(tmp_path):
    x = torch.randn(3, requires_grad=True)
    with pytest.raises(autochunk.AutoChunkError, match="in place"):
        autochunk.compile(Function(lambda x: x.mul_(2) + 1), (x * 1,), training=True)
    with pytest.raises(autochunk.UnsupportedOpError, match=r"test_training\.py"):
        autochunk.compile(Function(lambda x: torch.linalg.inv(x.diag())), (x,), training=True)
    fast = autochunk.compile(Function(torch.sin), (x,), training=True)
    with pytest.raises(autochunk.AutoChunkError, match="cannot be saved"):
        fast.save(tmp_path / "model")
    with pytest.raises(autochunk.AutoChunkError, match="no second derivative"):
        torch.autograd.grad(fast(x).sum(), x, create_graph=True)


def test_an_exported_step_runs_in_the_tools(device, tmp_path):
    model, images = deep_convnet("cpu")
    autochunk.export(model, (images,), tmp_path / "step.mlir", training=True)
    flags = [f"--device={device}", "--max-memory=60%", "--compare", "--json"]
    command = [_native.find("bin/autochunk-run"), tmp_path / "step.mlir", *flags]
    figures = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert figures["passed"]
    assert len(figures["checks"]) == 1 + len(model.state_dict())


def test_distributed_data_parallel_on_two_ranks(tmp_path):
    subprocess.run([*TWO_RANKS, Path(__file__).with_name("two_ranks.py"), tmp_path], check=True)
    (ours, theirs), (others, _) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert relative_error(ours, theirs) < 1e-8
    assert relative_error(ours, others) == 0
    assert len(list(tmp_path.glob("cache/*/plan*"))) == 1


@pytest.mark.slow
def test_the_example_of_sharded_inference():
    example = Path(__file__).parents[2] / "examples/sharded_inference.py"
    subprocess.run([*TWO_RANKS, example], check=True)


def test_attention_beside_a_hook_on_a_gradient(device):
    def forward(x):
        (y := x.sin()).register_hook(torch.neg)
        return torch.nn.functional.scaled_dot_product_attention(y, y, y)

    model, x = Function(forward), torch.randn(1, 2, 5, 4, dtype=torch.float64, device=device)
    with torch.enable_grad():
        assert_same_step(autochunk.compile(model, training=True), model, [x.requires_grad_()])
