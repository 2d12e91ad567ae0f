"""How long collectives take, inside and between nodes, and how much of that computation hides."""

import re
from collections.abc import Iterable
from math import ceil, sqrt

from tracer.analysis.ledger import Row, Transfer
from tracer.errors import TraceError
from tracer.hardware.calibration import CollectiveConstants
from tracer.hardware.devices import Device
from tracer.hardware.kernels import MICROSECOND

NETWORK_HOP_US = 5.0  # assumed: the measurements are all inside one node
_DATA_AXIS = re.compile("dp|data|shard|replica")  # the names that people give to data-parallel mesh axes


def ranks_per_node(transfer: Transfer, device: Device) -> int:
    """How many of the group sit in one node."""
    return min(transfer.size, ceil(device.node_size / max(transfer.stride, 1)))


def crosses_nodes(transfer: Transfer, device: Device) -> bool:
    return ranks_per_node(transfer, device) < transfer.size


def _link_rate(device: Device, ranks: int) -> float:
    """Bytes per second from one device to `ranks - 1` others of its node."""
    if device.scale_up_gb_s is None:
        raise TraceError(
            f"No interconnect rate is known for {device.name}, so its collectives cannot be timed. "
            "Give one with tracer.Device.like(device, scale_up_gb_s=...)."
        )
    return device.scale_up_gb_s * 1e9 * (1 if device.switched else (ranks - 1) / (device.node_size - 1))


def transfer_seconds(transfer: Transfer, device: Device, constants: CollectiveConstants) -> float:
    """One collective with the links to itself, as a ring: a latency per hop, and its bytes over the slowest link."""
    size, local = transfer.size, ranks_per_node(transfer, device)
    if size == 1:
        return 0.0
    nodes = ceil(size / local)
    passes = 2 if transfer.name == "all_reduce" else 1  # a reduce-scatter, then an all-gather
    if transfer.name == "all_to_all":  # no ring: each part goes straight to its rank
        hops, network_hops = 1, int(nodes > 1)
        inside, outside = (local - 1) / size, (size - local) / size
    else:
        hops, network_hops = passes * (size - 1), passes * (nodes - 1)
        inside = 1 if transfer.name == "broadcast" else passes * (size - 1) / size
        outside = inside / local  # each of the node's ranks carries a ring over its own network card
    wire = (transfer.nbytes / constants.bandwidth) * max(
        inside / _link_rate(device, local) if local > 1 else 0,
        outside / (device.network_gb_s * 1e9) if nodes > 1 else 0,
    )
    latency = constants.floor_us + hops * constants.hop_us + network_hops * NETWORK_HOP_US
    return latency * MICROSECOND + wire + sqrt(wire * constants.ramp_us * MICROSECOND)


def overlaps(transfer: Transfer, phase: str) -> bool:
    """Weights and gradients travel beside the computation. Activations, and the optimizer's traffic, hold it up."""
    return phase != "optimizer" and _DATA_AXIS.search(transfer.group.lower()) is not None


def exposed_seconds(rows: Iterable[Row], busy: float, grad_accum: int, device: Device) -> dict[Row, float]:
    """The time that each collective of one phase adds to it, when its other kernels take `busy` seconds."""
    alone: dict[Row, float] = {}
    blocking: list[Row] = []
    every_batch: list[Row] = []
    last_batch: list[Row] = []  # gradients are reduced across replicas once, beside the last micro-batch
    for row in rows:
        transfer = row.kernel.geometry
        if not isinstance(transfer, Transfer):
            continue
        alone[row] = transfer_seconds(transfer, device, device.calibration.collective)
        if not overlaps(transfer, row.kernel.phase):
            blocking.append(row)
        else:
            once = transfer.group == "dp" or row.calls % grad_accum
            (last_batch if once else every_batch).append(row)

    def total(group: list[Row]) -> float:
        return sum(alone[row] * row.calls for row in group)

    exposed = dict.fromkeys(alone, 0.0)
    window = busy + total(blocking)
    spare = max(window - total(every_batch), 0) / grad_accum
    for group, cover, batches in ((blocking, 0, 1), (every_batch, window, grad_accum), (last_batch, spare, 1)):
        if seconds := total(group):
            # The first gather or the last reduction of a micro-batch has nothing to hide behind.
            edge = batches * max(alone[row] for row in group)
            share = min(max(seconds - cover, edge) / seconds, 1)
            for row in group:
                exposed[row] = alone[row] * row.calls * share
    return exposed
