"""What other counters say on cases whose matmul FLOPs follow from a formula. A figure within 2% counts as right.

python benchmarks/peers.py
"""

import contextlib
import io
import warnings
from collections.abc import Callable

import ptflops
import thop
import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import tracer

T, D = 256, 512


class Attention(nn.Module):
    def __init__(self, window: int | None, fused: bool = True) -> None:
        super().__init__()
        self.window, self.fused = window, fused

    def forward(self, x: Tensor) -> Tensor:
        if not self.fused:
            return (x @ x.mT).softmax(-1) @ x
        mask = self.window and torch.ones(T, T, dtype=torch.bool).tril().triu(1 - self.window)
        return F.scaled_dot_product_attention(x, x, x, mask)


class GroupedExperts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, D, D, dtype=torch.bfloat16))

    def forward(self, x: Tensor) -> Tensor:
        return torch._grouped_mm(x.bfloat16(), self.weight, torch.arange(1, 5, dtype=torch.int32) * T // 4)


HEAD = (1, 1, T, D)
CASES: dict[str, tuple[nn.Module, tuple[int, ...], int]] = {
    "Linear": (nn.Linear(D, D, bias=False), (1, T, D), 2 * T * D * D),
    "Transposed convolution": (nn.ConvTranspose2d(8, 16, 3, 2, bias=False), (1, 8, 32, 32), 2 * 32 * 32 * 8 * 16 * 9),
    "LSTM": (nn.LSTM(D, D, batch_first=True), (1, T, D), 2 * T * 4 * D * 2 * D),
    "Attention, written out": (Attention(None, fused=False), HEAD, 4 * T * T * D),
    "SDPA": (Attention(None), HEAD, 4 * T * T * D),
    "SDPA, causal mask": (Attention(T), HEAD, 4 * D * T * (T + 1) // 2),
    "SDPA, window of 16": (Attention(16), HEAD, 4 * D * (16 * 17 // 2 + (T - 16) * 16)),
    "Encoder layer, eval": (
        nn.TransformerEncoderLayer(D, 8, 4 * D, batch_first=True).eval(),
        (1, T, D),
        24 * T * D * D + 4 * T * T * D,
    ),
    "Experts by grouped product": (GroupedExperts(), (T, D), 2 * T * D * D),
}


def flop_counter(model: nn.Module, x: Tensor) -> float:
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def with_ptflops(model: nn.Module, x: Tensor) -> float:
    macs, _ = ptflops.get_model_complexity_info(model, (1,), False, False, lambda _: x, backend="pytorch")
    return 2 * macs


TOOLS: dict[str, Callable[[nn.Module, Tensor], float]] = {
    "tracer": lambda model, x: tracer.trace(model, inputs=x).matmul_flops,
    "FlopCounterMode": flop_counter,
    "ultralytics-thop": lambda model, x: 2 * thop.profile(model, (x,), verbose=False)[0],
    "ptflops": with_ptflops,
}


def verdict(tool: Callable[[nn.Module, Tensor], float], model: nn.Module, shape: tuple[int, ...], right: int) -> str:
    try:
        with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            share = tool(model, torch.randn(shape)) / right
    except Exception:
        return "fails"
    return "right" if abs(share - 1) <= 0.02 else f"{share:.2g}x"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rows = [[name, *(verdict(tool, *case) for tool in TOOLS.values())] for name, case in CASES.items()]
    print(tabulate(rows, ["Case", *TOOLS], tablefmt="github"))
