"""`Trace.advise`: traces the step again with other options."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from tracer.analysis.ledger import Ledger
from tracer.api.prepared import Origin, Prepared
from tracer.capture.isolation.interrupts import InterruptGuard
from tracer.errors import TraceError
from tracer.hardware.estimate import Estimate
from tracer.interpreter.collector import collecting_rarely
from tracer.progress import progress
from tracer.studies.advice.levers import Step
from tracer.studies.advice.result import Advice, Change
from tracer.studies.advice.search import Search
from tracer.studies.advice.sizes import wasteful_sizes
from tracer.studies.sketching.sketcher import Sketcher

Changes = Mapping[str, Any]  # the keywords of `trace` that change


def advise(origin: Origin, now: Estimate) -> Advice:
    changes = _searched(origin, now, Search.changes)
    return Advice(now=now, changes=changes, sizes=wasteful_sizes(now.ledger, now.device))


def remedies(origin: Origin, now: Estimate) -> list[tuple[str, str]]:
    """Those of the advice, from fewer traces. Nobody asked for them, so a refusal must not cost the estimate."""
    try:
        changes = _searched(origin, now, Search.remedies)
    except TraceError as error:
        return [("To fit", str(error))]
    return Advice(now=now, changes=changes, sizes=[]).remedies


@collecting_rarely()
def _searched(origin: Origin, now: Estimate, find: Callable[[Search], list[Change]]) -> list[Change]:
    ideal_split = None if now.ledger.setup.parallel else now.devices
    with InterruptGuard(), progress("Trying changes"):
        sketcher_for = _sketchers(origin, now.ledger.eager)

        def sketched(changes: Changes) -> Ledger:
            return sketcher_for(changes).ledger(**changes)

        def timed(ledger: Ledger, changes: Changes) -> Estimate:
            return Estimate(ledger, now.device, None if "parallel" in changes else ideal_split, now.tuned)

        def margin(changes: Changes) -> float:
            optimizer = changes.get("optimizer", origin.options["optimizer"])
            return sketcher_for(changes).margin(changes.get("parallel"), optimizer, now.tuned)

        couples_samples = origin.options["inputs"] is None and _couples_samples(now.ledger.eager, sketched)
        step = Step(ledger=now.ledger, options=origin.options, device=now.device, couples_samples=couples_samples)
        search = Search(
            step,
            now,
            sketch=lambda changes: timed(sketched(changes), changes),
            margin=margin,
            confirm=lambda changes: timed(sketcher_for(changes).step(**changes), changes),
        )
        return find(search)


def _sketchers(origin: Origin, ledger: Ledger) -> Callable[[Changes], Sketcher]:
    """Weights in another dtype are another model, with a sketcher of its own."""

    def step(prepared: Prepared, **changes: Any) -> Ledger:
        return origin.trace(prepared, **{**origin.options, **changes}).ledger

    prepared = origin.prepared
    sketcher = Sketcher.of(prepared.module, partial(step, prepared), ledger)
    if not sketcher.twins.copies and _forward_products(sketcher.ledger()) != _forward_products(ledger):
        raise TraceError("The model has changed since this trace. Trace it again for advice.")

    @cache
    def in_dtype(dtype: str) -> Sketcher:
        other = prepared.in_dtype(dtype)
        return replace(sketcher, module=other.module, step=partial(step, other))

    return lambda changes: in_dtype(changes["dtype"]) if "dtype" in changes else sketcher


def _couples_samples(ledger: Ledger, traced: Callable[[Changes], Ledger]) -> bool:
    """Batch norm does, and so does a product of samples with each other: it grows faster than the batch."""
    setup = ledger.setup
    if setup.mode != "train" or (setup.samples == 1 and setup.parallel is None):
        return False
    if any("batch_norm" in row.kernel.op for stage in ledger.stages for row in stage.rows):
        return True
    try:
        doubled = traced({"batch_size": 2 * setup.batch_size})
    except TraceError:  # its code is written for one batch
        return True
    return _forward_products(doubled) > 2 * _forward_products(ledger)


def _forward_products(ledger: Ledger) -> int:
    return sum(row.cost.matmul_flops for stage in ledger.stages for row in stage.rows if row.kernel.phase == "forward")
