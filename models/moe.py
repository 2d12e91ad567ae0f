"""The Llama-style model with a mixture of experts for each MLP, written as a loop over `nonzero`."""

from functools import partial

import torch
from torch import Tensor, nn

from models.llama import GatedMLP, Llama, LlamaConfig


class Experts(nn.Module):
    """A router sends each token to its `top_k` best experts, and mixes what they return."""

    def __init__(self, config: LlamaConfig, experts: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.router = nn.Linear(config.width, experts, bias=False)
        self.experts = nn.ModuleList(GatedMLP(config) for _ in range(experts))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)  # [N, d]
        scores, chosen = self.router(tokens).topk(self.top_k)  # [N, top_k]
        shares = scores.softmax(-1)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, ranks = (chosen == number).nonzero(as_tuple=True)
            mixed.index_add_(0, rows, (expert(tokens[rows]) * shares[rows, ranks, None]).to(mixed.dtype))
        return mixed.view_as(x)


class MoE(Llama):
    def __init__(self, config: LlamaConfig | None = None, experts: int = 8, top_k: int = 2) -> None:
        super().__init__(config, mlp=partial(Experts, experts=experts, top_k=top_k))
