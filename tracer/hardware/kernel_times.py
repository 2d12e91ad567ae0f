"""How long each kernel of a step takes on one device of a job."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from statistics import NormalDist

from tracer.analysis.launches import Row, calls_by_kernel
from tracer.graph.kernels import Conv, Gemm, Heads, Kernel, Transfer
from tracer.hardware.collectives import transfer_seconds
from tracer.hardware.convolutions import conv_seconds
from tracer.hardware.devices import Device
from tracer.hardware.eager import eager_constants, unaligned_rates, vector_seconds
from tracer.hardware.kernels import MICROSECOND, Rates, kernel_seconds

MINOR_SHARE = 0.01  # of a step's FLOPs: products below it may run in a dtype whose peak is unknown
INDEX_DTYPES = ("bool", "int32", "int64")  # of masks and indices: no datasheet has a peak for them, and none is missed
GROUPED_KERNELS = ("sm90", "sm100", "sm103")  # where torch has one kernel for a grouped product, in bfloat16
HALF_RATE_FLOAT32 = ("sm70", "sm75", "sm80")  # these have float32 units for half of the instructions that they issue
# The share of kernel time in products up to which steps were seen to keep their clocks, and from which they were not.
LIGHT_LOAD, FULL_LOAD = 0.5, 0.8


class Peaks:
    """The FLOP/s of each dtype that a step computes in."""

    def __init__(self, rows: list[Row], device: Device) -> None:
        self.device = device
        self.products: Counter[str] = Counter()
        flops: Counter[str] = Counter()
        self.calls = calls_by_kernel(rows)
        for kernel, calls in self.calls.items():
            flops[device.precision(kernel.dtype)] += kernel.cost.hardware_flops * calls
            if kernel.is_product:
                self.products[device.precision(kernel.dtype)] += kernel.cost.hardware_flops * calls
        self.major = [name for name, count in self.products.most_common() if count > MINOR_SHARE * flops.total()]
        for precision in self.major:
            device.peak(precision)  # raises if it is unknown
        self.unknown = [name for name in +flops if name not in device.tflops and name not in INDEX_DTYPES]
        self.fallback = "float32" if "float32" in device.tflops else min(device.tflops, key=device.peak)
        multiply_adds = device.peak(self.fallback) / 2
        self.instructions = multiply_adds * (2 if device.architecture in HALF_RATE_FLOAT32 else 1)  # per second

    def of(self, kernel: Kernel) -> float:
        precision = self.device.precision(kernel.dtype)
        return self.device.peak(precision if precision in self.device.tflops else self.fallback)


@dataclass(frozen=True, kw_only=True)
class KernelTimer:
    peaks: Peaks
    eager: bool
    splits: Mapping[str, int] = field(default_factory=dict)  # by phase: the devices that share its work ideally
    trainers: int = 0  # devices that train in step; 0 outside training

    @cached_property
    def straggling(self) -> float:
        """The time of the slowest trainer over the mean: the expected maximum of normal draws, by Blom's formula."""
        deviations = NormalDist().inv_cdf((self.trainers - 0.375) / (self.trainers + 0.25)) if self.trainers else 0
        return 1 + self.peaks.device.calibration.training.spread * deviations

    @cached_property
    def throttling(self) -> float:
        """From 0 to 1: how far a training run's products fall from their rates in a burst to those at the power limit.

        Kernels that wait for memory draw less power, so a step with enough of them keeps its clocks.
        """
        if not self.trainers or self.peaks.device.calibration.training.product_share == 1:
            return 0.0
        seconds: dict[bool, float] = {True: 0, False: 0}
        for kernel, calls in self.peaks.calls.items():
            if kernel.phase != "optimizer" and not isinstance(kernel.geometry, Transfer):
                seconds[kernel.is_product] += calls * self._seconds(kernel, inf, throttling=0)
        load = seconds[True] / (sum(seconds.values()) or 1)
        return min(max((load - LIGHT_LOAD) / (FULL_LOAD - LIGHT_LOAD), 0), 1)

    def split(self, kernel: Kernel) -> int:
        return self.splits.get(kernel.phase, 1)

    def seconds(self, kernels: Collection[Kernel]) -> dict[Kernel, float]:
        """Of one run of each, with the device or the links to itself."""
        ceilings = unaligned_rates(kernels) if self.eager else {}  # a compiler pads them
        return {kernel: self._seconds(kernel, ceilings.get(kernel, inf), self.throttling) for kernel in kernels}

    def separate_products(self, kernel: Kernel) -> int:
        """The products that torch launches one by one, once the host has read a grouped product's offsets; else 0."""
        if not self.eager or not isinstance(kernel.geometry, Gemm):
            return 0
        architecture = self.peaks.device.architecture
        has_kernel = architecture is None or (architecture in GROUPED_KERNELS and kernel.dtype == "bfloat16")
        is_loop = kernel.op == "transformers.grouped_mm_fallback" or (kernel.op == "_grouped_mm" and not has_kernel)
        return kernel.geometry.batch if is_loop else 0

    def host_seconds(self, kernel: Kernel) -> float:
        """Of its launch. Trainers drive the collectives inside a layer from Python, tuned or not."""
        transfer, eager = kernel.geometry, eager_constants()
        if self.trainers and isinstance(transfer, Transfer) and _splits_a_layer(transfer):
            return self.peaks.device.calibration.training.collective_launch_us * MICROSECOND
        if not self.eager:
            return 0.0
        return (eager.backward_launch_us if kernel.phase == "backward" else eager.forward_launch_us) * MICROSECOND

    def _seconds(self, kernel: Kernel, ceiling: float, throttling: float) -> float:
        """It reaches no more than `ceiling` FLOP/s."""
        device, shape = self.peaks.device, kernel.geometry
        calibration = device.calibration
        if isinstance(shape, Transfer):
            return transfer_seconds(shape, device)
        if not kernel.is_launched:
            return 0.0
        separate = self.separate_products(kernel)
        is_grouped = "grouped_mm" in kernel.op and not separate
        gemm = calibration.for_product(device.precision(kernel.dtype), is_grouped=is_grouped)
        peak = self.peaks.of(kernel)
        if isinstance(shape, Heads):
            slowdown = device.attention_slowdown * (1 + throttling * (calibration.training.attention_slowdown - 1))
            slowdown *= eager_constants().attention_backward_slowdown if kernel.op.endswith("backward") else 1
            peak /= max(slowdown, calibration.attention.compute)  # no kernel beats the peak
        elif kernel.is_product:
            if device.precision(kernel.dtype) != "float32":  # which leaves the matrix units idle
                peak /= 1 + throttling * max(gemm.compute / calibration.training.product_share - 1, 0)
            peak = min(peak, ceiling / calibration.gemm.compute)
        runs = separate or 1
        split = self.split(kernel) * runs
        rates = Rates(flops=peak * split, bytes=device.bandwidth * split, instructions=self.peaks.instructions * split)

        if isinstance(shape, Conv):
            each = conv_seconds(kernel, shape, rates, device, eager=self.eager)
        elif kernel.is_product:
            each = kernel_seconds(kernel, rates, calibration._replace(gemm=gemm), split)
        else:
            each = (vector_seconds if self.eager else kernel_seconds)(kernel, rates, calibration)
        return self.straggling * runs * each


def _splits_a_layer(transfer: Transfer) -> bool:
    return transfer.name != "send" and not transfer.axis.strategy.is_data_parallel
