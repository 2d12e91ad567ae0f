"""The first screen: whether the step fits, how long it takes, what bounds it, and its largest cost."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tracer.analysis.ledger import Ledger, Memory
from tracer.hardware.estimate import Estimate
from tracer.report import job
from tracer.report.audit import verdict
from tracer.report.breakdown import flops_per_token, macs_per_sample
from tracer.report.estimates import memory_stack, prediction, tightness
from tracer.report.memory import PARTS, MemoryBreakdown
from tracer.report.page.times import WAITS, OperatorTime, waits
from tracer.report.summary import Fact
from tracer.report.text import units

RUNNERS_UP = ("Second", "Third")
PER_DEVICE, WHOLE_MODEL, WHOLE_JOB = "per device", "whole model", "whole job"
KINDS = {
    "matmul": "matrix products",
    "conv": "convolutions",
    "norm": "norms",
    "movement": "copies",
    "collective": "communication",
}
BOUNDS = {
    "compute": "arithmetic",
    "memory": "memory traffic",
    "network": "communication",
    "launches": "kernel launches",
    "bubble": "the pipeline's bubble",
}


class Segment(NamedTuple):
    name: str  # which gives its colour
    label: str
    share: float  # of the bar


@dataclass(frozen=True, kw_only=True)
class Answer:
    question: str
    headline: str
    beside: str  # the figure that goes with the headline
    tone: str = ""  # "good" or "bad"
    segments: Sequence[Segment] = ()
    limit: float | None = None  # the share of the bar at which the capacity lies, if it is passed
    facts: Sequence[Fact] = ()


class Tile(NamedTuple):
    label: str
    value: str
    scope: str  # what it counts, where there are several devices


def stack_name(estimate: Estimate) -> str:
    return "tuned" if estimate.tuned else "eager"


def traced_scope(ledger: Ledger) -> str:
    """What the counts of a trace are of, if it is sharded."""
    if not job.is_sharded(ledger.setup):
        return ""
    return f"{PER_DEVICE}, rank {ledger.rank}" if ledger.list_stages else PER_DEVICE


def memory_segments(memory: Memory, scale: int) -> list[Segment]:
    sizes: Counter[str] = Counter()
    for holding in memory.at_peak:
        sizes[holding.category] += holding.nbytes
    return [Segment(name, name.replace("kv_", "KV "), sizes[name] / scale) for name in sorted(sizes, key=_place)]


def _place(category: str) -> int:
    """State first, so that bars line up."""
    return PARTS.index(category) if category in PARTS else len(PARTS)


def fit_answer(estimate: Estimate, other: Estimate | None, remedies: Sequence[Fact]) -> Answer:
    fullest, used, capacity = estimate.ledger.fullest, estimate.bytes_per_device, estimate.device.memory
    memory = fullest.footprint.memory
    scale = max(used, capacity, 1)
    facts = list(remedies)
    if tight := tightness(estimate):
        facts.append(("Tight", tight))
    if used == memory.peak:
        segments = memory_segments(memory, scale)
        largest = list(MemoryBreakdown(memory, "tensor").items())[:1]
        facts += [("Largest", f"{words}, {units.size(nbytes)}") for words, nbytes in largest]
    else:
        segments = [Segment("tensors", "tensors", used / scale)]
        facts.append(("Assumed", f"an ideal split of {units.size(memory.peak)} over {estimate.devices:,} devices"))
    if other and memory_stack(other) != memory_stack(estimate):
        fit = "fits" if other.fits else "does not fit"
        facts.append((memory_stack(other).capitalize(), f"{units.size(other.bytes_per_device)}, {fit}"))
    each = f" {PER_DEVICE}" if estimate.devices > 1 else ""
    if fullest.list_stages:
        each += f" on rank {fullest.rank}, the fullest"
    return Answer(
        question=f"Memory on {estimate.device.name}",
        headline="Fits" if estimate.fits else "Does not fit",
        beside=f"{units.size(used)} of {units.size(capacity)}{each}, {memory_stack(estimate)}",
        tone="good" if estimate.fits else "bad",
        segments=segments,
        limit=None if estimate.fits else capacity / scale,
        facts=facts,
    )


def time_answer(estimate: Estimate, other: Estimate | None) -> Answer:
    stacks = [estimate, other] if other else [estimate]
    runner = "torch.compile" if estimate.ledger.setup.mode == "train" else "a compiler or a serving engine"
    how = f"as {runner} runs it" if estimate.tuned else "as plain PyTorch runs it"
    return Answer(
        question="Time of a step, estimated",
        headline=f"~{units.duration(estimate.seconds)}, {stack_name(estimate)}",
        beside=how if estimate.fits else f"{how}, if it fitted",
        facts=[(stack_name(each).capitalize(), prediction(each)) for each in stacks],
    )


def _on_rank(estimate: Estimate) -> str:
    return f" on rank {estimate.ledger.rank}" if estimate.pipeline else ""


def bound_answer(estimate: Estimate, seconds: dict[str, float]) -> Answer:
    """What most of the predicted time waits for. The roofline is what would be left with perfect kernels."""
    device, bound = estimate.device, next(iter(seconds))
    shares = {name: own / sum(seconds.values()) for name, own in seconds.items()}
    least = units.size(estimate.memory_seconds * device.bandwidth)
    device_meant = "On the average device" if estimate.pipeline else "On each device"
    arithmetic = f"{device_meant}, arithmetic" if estimate.devices > 1 else "Arithmetic"
    roofline = (
        f"{estimate.bound}-bound at best. {arithmetic} needs {units.duration(estimate.compute_seconds)} at "
        f"{units.flops(estimate.peak)}/s; the least traffic, {least}, needs "
        f"{units.duration(estimate.memory_seconds)} at {units.size(device.bandwidth)}/s"
    )
    return Answer(
        question="Bound by",
        headline=BOUNDS[bound][0].upper() + BOUNDS[bound][1:],
        beside=f"{units.percent(shares[bound])} of the step{_on_rank(estimate)}",
        segments=[Segment(name, BOUNDS[name], share) for name, share in shares.items()],
        facts=[("Roofline", roofline)],
    )


def cost_answer(estimate: Estimate, operators: list[OperatorTime]) -> Answer:
    def amount(seconds: float) -> str:
        return f"{units.duration(seconds)}, {units.percent(seconds / estimate.seconds)}"

    first, *rest = operators
    kind = "" if first.kind in first.name else f"{KINDS.get(first.kind, first.kind)}: "
    facts = [("Most in", f"{first.place or 'the model itself'}: {amount(first.place_seconds)}")]
    facts += [
        (place, f"{each.name}: {amount(each.timing.seconds)}") for place, each in zip(RUNNERS_UP, rest, strict=False)
    ]
    wait, seconds = max(waits(estimate).items(), key=lambda item: item[1])
    if seconds > first.timing.seconds:
        return Answer(
            question="Largest cost",
            headline=WAITS[wait].capitalize(),
            beside=f"{amount(seconds)} of the step{_on_rank(estimate)}",
            facts=[("Slowest operator", f"{first.name}: {amount(first.timing.seconds)}")],
        )
    return Answer(
        question="Largest cost",
        headline=first.name,
        beside=f"{kind}{amount(first.timing.seconds)} of the step{_on_rank(estimate)}",
        facts=facts,
    )


def lead(ledger: Ledger) -> str:
    """The sentence under the title. The rule of thumb is for a whole model, so one device is not held to it."""
    return f"The whole job: {job.job_in_words(ledger)}." if job.is_sharded(ledger.setup) else verdict(ledger)


def tiles(ledger: Ledger, estimate: Estimate | None) -> Iterator[Tile]:
    """A trace of a layout counts one device. One that `devices` shares out counts a whole replica."""
    setup, footprint = ledger.setup, ledger.footprint
    layout = setup.parallel if job.is_sharded(setup) else None
    is_split = not layout and estimate is not None and estimate.devices > 1
    traced = traced_scope(ledger) or ("per replica" if setup.mode == "train" else WHOLE_JOB) * is_split
    yield Tile("FLOPs", units.flops(ledger.total.flops), traced)
    if layout:
        count = (setup.tokens if setup.unit == "token" else setup.samples) * layout.replicas
        yield Tile(f"Per {setup.unit}", units.flops(job.job_flops(ledger) / count), WHOLE_JOB)
    elif setup.unit == "token":
        yield Tile("Per token", units.flops(flops_per_token(ledger)), "")
    else:
        amount, unit = units.macs(macs_per_sample(ledger)).split()
        yield Tile(f"{unit} per {setup.sample}", amount, "")
    yield Tile("Bytes moved", units.size(ledger.total.bytes), traced)
    yield Tile("Least traffic", units.size(footprint.min_bytes), traced)
    yield Tile("Peak memory", units.size(footprint.memory.peak), "before the split" if is_split else traced)
    yield Tile("Parameters", units.count(ledger.params), traced and WHOLE_MODEL)
    if estimate and estimate.devices > 1:
        count = estimate.tokens if setup.unit == "token" else estimate.samples
        yield Tile(f"{setup.unit.capitalize()}s per step", units.count(count), WHOLE_JOB)
