"""Estimates and the device catalogue as people read them."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import isfinite
from operator import attrgetter
from typing import Any

from tracer.errors import TraceError
from tracer.graph.setup import Setup
from tracer.hardware.capacity import predicted_limit
from tracer.hardware.devices import Device, catalogue
from tracer.hardware.estimate import Estimate
from tracer.hardware.estimate.budget import Budget
from tracer.interpreter.collector import collecting_rarely
from tracer.report import job
from tracer.report.breakdown import BYTES, FLOPS, INTENSITY, SHARE
from tracer.report.text import units
from tracer.report.text.display import Block, Column, Document, Facts, Printable, Record, ScreenTable, Table, Title
from tracer.report.text.folding import fold

NOTABLE_WAIT = 0.005  # of a step
_FIRST_TOKEN = {"time_to_first_token": "to the first token"}  # the name of a time, and its words
_LATER_TOKENS = {"time_per_output_token": "per output token"}
_SERVING = {
    "forward": _FIRST_TOKEN,
    "prefill": _FIRST_TOKEN,
    "decode": _LATER_TOKENS,
    "generate": _FIRST_TOKEN | _LATER_TOKENS,
}


class EstimateReport(Estimate, Printable):
    """An estimate that prints. It shows the stack that `seconds` and `fits` are for, and then the other one."""

    def blocks(self) -> Sequence[Block]:
        return self.document().blocks()

    def document(
        self, tokens: float | None = None, mfu: float | None = None, step_seconds: float | None = None
    ) -> Document:
        """The summary; with the budget of a run of `tokens`, and the reading of a measured step, if given."""
        setup = self.ledger.setup
        if setup.is_compiled and not self.tuned:
            return EstimateReport(self.ledger.tuned, self.device, self.devices).document(tokens, mfu, step_seconds)
        title = f"{setup.name} on {self.devices:,} x {self.device.name} (estimates)"
        return Document([Title(title), Facts(self.facts(tokens, mfu, step_seconds)), *self._job_tables()])

    def _job_tables(self) -> Iterator[Block]:
        stack = "tuned" if self.tuned else "eager"
        if self.pipeline:
            yield from (Title(f"The pipeline, {stack}"), job.shortened(self.ranks, self.ledger.rank))
        if self.traffic.records:
            yield from (Title(f"Traffic of {job.device_in_words(self.ledger)}, {stack}"), self.traffic)

    @property
    def ranks(self) -> Table:
        """For each pipeline rank: its memory, whether that fits, and the seconds in which it works and waits."""
        return job.rank_times(self)

    @cached_property
    def traffic(self) -> Table:
        """One device's collectives by mesh axis: calls, bytes, seconds, and the seconds that hold computation up."""
        return job.traffic(self.timed_rows, self)

    @collecting_rarely()
    def facts(
        self, tokens: float | None = None, mfu: float | None = None, step_seconds: float | None = None
    ) -> list[tuple[str, str]]:
        facts = [("Step", self._step()), ("Roofline", self._roofline())]
        if job.is_sharded(self.ledger.setup):
            layout = job.layout_in_words(self.ledger.setup)
            facts.insert(1, ("Layout", f"{layout}. Batch, rates and MFU are the whole job's"))
        if self.ledger.setup.is_compiled:
            facts.append(("Stack", "the module is compiled, so the tuned figures come first"))
        stacks = [self, self.on_other_stack()]
        facts += [("Tuned" if stack.tuned else "Eager", prediction(stack)) for stack in stacks]
        facts.append(("Memory", f"{memory_stack(self)}, {self._fit()}"))
        if len({memory_stack(stack) for stack in stacks}) > 1:
            facts.append(("Memory", f"{memory_stack(stacks[1])}, {_verdict(stacks[1])}"))
        if tight := tightness(self) or tightness(stacks[1]):
            facts.append(("Tight", tight))
        if step_seconds is not None:
            reading = self.reading(step_seconds)
            facts.append(("Measured", f"{units.duration(step_seconds)}: {reading}. {reading.meaning}"))
        if budget := self._budget(tokens, mfu, step_seconds):
            speed = "given" if mfu else "measured" if step_seconds else "tuned" if self.tuned else "eager"
            facts.append(("Training", _budget_in_words(budget, speed, self.ledger.setup)))
        return facts + [("Assumed", sentence) for sentence in self.assumptions]

    def table(self, key: str = "layer") -> Table:
        """Time and intensity on one device by "op", "kind", "module", "layer" or "phase". Alike layers share a row."""
        timings = self.by(key)

        def record(name: str, flops: int, nbytes: int, seconds: float, bound: str) -> Record:
            share, intensity = units.ratio(seconds, self.seconds), units.ratio(flops, nbytes)
            figures = {"flops": flops, "bytes": nbytes, "intensity": intensity, "seconds": seconds, "share": share}
            return {key: name, **figures, "bound": bound}

        records = []
        for label, members in fold({name: timing for name, timing in timings.items() if timing.seconds}):
            each, count = timings[members[0]], len(members)
            records.append(record(label, each.flops * count, each.bytes * count, each.seconds * count, each.bound))
        if self.schedule.launch_seconds:
            records.append(record("(waiting for launches)", 0, 0, self.schedule.launch_seconds, "host"))
        if self.schedule.bubble_seconds:
            records.append(record("(waiting for other ranks)", 0, 0, self.schedule.bubble_seconds, "pipeline"))
        total = record("total", sum(r["flops"] for r in records), sum(r["bytes"] for r in records), self.seconds, "")
        time = Column("seconds", "time", units.duration)
        return ScreenTable(
            [Column(key, key), FLOPS, BYTES, INTENSITY, time, SHARE, Column("bound", "bound")], records, total
        )

    def to_dict(
        self, tokens: float | None = None, mfu: float | None = None, step_seconds: float | None = None
    ) -> dict[str, Any]:
        """Plain data, for JSON."""
        eager, tuned = sorted([self, self.on_other_stack()], key=attrgetter("tuned"))
        network = self.device.in_job(self.devices).network
        names = (
            *("devices", "tuned", "global_batch", "compute_seconds", "memory_seconds", "bound", "intensity", "ridge"),
            *("seconds", "fits", "is_tight", "bytes_per_device", "largest_batch", "largest_batch_is_bound"),
            "assumptions",
        )
        figures = {
            "device": self.device.name,
            "calibrated": self.device.calibrated,
            "network": network if isinstance(network, str) else None,
            "attention_slowdown": self.device.attention_slowdown,
            **{name: getattr(self, name) for name in names},
            "tokens_per_second": self.tokens_per_second if isfinite(self.tokens_per_second) else None,
            "samples_per_second": self.samples_per_second if isfinite(self.samples_per_second) else None,
            "eager_seconds": eager.seconds,
            "tuned_seconds": tuned.seconds,
            "eager_bytes_per_device": eager.bytes_per_device,
            "tuned_bytes_per_device": tuned.bytes_per_device,
            "launch_seconds": self.schedule.launch_seconds,
            "communication_seconds": self.communication_seconds,
            "ranks": self.ranks.rows(),
            "traffic": self.traffic.rows(),
            "bubble": self.bubble,
        }
        figures |= {name: getattr(self, name) for name in _serving(self)}
        if step_seconds is not None:
            figures["measured"] = self.reading(step_seconds)._asdict()
        if budget := self._budget(tokens, mfu, step_seconds):
            figures["training"] = budget._asdict()
        return figures

    def on_other_stack(self) -> Estimate:
        return Estimate(self.ledger.counterpart, self.device, self.devices)

    def _budget(self, tokens: float | None, mfu: float | None, step_seconds: float | None) -> Budget | None:
        if tokens is None:
            if mfu is not None:
                raise TraceError("An MFU is used only for a training time. Give the number of tokens to train on too.")
            return None
        if mfu is None and step_seconds:  # a real step may skip work that the trace has
            is_wrong = self.reading(step_seconds).verdict == "wrong input"
            return self._budget_at(tokens, self.mfu(step_seconds), must_reach=is_wrong)
        return self.budget(tokens, mfu)

    def _step(self) -> str:
        setup = self.ledger.setup
        autocast = f", computing in {setup.autocast}" if setup.autocast else ", no autocast"
        length = f" at length {setup.seq_len:,}" if setup.has_length else ""
        tokens = f" ({units.plural(self.tokens, 'token')})" if setup.has_tokens else ""
        return f"{setup.mode}, global batch {self.global_batch:,}{length}{tokens}; {setup.dtype} weights{autocast}"

    def _roofline(self) -> str:
        return (
            f"{self.bound}-bound: {units.duration(self.compute_seconds)} of arithmetic at {units.flops(self.peak)}/s, "
            f"{units.duration(self.memory_seconds)} of memory traffic at {units.size(self.device.bandwidth)}/s"
        )

    def _fit(self) -> str:
        device = self.device
        room = f"{units.size(device.visible_memory)} less a reserve of {units.size(device.reserve)}"
        limit = predicted_limit(self.ledger, self._ideal_split, device.memory)
        nearness = "about" if not limit.is_bound else "at least" if self.fits else "at most"
        batch = f"; the largest batch that fits is {nearness} {limit.size:,}" if limit.size else ""
        return f"{_verdict(self)} ({room}){batch}"


def memory_stack(estimate: Estimate) -> str:
    return "tuned" if estimate.tuned and not estimate.ledger.has_eager_counts else "eager"


def tightness(estimate: Estimate) -> str:
    if not estimate.is_tight:
        return ""
    return f"The {memory_stack(estimate)} step {little_room(estimate.device, estimate.bytes_per_device)}."


def little_room(device: Device, nbytes: int) -> str:
    return (
        f"leaves {units.size(device.memory - nbytes)}, and torch's allocator may waste more. "
        "Set PYTORCH_ALLOC_CONF=expandable_segments:True"
    )


def _verdict(estimate: Estimate) -> str:
    holder = "the fullest" if estimate.ledger.setup.pipeline else "each"
    used = f"{units.size(estimate.bytes_per_device)} of {units.size(estimate.device.memory)} on {holder} device"
    return f"{'fits' if estimate.fits else 'does not fit'}: {used}"


def _serving(estimate: Estimate) -> dict[str, str]:
    """Serving terms suit a model that is fed token ids."""
    setup = estimate.ledger.setup
    return _SERVING.get(setup.mode, {}) if setup.takes_token_ids else {}


def prediction(estimate: Estimate) -> str:
    step = estimate.schedule
    if not step.seconds:
        return "no kernel runs"
    device, serving, setup = estimate.device, _serving(estimate), estimate.ledger.setup
    times = [f"{units.duration(getattr(estimate, name))} {words}" for name, words in serving.items()]
    rate = estimate.tokens_per_second if setup.unit == "token" else estimate.samples_per_second
    if not times or (setup.mode == "decode" and setup.queries > 1):  # the roofline is that of a whole step
        times.insert(0, f"{units.duration(step.seconds)} per step")
    parts = [
        *times,
        f"{units.count(rate)} {'output token' if setup.generation else setup.unit}s/s",
    ]
    if estimate.bound == "memory":
        parts.append(f"MBU {units.percent(estimate.mbu(step.seconds))}")
    elif device.tflops.keys() & {"bfloat16", "float16"}:
        parts.append(f"MFU {units.percent(estimate.mfu(step.seconds))}")
    waits = {"waiting for launches": step.launch_seconds, "in collectives": step.communication_seconds}
    waits["in the pipeline's bubble"] = estimate.bubble * step.seconds
    parts += [
        f"{units.percent(seconds / step.seconds)} of the step {what}"
        for what, seconds in waits.items()
        if seconds > NOTABLE_WAIT * step.seconds
    ]
    return ", ".join(parts)


def _budget_in_words(budget: Budget, speed: str, setup: Setup) -> str:
    tokens = f"{units.count(budget.tokens)} tokens"
    samples = f"{units.count(budget.tokens * setup.samples / setup.tokens)} {setup.sample}s"
    amount = tokens if setup.unit == "token" else f"{tokens} ({samples})" if setup.has_tokens else samples
    by_rule = f". By 6N: {budget.rule_flops:.3g} FLOPs, {units.duration(budget.rule_seconds)}"
    return (
        f"{amount} take {units.duration(budget.seconds)} at the {speed} MFU of {units.percent(budget.mfu)}: "
        f"{budget.flops:.3g} FLOPs, {units.significant(budget.gpu_hours)} GPU-hours{by_rule * setup.has_tokens}"
    )


def device_table() -> Table:
    """The catalogue. Peaks are dense TFLOP/s."""
    shown = ("float32", "bfloat16", "float16", "float8")
    records = [
        {
            "device": name,
            "memory_gb": device.memory_gb,
            "bandwidth_gb_s": device.bandwidth_gb_s,
            **{dtype: device.tflops.get(dtype) for dtype in shown},
            "scale_up_gb_s": device.scale_up_gb_s,
            "calibrated": "yes" if device.calibrated else "no",
        }
        for name, device in catalogue().items()
    ]
    headings = {"memory_gb": "GB", "bandwidth_gb_s": "GB/s", **{dtype: dtype for dtype in shown}}
    numbers = [Column(key, heading, units.significant) for key, heading in headings.items()]
    link = Column("scale_up_gb_s", "link GB/s", units.significant)
    return Table([Column("device", "device"), *numbers, link, Column("calibrated", "calibrated")], records)
