"""Sets the steps that `benchmarks.gpu.measure` ran beside their traces. It needs no GPU.

python -m benchmarks.gpu.compare FILE ...
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from tabulate import tabulate

import tracer
from benchmarks.gpu.cases import GROUPS, Case

GIGABYTE = 1e9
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


def main() -> None:
    lines = [line for name in sys.argv[1:] for line in Path(name).read_text(encoding="utf-8").splitlines()]
    runs = {run["case"]: run for run in map(json.loads, lines)}
    for group, cases in GROUPS.items():
        if rows := [compared(case, runs[case.name]) for case in cases if case.name in runs]:
            memory, time = (median(abs(row[column]) for row in rows) for column in (2, 4))
            print(f"\n{group}: median errors of {memory:.1%} in memory and {time:.1%} in time\n")
            print(tabulate(rows, list(COLUMNS), tablefmt="github", floatfmt=list(COLUMNS.values())))


if __name__ == "__main__":
    main()
