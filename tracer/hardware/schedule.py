"""The time of a whole step: its kernels, the host that launches them, and its collectives."""

from collections import Counter, defaultdict
from math import inf, log2
from typing import NamedTuple

from tracer.analysis.ledger import Heads, Kernel, Row, Transfer
from tracer.hardware.collectives import exposed_seconds
from tracer.hardware.devices import Device, precision_of
from tracer.hardware.eager import eager_constants, unaligned_rates
from tracer.hardware.kernels import MICROSECOND, is_product, kernel_seconds

MINOR_SHARE = 0.01  # of a step's FLOPs: products below it may run in a dtype whose peak is unknown


class Peaks:
    """The FLOP/s of each dtype that a step computes in."""

    def __init__(self, rows: list[Row], device: Device) -> None:
        self.device = device
        self.products: Counter[str] = Counter()
        flops: Counter[str] = Counter()
        for kernel, calls in _calls(rows).items():
            flops[precision_of(kernel.dtype)] += kernel.cost.hardware_flops * calls
            if is_product(kernel):
                self.products[precision_of(kernel.dtype)] += kernel.cost.hardware_flops * calls
        self.major = [name for name, count in self.products.most_common() if count > MINOR_SHARE * flops.total()]
        for precision in self.major:
            device.peak(precision)  # raises if it is unknown
        self.unknown = [name for name in +flops if name not in device.tflops]
        self.slowest = min(device.tflops, key=device.peak)

    def of(self, kernel: Kernel) -> float:
        precision = precision_of(kernel.dtype)
        return self.device.peak(precision if precision in self.device.tflops else self.slowest)


class Priced(NamedTuple):
    """All the calls of one row, on one device."""

    row: Row
    split: int  # devices that share its work
    compute_seconds: float  # at the peak of its dtype
    seconds: float  # for a collective, the part that nothing hides


class Schedule(NamedTuple):
    rows: list[Priced]
    kernel_seconds: float
    launch_seconds: float  # for which the device waits on the host
    communication_seconds: float  # that nothing hides

    @property
    def seconds(self) -> float:
        return self.kernel_seconds + self.launch_seconds + self.communication_seconds


def training_slowdowns(device: Device, trainers: int) -> tuple[float, float]:
    """How many times longer every kernel takes when `trainers` devices train in step, and products' arithmetic."""
    constants = device.calibration.training
    return 1 + constants.straggling * log2(trainers), constants.product_slowdown if trainers > 1 else 1


def schedule(
    rows: list[Row], peaks: Peaks, splits: dict[str, int], grad_accum: int, *, eager: bool, trainers: int = 1
) -> Schedule:
    """Price `rows`, of which the work in each phase is shared by `splits[phase]` devices."""
    device = peaks.device
    straggling, products = training_slowdowns(device, trainers)
    phases: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        phases[row.kernel.phase].append(row)
    unaligned = unaligned_rates(_calls(rows)) if eager else {}  # a compiler pads them

    priced: list[Priced] = []
    kernels = launches = communication = 0.0
    for phase, members in phases.items():
        split, calls = splits[phase], _calls(members)
        peak = {kernel: peaks.of(kernel) for kernel in calls}
        sustained = {kernel: peak[kernel] / (products if is_product(kernel) else 1) for kernel in calls}
        once = {
            kernel: straggling
            * _run_seconds(kernel, sustained[kernel], unaligned.get(kernel, inf), device, split, eager)
            for kernel in calls
            if not isinstance(kernel.geometry, Transfer)
        }
        busy = sum(seconds * calls[kernel] for kernel, seconds in once.items())
        exposed = exposed_seconds(members, busy, grad_accum, device)
        waiting = sum(exposed.values())
        if eager:  # the host runs ahead of the device, so the slower of the two sets the pace
            launched = sum(count for kernel, count in calls.items() if once.get(kernel) != 0)
            launches += max((launched - 1) * _launch_seconds(phase) - busy - waiting, 0)
        kernels += busy
        communication += waiting
        for row in members:
            compute = row.kernel.cost.hardware_flops * row.calls / peak[row.kernel] / split
            priced.append(Priced(row, split, compute, exposed[row] if row in exposed else once[row.kernel] * row.calls))
    return Schedule(priced, kernels, launches, communication)


def _run_seconds(kernel: Kernel, peak: float, ceiling: float, device: Device, split: int, eager: bool) -> float:
    """One run of a kernel that reaches no more than `ceiling` FLOP/s."""
    constants, bandwidth = eager_constants(), device.bandwidth
    peak = min(peak, ceiling / device.calibration.gemm.compute)
    if isinstance(kernel.geometry, Heads):
        peak /= device.attention_slowdown
        peak /= constants.attention_backward_slowdown if kernel.op.endswith("backward") else 1
    if eager and not is_product(kernel):
        bandwidth /= constants.vector_slowdown
    return kernel_seconds(kernel, peak, bandwidth, device.calibration, split)


def _launch_seconds(phase: str) -> float:
    constants = eager_constants()
    return (constants.backward_launch_us if phase == "backward" else constants.forward_launch_us) * MICROSECOND


def _calls(rows: list[Row]) -> Counter[Kernel]:
    calls: Counter[Kernel] = Counter()
    for row in rows:
        calls[row.kernel] += row.calls
    return calls
