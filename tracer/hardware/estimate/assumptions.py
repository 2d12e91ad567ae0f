"""Whatever an estimate's times rest on that was neither traced nor measured."""

from collections.abc import Callable
from dataclasses import replace

from tracer.analysis.launches import Row
from tracer.analysis.ledger import EAGER_COUNTS, Ledger
from tracer.graph.generation import DRAFTS_ACCEPTED
from tracer.graph.kernels import Transfer
from tracer.hardware import host_link
from tracer.hardware.calibrations import networks
from tracer.hardware.collectives import crosses_nodes
from tracer.hardware.devices import Device
from tracer.hardware.estimate.attention import attention_assumptions
from tracer.hardware.estimate.ranks import pipeline_assumptions
from tracer.hardware.formats import format_assumptions
from tracer.hardware.kernel_times import KernelTimer

_NOTABLE_CHANGE = 0.01  # of the time


def time_assumptions(ledger: Ledger, rows: list[Row], timer: KernelTimer, *, ideal_split: int) -> list[str]:
    """`rows` are the kernels that run, and `ideal_split` the devices that one device's trace is divided among."""
    peaks, device = timer.peaks, timer.peaks.device
    said = [device.note] if device.note else []
    if ledger.has_eager_counts:
        said.append(EAGER_COUNTS)
    if not device.calibrated:
        said.append(f"{device.name} is uncalibrated: its kernels are given the efficiency measured on other GPUs.")
    if peaks.unknown:
        said.append(
            f"No {' or '.join(peaks.unknown)} peak is known for {device.name}; "
            f"vector work and minor products in it are timed at the {peaks.fallback} peak."
        )
    if "float32" in peaks.major and device.tflops.get("tf32", 0) > device.tflops["float32"]:
        said.append(
            f"float32 matrix products run at {device.tflops['float32']:g} TFLOP/s. For the "
            f"{device.tflops['tf32']:g} of TF32, trace with matmul_dtype='tf32' (--matmul-dtype tf32), "
            "or after torch.set_float32_matmul_precision('high')."
        )
    if any(timer.separate_products(row.kernel) for row in rows):
        said.append(
            f"Eager torch has no grouped kernel for this dtype on {device.name}: the host waits for the offsets, "
            "then launches one product for each expert."
        )
    if any(host_link.is_host_copy(row.kernel) for row in rows):
        said.append(host_link.assumption(device))
    said += format_assumptions(ledger, device)
    if (new_tokens := ledger.setup.recipe.new_tokens or 1) > 1:
        said.append(f"All {new_tokens:,} new tokens of a step are accepted, and drafting them takes no time.")
    if DRAFTS_ACCEPTED in ledger.assumptions:
        said.append(DRAFTS_ACCEPTED)
    if ideal_split > 1:
        said.append(f"The split over {ideal_split:,} devices is ideal: communication takes no time.")
    said += pipeline_assumptions(ledger)
    if timer.throttling:
        burst, sustained = device.calibration.gemm.compute, device.calibration.training.product_share
        said.append(f"In a long run, the power limit slows products from {burst:.0%} of peak towards {sustained:.0%}.")
    said += attention_assumptions(ledger, timer)
    if timer.trainers > 1:
        said.append(
            f"All {timer.trainers:,} devices wait for the slowest, whose kernels take {timer.straggling - 1:.0%} "
            "longer than the mean."
        )
    return said


def uses_network(rows: list[Row], device: Device) -> bool:
    transfers = {row.kernel.geometry for row in rows if isinstance(row.kernel.geometry, Transfer)}
    return any(crosses_nodes(transfer, device) for transfer in transfers)


def network_assumption(device: Device, seconds: float, seconds_on: Callable[[Device], float]) -> str:
    """With how much of the step hangs on the kind of network, which the device's name does not tell."""
    cards = f"Nodes hold {device.node_size} devices, each with {device.network_gb_s:g} GB/s to other nodes"
    if not isinstance(device.network, str):
        return f"{cards} on a given network."
    other = next(name for name in networks() if name != device.network)
    change = seconds_on(replace(device, network=other)) / seconds - 1
    if abs(change) < _NOTABLE_CHANGE:
        return f"{cards} on a {device.network} network."
    return f"{cards} on a {device.network} network. With --network {other}, a step's time changes by {change:+.0%}."
