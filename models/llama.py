"""A Llama-style model: rotary positions, hand-written RMSNorm, grouped-query SDPA, a gated MLP and a cache."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    vocab_size: int = 32000
    layers: int = 8
    heads: int = 8
    kv_heads: int = 2
    width: int = 512
    mlp_width: int = 1408
    rope_base: float = 10000.0

    @property
    def head_width(self) -> int:
        return self.width // self.heads


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype) * self.weight


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.head_width = config.head_width
        self.q = nn.Linear(config.width, config.heads * config.head_width, bias=False)
        self.k = nn.Linear(config.width, config.kv_heads * config.head_width, bias=False)
        self.v = nn.Linear(config.width, config.kv_heads * config.head_width, bias=False)
        self.out = nn.Linear(config.heads * config.head_width, config.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: Tensor | None) -> Tensor:
        q, k, v = (
            linear(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for linear in (self.q, self.k, self.v)
        )
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)  # [B, heads or kv_heads, T, head_width]
        new, visible = x.shape[1], None
        if cache is not None:
            cache[0, :, :, -new:], cache[1, :, :, -new:] = k, v
            k, v = cache
            context = k.shape[2]
            if new > 1:  # `is_causal` would align the new tokens with the start of the cache, not its end
                visible = torch.ones(new, context, dtype=torch.bool, device=x.device).tril(context - new)
        mixed = F.scaled_dot_product_attention(q, k, v, visible, is_causal=cache is None, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class GatedMLP(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate = nn.Linear(config.width, config.mlp_width, bias=False)
        self.up = nn.Linear(config.width, config.mlp_width, bias=False)
        self.down = nn.Linear(config.mlp_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, config: LlamaConfig, mlp: nn.Module) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(config.width)
        self.attention = Attention(config)
        self.mlp_norm = RMSNorm(config.width)
        self.mlp = mlp

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: Tensor | None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin, cache)
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    def __init__(self, config: LlamaConfig | None = None, mlp: Callable[[LlamaConfig], nn.Module] = GatedMLP) -> None:
        super().__init__()
        self.config = config = config or LlamaConfig()
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.layers = nn.ModuleList(Block(config, mlp(config)) for _ in range(config.layers))
        self.norm = RMSNorm(config.width)
        self.head = nn.Linear(config.width, config.vocab_size, bias=False)

    def new_cache(self, batch_size: int, length: int) -> list[Tensor]:
        """Each layer's keys and values: [2, B, kv_heads, length, head_width]."""
        shape = (2, batch_size, self.config.kv_heads, length, self.config.head_width)
        return [self.head.weight.new_zeros(shape) for _ in self.layers]

    def forward(self, tokens: Tensor, cache: list[Tensor] | None = None, start: int = 0) -> Tensor:
        """Logits [B, T, V]. With a cache, `tokens` follow the `start` tokens that it holds, and are added to it."""
        end = start + tokens.shape[1]
        x = self.embedding(tokens)  # [B, T, d]
        exponents = torch.arange(0, self.config.head_width, 2, device=x.device) / self.config.head_width
        angles = torch.arange(start, end, device=x.device)[:, None] / self.config.rope_base**exponents
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)  # [T, head_width / 2]
        for index, layer in enumerate(self.layers):
            x = layer(x, cos, sin, None if cache is None else cache[index][:, :, :, :end])
        return self.head(self.norm(x))
