"""Mixtures of experts cost the same however they are written."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tracer
from tests.support import meta, small_config

WIDTH, HIDDEN = 8, 16
EXPERT = 3 * WIDTH * HIDDEN


class Stacked(nn.Module):
    def __init__(self, style, experts=4, k=2):
        super().__init__()
        self.style, self.experts, self.k = style, experts, k
        self.router = nn.Linear(WIDTH, experts, bias=False)
        self.up = nn.Parameter(torch.randn(experts, WIDTH, 2 * HIDDEN))
        self.down = nn.Parameter(torch.randn(experts, HIDDEN, WIDTH))

    def expert(self, number, x):
        return F.glu(x @ self.up[number]) @ self.down[number]

    def forward(self, x):  # [tokens, WIDTH]
        gates, chosen = self.router(x).softmax(-1).topk(self.k)
        return getattr(self, self.style)(x, gates, chosen)

    def loop(self, x, gates, chosen):
        out = torch.zeros_like(x)
        for number in range(self.experts):
            rows, slots = (chosen == number).nonzero(as_tuple=True)
            if len(rows):
                out.index_add_(0, rows, self.expert(number, x[rows]) * gates[rows, slots, None])
        return out

    def by_gate(self, x, gates, chosen):
        dense, out = x.new_zeros(len(x), self.experts).scatter(1, chosen, gates), torch.zeros_like(x)
        for number in range(self.experts):
            rows = dense[:, number] > 0
            out[rows] += self.expert(number, x[rows]) * dense[rows, number, None]
        return out

    def by_token(self, x, gates, chosen):
        rows = zip(x, gates, chosen.tolist(), strict=True)
        return torch.stack([sum(g[n] * self.expert(e, row) for n, e in enumerate(picks)) for row, g, picks in rows])

    def grouped(self, x, gates, chosen):
        order = chosen.flatten().argsort()
        ends = chosen.flatten().bincount(minlength=self.experts).cumsum(0).int()
        y = torch._grouped_mm(F.glu(torch._grouped_mm(x[order // self.k], self.up, ends)), self.down, ends)
        return (y[order.argsort()].view(len(x), self.k, -1) * gates[..., None]).sum(1)

    def gather(self, x, gates, chosen):
        hidden = F.glu(torch.einsum("td,tkdh->tkh", x, self.up[chosen]))
        return (torch.einsum("tkh,tkhd->tkd", hidden, self.down[chosen]) * gates[..., None]).sum(1)

    def dense(self, x, gates, chosen):
        y = F.glu(torch.einsum("td,edh->eth", x, self.up)) @ self.down  # [experts, tokens, WIDTH]
        return (y * x.new_zeros(len(x), self.experts).scatter(1, chosen, gates).T[..., None]).sum(0)

    def soft(self, x, gates, chosen):
        self.favourites = chosen
        y = F.glu(torch.einsum("td,edh->eth", x, self.up)) @ self.down
        return y.mean(0)


class Listed(Stacked):
    def __init__(self, style, experts=4, k=2):
        super().__init__(style, experts, k)
        del self.up, self.down
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 2 * HIDDEN, bias=False), nn.GLU(), nn.Linear(HIDDEN, WIDTH, bias=False))
            for _ in range(experts)
        )

    def expert(self, number, x):
        return self.mlps[number](x)

    def dense(self, x, gates, chosen):
        y = torch.stack([mlp(x) for mlp in self.mlps], 1)  # [tokens, experts, WIDTH]
        return (y.gather(1, chosen[..., None].expand(-1, -1, WIDTH)) * gates[..., None]).sum(1)


SPARSE = [(Stacked, style) for style in ("loop", "by_gate", "by_token", "grouped", "gather")]
SPARSE += [(Listed, style) for style in ("loop", "by_gate", "by_token")]
DENSE = [(Stacked, "dense"), (Listed, "dense")]


@pytest.mark.parametrize(("form", "style"), SPARSE + DENSE)
@pytest.mark.parametrize(("tokens", "experts", "k"), [(4, 4, 2), (3, 8, 2), (1, 6, 1)])
def test_a_token_pays_for_its_own_experts(form, style, tokens, experts, k):
    t = tracer.trace(form(style, experts, k), inputs=meta(tokens, WIDTH))
    router = WIDTH * experts
    assert t.matmul_flops == 2 * tokens * (router + k * EXPERT)
    assert t.wasted_flops == (2 * tokens * (experts - k) * EXPERT if style == "dense" else 0)
    assert (t.params, t.matmul_params, t.active_params) == (router + experts * EXPERT,) * 2 + (router + k * EXPERT,)
    assert t.audit["idle_experts"] == -2 * tokens * (experts - k) * EXPERT
    assert set(t.audit) == {"rule", "embedding", "attention", "norm", "elementwise", "idle_experts"}
    assert len(t.assumptions) == 1
    assert "balanced" in t.assumptions[0]
    touched = experts * (1 - (1 - k / experts) ** tokens)
    assert t.min_bytes == round(4 * (router + touched * EXPERT + 2 * tokens * WIDTH))


@pytest.mark.parametrize(("form", "style"), SPARSE + DENSE)
def test_training_costs_three_passes(form, style):
    t = tracer.trace(form(style), inputs=meta(4, WIDTH, requires_grad=True), mode="train")
    assert (t.matmul_flops, t.wasted_flops) == (3 * 6400, 3 * 2 * 4 * 2 * EXPERT if style == "dense" else 0)
    assert sum(t.audit.values()) == t.flops


def test_a_choice_that_gates_nothing_wastes_nothing():
    t = tracer.trace(Stacked("soft"), inputs=meta(4, WIDTH))
    assert (t.wasted_flops, t.active_params) == (0, t.params)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("mode", ["forward", "decode"])
def test_transformers_implementations_agree(implementation, mode):
    config = small_config("mixtral", num_local_experts=5, num_experts_per_tok=2, experts_implementation=implementation)
    t = tracer.trace(config, 7, mode=mode)
    expert = 3 * 32 * 48
    assert t["model.layers.1.mlp.experts"].matmul_flops == 2 * t.tokens * 2 * expert
    assert t.params - t.active_params == 3 * (5 - 2) * expert


@pytest.mark.parametrize(
    ("name", "active"),
    [("mixtral-8x7b", 12_879_925_248), ("qwen3-30b-a3b", 3_353_032_704), ("deepseek-v3", 37_552_282_624)],
)
def test_active_parameters_of_published_models(name, active):
    assert tracer.trace(name, 64).active_params == active
