"""Times torch's fused attention kernels on this machine's GPU, in both passes and in runs long enough to be throttled.

python -m benchmarks.gpu.attention FILE
"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

BACKENDS = {
    "default": nullcontext,
    "flash": partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION),
    "efficient": partial(sdpa_kernel, SDPBackend.EFFICIENT_ATTENTION),
}
SHAPES = [(16, 1024), (4, 4096), (2, 8192), (1, 32768)]  # batch, length
HEADS = [(32, 32, 64), (32, 8, 128), (4, 1, 128), (16, 8, 256)]  # of queries, of keys, and their width
RUN_SECONDS = 0.15


def seconds_each(call: Callable[[], Any]) -> float:
    """Over the second of two runs. A first call may build a kernel, and a second tells how many fill a run."""
    call()
    calls = 1
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        seconds = (time.perf_counter() - start) / calls
        calls = max(round(RUN_SECONDS / seconds), 1)
    return seconds


def measure(batch: int, length: int, heads: int, kv_heads: int, width: int, **masking: Any) -> dict[str, Any]:
    def random(count: int) -> torch.Tensor:
        return torch.randn(batch, length, count, width, dtype=torch.bfloat16, device="cuda").transpose(1, 2)

    inputs, gradient = [random(count).requires_grad_() for count in (heads, kv_heads, kv_heads)], random(heads)
    forward = partial(F.scaled_dot_product_attention, *inputs, enable_gqa=heads != kv_heads, **masking)
    out = forward()
    backward = partial(torch.autograd.grad, out, inputs, gradient, retain_graph=True)
    return {"kernel": out.grad_fn.name(), "forward": seconds_each(forward), "backward": seconds_each(backward)}


def main() -> None:
    rows = []
    for backend, (batch, length), (heads, kv_heads, width), mask in product(
        BACKENDS, SHAPES, HEADS, ("causal", "none", "given")
    ):
        is_wanted = {"causal": backend != "efficient", "none": backend == "default" and length == 4096}
        if not is_wanted.get(mask, backend != "flash" and length == 4096):
            continue
        shape = {"batch": batch, "length": length, "heads": heads, "kv_heads": kv_heads, "width": width}
        masking: dict[str, Any] = {"is_causal": mask == "causal"}
        if mask == "given":
            shape["kv_heads"] = heads
            masking = {"attn_mask": torch.ones(1, 1, length, length, dtype=torch.bool, device="cuda").tril()}
        with BACKENDS[backend]():
            setting = {"device": torch.cuda.get_device_name(), "backend": backend, "mask": mask}
            rows.append(setting | shape | measure(**shape, **masking))
        Path(sys.argv[1]).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    main()
