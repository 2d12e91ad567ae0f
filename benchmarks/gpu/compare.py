"""Sets what `benchmarks.gpu.measure` and `benchmarks.gpu.attention` ran beside its traces. It needs no GPU.

python -m benchmarks.gpu.compare FILE ...
"""

import json
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import nn

import tracer
from benchmarks.gpu.cases import GROUPS, Case

GIGABYTE = 1e9
LONG = 4096  # shorter attention is a small part of a step
COLUMNS = {"Step": "", "GB": ".2f", "Error in memory": "+.1%", "ms": ".0f", "Error in time": "+.1%", "MHz": ".0f"}


def alone(name: str) -> tracer.Device:
    """A rank that runs alone waits for no link and for no other device."""
    device = tracer.Device.like(name, scale_up_gb_s=1e6, network_gb_s=1e6, network="dedicated")
    training = device.calibration.training._replace(spread=0)
    return replace(device, calibration=device.calibration._replace(training=training))


def compared(case: Case, run: dict[str, Any]) -> list[Any]:
    t, tensors = case.trace(), run["allocated"] - run["workspaces"]
    seconds = t.on(alone(run["device"])).seconds
    memory_error, time_error = t.memory.peak / tensors - 1, seconds / run["seconds"] - 1
    return [case.name, tensors / GIGABYTE, memory_error, run["seconds"] * 1e3, time_error, run["mhz"]]


class CausalAttention(nn.Module):
    def __init__(self, run: dict[str, Any]) -> None:
        super().__init__()
        shapes = [
            (run["batch"], run[heads], run["length"], run["width"]) for heads in ("heads", "kv_heads", "kv_heads")
        ]
        self.qkv = nn.ParameterList(torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)

    def forward(self) -> torch.Tensor:
        return F.scaled_dot_product_attention(*self.qkv, is_causal=True, enable_gqa=True)


def attention_slowdown(run: dict[str, Any]) -> float:
    """The measured time of both passes over that predicted in training."""
    t = tracer.trace(CausalAttention(run), inputs=(), mode="train", optimizer="none")
    return (run["forward"] + run["backward"]) / t.on(alone(run["device"])).by("kind")["attention"].seconds


def print_attention(runs: list[dict[str, Any]]) -> None:
    found = defaultdict(list)
    for run in runs:
        if run["mask"] == "causal" and run["length"] >= LONG:
            found[run["kernel"], run["width"]].append(attention_slowdown(run))
    rows = [[*kernel, len(each), min(each), median(each), max(each)] for kernel, each in sorted(found.items())]
    print("\nattention: measured over predicted time\n")
    print(tabulate(rows, ["Kernel", "Head width", "Shapes", "Least", "Median", "Most"], "github", floatfmt=".2f"))


def main() -> None:
    lines = [line for name in sys.argv[1:] for line in Path(name).read_text(encoding="utf-8").splitlines()]
    records = [json.loads(line) for line in lines]
    runs = {run["case"]: run for run in records if "case" in run}
    for group, cases in GROUPS.items():
        if rows := [compared(case, runs[case.name]) for case in cases if case.name in runs]:
            memory, time = (median(abs(row[column]) for row in rows) for column in (2, 4))
            print(f"\n{group}: median errors of {memory:.1%} in memory and {time:.1%} in time\n")
            print(tabulate(rows, list(COLUMNS), tablefmt="github", floatfmt=list(COLUMNS.values())))
    if kernels := [run for run in records if "kernel" in run]:
        print_attention(kernels)


if __name__ == "__main__":
    main()
