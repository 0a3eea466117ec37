"""Mixtures of experts have static sizes, and do no work for the experts that were not chosen."""

import math

import pytest
import torch
from diffusers.models.transformers.transformer_hidream_image import MOEFeedForwardSwiGLU
from torch import nn
from torch.nn import functional as F  # noqa: N812

import autochunk
from autochunk._tracing.experts import routed_matmul
from benchmarks.measure import relative_error
from support import Function, assert_matches, assert_same_step, assert_within_limit
from test_generation import MIB, assert_as_eager, decoder, prompts

slow = pytest.mark.slow
_FOUR = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
_SMALL = {"moe_intermediate_size": 24, **_FOUR}
_LATENT = {
    "n_routed_experts": 4,
    "first_k_dense_replace": 0,
    "n_group": 2,
    "topk_group": 1,
    "num_key_value_heads": 4,
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"), 8),
    "v_head_dim": 16,
    **_SMALL,
}
FAMILIES = {
    "mixtral": _FOUR,
    "qwen2_moe": {"shared_expert_intermediate_size": 32, **_SMALL},
    "qwen3_moe": _SMALL,
    "olmoe": _FOUR,
    "granitemoe": _FOUR,
    "gpt_oss": {"head_dim": 8, "sliding_window": 8, "num_hidden_layers": 2, **_FOUR},
    "deepseek_v3": _LATENT,
    "glm4_moe": {"n_routed_experts": 4, "first_k_dense_replace": 0, **_SMALL},
    "phimoe": _FOUR,
}


def one_by_one(lhs, rhs, routes):
    rows, result = lhs.expand(*routes.shape, -1), lhs.new_zeros(*routes.shape, rhs.shape[2])
    for expert, matrix in enumerate(rhs):
        result[routes == expert] = rows[routes == expert] @ matrix
    return result


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        (torch.bfloat16, 8e-3),
        pytest.param(torch.float16, 1e-3, marks=slow),
        pytest.param(torch.float32, 5e-6, marks=slow),
        pytest.param(torch.float64, 1e-13, marks=slow),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("tokens", "experts", "k", "n"),
    [(1, 8, 328, 200), (300, 3, 328, 200), (70, 40, 33, 7), pytest.param(1, 1, 1, 1, marks=slow)],
)
def test_each_row_meets_its_own_matrix(device, dtype, tolerance, tokens, experts, k, n):
    def random(*shape):
        return torch.randn(shape, device=device).to(dtype)

    routes = torch.randint(-1, experts + 1, (tokens, 4), device=device)
    routes[0, 0] = 0
    cases = [
        (random(tokens, 1, k), random(experts, n, k), random(experts, k, n + 8)),
        (random(tokens, 4, k), random(experts, n, k), random(experts, k, n + 8)),
    ]

    def run(multiply, cases):
        return [multiply(x, w, routes) for x, a, b in cases for w in (a.mT, b[..., 8:])]

    ours = autochunk.compile(lambda cases: run(routed_matmul, cases))(cases)
    expected = run(one_by_one, [[x.double() for x in case] for case in cases])
    assert relative_error(ours, expected) < tolerance


def test_an_expert_that_is_not_chosen_is_not_read(device):
    x, weights = torch.randn(40, 1, 16, device=device), torch.randn(4, 16, 8, device=device)
    routes, weights[2] = torch.randint(2, (40, 2), device=device), math.nan
    fast = autochunk.compile(lambda *args: routed_matmul(*args))
    assert_matches(fast(x, weights, routes), one_by_one(x, weights, routes))


@pytest.mark.parametrize(
    "shapes",
    [
        [(48, 16), (3, 16, 8)],
        [(3, 8, 16), (16, 48)],
        [(8, 48), (48, 16)],
        [(3, 8, 16), (3, 16, 8)],
    ],
    ids=["rows", "columns", "depth", "batch"],
)
def test_grouped_mm(shapes):
    lhs, rhs = map(torch.randn, shapes)
    offsets = torch.tensor([16, 16, 48], dtype=torch.int32) if lhs.ndim + rhs.ndim < 6 else None
    fast = autochunk.compile(lambda *args: F.grouped_mm(*args, offs=offsets))
    assert_matches(fast(lhs, rhs), F.grouped_mm(lhs, rhs, offs=offsets))


@pytest.mark.parametrize(
    "implementation",
    ["grouped_mm", *(pytest.param(x, marks=slow) for x in ("eager", "batched_mm"))],
)
def test_a_layer_of_experts_is_chunked_by_tokens(device, implementation, compilations):
    model = decoder("mixtral", device, intermediate_size=512, **_FOUR)
    model.set_experts_implementation(implementation)
    layer, x = model.model.layers[0].mlp, torch.randn(2, 512, 32, device=device)
    fast = autochunk.compile(layer, max_memory="10%")
    for each in x, x.abs(), x[:1, :1].expand_as(x).contiguous():
        assert_matches(fast(each), layer(each))
    assert_within_limit(fast, (x,), device)
    assert len(compilations) <= 1


@slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_families_give_the_same_logits_and_tokens(device, kind):
    model, inputs = decoder(kind, device, **FAMILIES[kind]), prompts(50, device)
    for name, parameter in model.named_parameters():
        if "bias" in name:
            parameter.normal_()
    fast = autochunk.compile(model, max_memory=2 * MIB)
    assert_matches(*(x(inputs["input_ids"], use_cache=False).logits for x in (fast, model)))
    assert_as_eager(fast, model, **inputs)


@slow
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts_stream_from_the_host_in_slices(link, kind):
    model, inputs = decoder(kind, intermediate_size=2048, **FAMILIES[kind]), prompts(20)
    assert model.model.layers[0].mlp.experts.down_proj.nbytes == MIB
    fast = link.compile(model, max_memory=MIB)
    with link.within(MIB):
        assert_as_eager(fast, model, **inputs)


def test_for_one_token_only_the_chosen_experts_cross_the_link(link, tmp_path):
    layer = decoder("mixtral", intermediate_size=16384, **_FOUR).model.layers[0].mlp
    fast, x = link.compile(layer, max_memory=12 * MIB), torch.randn(1, 1, 32)
    with link.within(12 * MIB):
        for change in layer.experts.gate_up_proj.neg_, lambda: autochunk.release(fast):
            assert_matches(fast(x), layer(x))
            change()
        assert_matches(fast(x), layer(x))
    assert fast.report.kept_bytes >= layer.experts.down_proj.nbytes
    assert fast.report.upload_bytes < 1024
    fast.save(tmp_path / "saved")
    assert autochunk.load(tmp_path / "saved").report.upload_bytes > 8 * MIB


@slow
def test_experts_train(device):
    model = decoder("gpt_oss", device, experts_implementation="eager", **FAMILIES["gpt_oss"])
    layer = Function(lambda self, x: self.mlp(x)[0], mlp=model.model.layers[0].mlp).double()
    x = torch.randn(2, 64, 32, device=device).double().requires_grad_()
    with torch.enable_grad():
        assert_same_step(autochunk.compile(layer, training=True), layer, (x,))


def _by_positions(out, x, expert, is_routed, weights):
    token, slot = torch.where(is_routed)
    out[token] += weights[token, slot, None] * expert(x[token])


def _by_index_add(out, x, expert, is_routed, weights):
    slot, token = is_routed.T.nonzero(as_tuple=True)
    rows = x[None, token].reshape(-1, x.shape[1])
    out.index_add_(0, token, (expert(rows) * weights[token, slot].unsqueeze(-1)).to(x.dtype))


def _by_mask(out, x, expert, is_routed, weights):
    share = (weights * is_routed).sum(1, keepdim=True)
    out[is_routed.any(1)] += expert(x[is_routed.any(1)]) * share[is_routed.any(1)]


class ByHand(nn.Module):
    def __init__(self, add):
        super().__init__()
        self.add, self.router = add, nn.Linear(16, 4)
        layers = ((nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 16)) for _ in range(4))
        self.experts = nn.ModuleList(nn.Sequential(*x) for x in layers)

    def forward(self, x):
        weights, routes = self.router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            self.add(out, x, expert, routes == number, weights)
        return out


@pytest.mark.parametrize(
    "add", [_by_positions, *(pytest.param(x, marks=slow) for x in (_by_index_add, _by_mask))]
)
def test_a_loop_over_experts_that_is_written_by_hand(device, add):
    model, x = ByHand(add).to(device), torch.randn(512, 16, device=device)
    fast = autochunk.compile(model, max_memory="20%")
    for each in x, x[:1].repeat(512, 1):  # The second leaves two experts out.
        assert_matches(fast(each), model(each))
    assert_within_limit(fast, (x,), device)
    (job,) = fast._autochunk.programs.builder.loaded
    assert job.text.count("routed_matmul") == 8


@slow
def test_hidream(device):
    layer, x = MOEFeedForwardSwiGLU(16, 64, 4, 2).to(device).eval(), torch.randn(2, 50, 16)
    assert_matches(autochunk.compile(layer)(x.to(device)), layer(x.to(device)))


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - x.mean(0),
        lambda x: x.softmax(0),
        lambda x: x.flip(0),
        lambda x: x / x.shape[0],
        lambda x: x.reshape(4, -1).T,
        lambda x: x @ x.T @ x,
    ],
)
def test_selected_rows_are_never_mixed_with_padding(mix):
    def function(x):
        return x.index_add(0, rows := torch.where(x[:, 0] > 0)[0], mix(x[rows]))

    with pytest.raises(autochunk.UnsupportedOpError):
        autochunk.compile(function, (torch.randn(8, 4),))
