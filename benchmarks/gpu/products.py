"""Times large 16-bit products on this machine's GPU, in a burst and then in a loop that reaches the power limit.

python -m benchmarks.gpu.products
"""

import time
from collections.abc import Callable
from typing import Any

import torch
from tabulate import tabulate

SHAPES = [(8192, 4096, 14336), (8192, 8192, 28672), (16384, 2048, 8192), (32768, 8192, 3584)]  # m, k, n
REST_SECONDS, BURST_CALLS, LOOP_SECONDS = 0.5, 5, 2


def seconds_each(call: Callable[[], Any], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def measure(m: int, k: int, n: int) -> list[float]:
    """A linear layer's three products: TFLOP/s in a burst and in the loop, then the watts and clock of the loop."""
    x, weight, gradient = (torch.randn(*each, dtype=torch.bfloat16, device="cuda") for each in ((m, k), (n, k), (m, n)))

    def products() -> Any:
        return x @ weight.T, gradient @ weight, gradient.T @ x

    seconds_each(products, 1)
    time.sleep(REST_SECONDS)
    burst = seconds_each(products, BURST_CALLS)
    _, sustained = (seconds_each(products, round(LOOP_SECONDS / burst)) for _ in range(2))
    teraflops = 3 * 2 * m * k * n / 1e12
    return [teraflops / burst, teraflops / sustained, torch.cuda.power_draw() / 1e3, torch.cuda.clock_rate()]


def main() -> None:
    rows = [[*shape, *measure(*shape)] for shape in SHAPES]
    print(tabulate(rows, ["m", "k", "n", "Burst, TFLOP/s", "Loop", "Watts", "MHz"], "github", floatfmt=".0f"))


if __name__ == "__main__":
    main()
