"""The step as a compiled or serving stack runs it.

Neighbouring vector operators become one kernel. Attention is fused and skips masked pairs, the cache grows in place,
copies that only repeat a tensor are not made, and wasted products are left out.
"""

from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import groupby

from tracer.analysis.ledger import Gemm, Heads, Kernel, Row
from tracer.analysis.pricing import NO_ROLE
from tracer.analysis.step import PricedStep
from tracer.analysis.weights import GATHERS
from tracer.capture.records import INPUT, WEIGHT, Op, Storage, Value
from tracer.costs.cost import Cost


def tuned_rows(step: PricedStep) -> list[Row]:
    launched = [(op, kernel) for op, kernel in zip(step.run.ops, step.kernels, strict=True) if kernel.cost.bytes]
    tuner = _Tuner(step, [op for op, _ in launched])
    counts: Counter[tuple[str, Kernel]] = Counter()
    for (is_vector, _, times), group in groupby(
        launched, lambda each: (_merges(each[1]), each[1].phase, step.times(each[0]))
    ):
        members = list(group)
        tuned = (
            [(members[0][0], tuner.merged(members))] if is_vector else [(op, tuner.product(op, k)) for op, k in members]
        )
        for op, kernel in tuned:
            if kernel.cost.bytes:
                counts[op.site.module, kernel] += times
    return [Row(module, kernel, calls) for (module, kernel), calls in counts.items()]


def _merges(kernel: Kernel) -> bool:
    return kernel.geometry is None and kernel.kind not in ("matmul", "conv", "collective")


class _Tuner:
    def __init__(self, step: PricedStep, ops: list[Op]) -> None:
        self._step = step
        self._last_read = {value.storage: op.index for op in ops for value in op.inputs}
        self._made: dict[Op, list[Storage]] = {}
        for storage in step.run.storages:
            if storage.op is not None:
                self._made.setdefault(storage.op, []).append(storage)
        self._touched = {use.op: each.touched_share for each in step.mixtures if each.needed < 1 for use in each.uses}
        self._shared = cache(Kernel)  # layers that are alike share their kernels

    def merged(self, members: list[tuple[Op, Kernel]]) -> Kernel:
        appends, end = self._step.cache.appends, members[-1][0].index
        inside: set[Storage] = set()
        flops = read = written = 0
        for op, kernel in members:
            flops += kernel.cost.hardware_flops
            made = self._made.get(op, [])
            if op in appends:
                written += appends[op]
            elif not _only_repeats(op) and not self._pairs(op):
                sources = [value for value in op.inputs if value.storage not in inside and _is_live(value.storage)]
                is_partial = op.call.name in GATHERS or op.call.mutated
                share = sum(value.spec.nbytes for value in sources)
                read += min(share, kernel.cost.bytes_read) if is_partial else share
                inside.update(value.storage for value in sources)
                kept = (s for s in made if _is_live(s) and (s.freed is None or self._last_read.get(s, 0) > end))
                written += kernel.cost.bytes_written if op.call.mutated else sum(storage.nbytes for storage in kept)
            inside.update(made)
        first = members[0][1]
        cost = Cost(vector_flops=flops, bytes_read=read, bytes_written=written)
        return self._shared("fused", "elementwise", first.phase, cost, first.dtype, "", first.source, None)

    def product(self, op: Op, kernel: Kernel) -> Kernel:
        cost, geometry, pairs = kernel.cost, kernel.geometry, self._pairs(op)
        spared = 0
        if kernel.kind == "attention":
            for place, value in enumerate(op.inputs):
                is_matrix = pairs and (value.spec.numel == pairs if isinstance(geometry, Gemm) else place == 3)
                spared += value.spec.nbytes - (0 if is_matrix else _unrepeated_bytes(value))
        elif op in self._touched:
            spared = round(cost.bytes_read * (1 - self._touched[op]))
        if not (spared or pairs or cost.wasted_flops):
            return kernel
        if isinstance(geometry, Gemm) and cost.wasted_flops:
            rows = geometry.m * cost.matmul_flops // (cost.matmul_flops + cost.wasted_flops)
            geometry = geometry._replace(m=max(rows, 1))
        written = 0 if isinstance(geometry, Gemm) and op.call.out.numel == pairs else cost.bytes_written
        if cost.wasted_flops:
            written = written * cost.matmul_flops // (cost.matmul_flops + cost.wasted_flops)
        cost = replace(
            cost, wasted_flops=0, masked_run_flops=0, bytes_read=max(cost.bytes_read - spared, 1), bytes_written=written
        )
        geometry = geometry if isinstance(geometry, Heads) or not pairs else None
        return self._shared(
            kernel.op, kernel.kind, kernel.phase, cost, kernel.dtype, kernel.shapes, kernel.source, geometry
        )

    def _pairs(self, op: Op) -> int:
        return self._step.roles.get(op.cause or op, NO_ROLE).pairs


def _is_live(storage: Storage) -> bool:
    """Masks and position tables depend on no input or weight, and a tuned stack makes them once."""
    op = storage.op
    return bool(storage.origin & (INPUT | WEIGHT)) or op is None or op.cause is not None


def _only_repeats(op: Op) -> bool:
    return op.call.name == "clone" and op.inputs[0].spec.nbytes < op.call.out.nbytes


def _unrepeated_bytes(value: Value) -> int:
    op = value.storage.op
    return min(op.inputs[0].spec.nbytes, value.spec.nbytes) if op and _only_repeats(op) else value.spec.nbytes
