"""Runs real steps on this machine's GPU, and appends what each took to a file of JSON lines.

    python -m benchmarks.gpu.measure FILE [--only TEXT ...] [--profiles FOLDER] [--headroom]

`python -m benchmarks.gpu.compare FILE` sets them beside their traces, and needs no GPU.
"""

import argparse
import gc
import json
import multiprocessing
import os
import time
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from torch.profiler import profile

from benchmarks.gpu.cases import GROUPS, Case
from benchmarks.gpu.real_steps import Step, real_step
from tracer.libraries.quiet import quiet

WARM_UP = 2  # steps: the first makes the optimizer's state
RUN_SECONDS = 3  # the power limit acts within a fraction of a second
HEADROOMS = (0.01, 0.02, 0.04, 0.06, 0.09, 0.12, 0.16, 0.2, 0.25, 0.3, 0.4)
LARGE_BYTES = 20e9  # smaller steps say little of a full card
FAILED_SECONDS = 150


def peak_bytes(step: Step) -> dict[str, int]:
    for _ in range(WARM_UP):
        step()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    step()
    free, total = torch.cuda.mem_get_info()
    return {
        "allocated": torch.cuda.max_memory_allocated(),
        "requested": torch.cuda.memory_stats()["requested_bytes.all.peak"],
        "reserved": torch.cuda.max_memory_reserved(),
        "context": total - free - torch.cuda.memory_reserved(),
    }


def sustained(step: Step) -> dict[str, float]:
    """Over the second half of a run of steps."""
    readings, end = [], time.perf_counter() + RUN_SECONDS
    while (start := time.perf_counter()) < end or len(readings) < 2:
        step()
        watts, mhz = torch.cuda.power_draw() / 1e3, torch.cuda.clock_rate()
        torch.cuda.synchronize()
        readings.append((time.perf_counter() - start, watts, mhz))
    seconds, watts, mhz = zip(*readings[len(readings) // 2 :], strict=True)
    return {"seconds": median(seconds), "watts": mean(watts), "mhz": mean(mhz)}


def runs_within(case: Case, nbytes: float) -> bool:
    """From an empty allocator that may reserve no more than that."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(nbytes / torch.cuda.mem_get_info()[1], 1.0))
    try:
        _, step = real_step(case)
        for _ in range(WARM_UP + 1):
            step()
    except torch.OutOfMemoryError:
        return False
    return True


def measure(case: Case, output: Path, profiles: Path | None, finds_headroom: bool) -> None:
    started = time.perf_counter()
    with quiet():
        model, step = real_step(case)
        found: dict[str, Any] = {"case": case.name, "device": torch.cuda.get_device_name(), "torch": torch.__version__}
        found |= peak_bytes(step) | sustained(step)
        found["is_finite"] = all(bool(weight.isfinite().all()) for weight in list(model.parameters())[-2:])
        if profiles:
            with profile(record_shapes=True) as run:
                step()
                torch.cuda.synchronize()
            run.export_chrome_trace(str(profiles / f"{case.name}.json.gz"))
        del model, step
        gc.collect()
        found["workspaces"] = torch.cuda.memory_allocated()  # of cuBLAS: they outlive the model
        if finds_headroom and found["allocated"] > LARGE_BYTES:
            sufficient = (each for each in HEADROOMS if runs_within(case, found["allocated"] * (1 + each)))
            found["headroom"] = next(sufficient, None)
    with output.open("a", encoding="utf-8") as file:
        print(json.dumps(found), file=file)
    print(f"{case.name}: {time.perf_counter() - started:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help=f"parts of names, or of {', '.join(GROUPS)}")
    parser.add_argument("--profiles", type=Path, help="a folder for a profile of each step")
    parser.add_argument("--headroom", action="store_true", help="find the least memory in which each large step runs")
    args = parser.parse_args()
    # Each case has an allocator and a process group to itself. Imports are shared, and must leave CUDA alone.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["benchmarks.gpu.real_steps", "transformers.models.llama.modeling_llama"])
    for group, cases in GROUPS.items():
        for case in cases:
            if any(text in f"{group} {case.name}" for text in args.only):
                process = processes.Process(target=measure, args=(case, args.output, args.profiles, args.headroom))
                process.start()
                process.join(FAILED_SECONDS)
                process.kill()


if __name__ == "__main__":
    main()
