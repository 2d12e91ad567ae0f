"""A plan as people read it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracer.analysis.assumptions import merged, with_shares_of
from tracer.analysis.ledger import Ledger
from tracer.graph.mesh import Parallel
from tracer.hardware.devices import Device
from tracer.hardware.estimate import Estimate
from tracer.report.estimates import little_room
from tracer.report.text import units
from tracer.report.text.display import Block, Column, Facts, Paragraph, Record, Table, Tabular, Title
from tracer.report.text.escape import for_terminal
from tracer.report.text.flags import flags_of
from tracer.studies.planning.trainers import Run, TrainerFlags, megatron_flags, torchtitan_flags

MAX_LAYOUTS = 1000
_FIGURE = re.compile(r"[\d.,]+ [kMGT]?B\b| With --network .*")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """One way to run the step, with its predicted figures."""

    parallel: Parallel
    batch_size: int
    grad_accum: int
    recompute: bool | str
    loss: str | None  # "fused", or None for the model's own or the one that was given
    seconds: float
    communication_seconds: float  # that nothing hides
    bubble: float
    tokens_per_second: float
    samples_per_second: float
    mfu: float | None  # None on a device with no 16-bit peak
    bytes_per_device: int
    is_tight: bool
    assumptions: tuple[str, ...]
    options: dict[str, Any] = field(
        hash=False
    )  # the keywords that make `trace` run it, beside those the plan was given
    torchtitan: TrainerFlags | None  # None for a model that takes no tokens
    megatron: TrainerFlags | None

    @staticmethod
    def of(estimate: Estimate, *, whole: Ledger, chose_loss: bool) -> "Layout":
        """The estimate may be of a few layers that stand for all. `whole` is a trace of all."""
        setup, has_peak = estimate.ledger.setup, estimate.device.tflops.keys() & {"bfloat16", "float16"}
        step: dict[str, Any] = {
            "parallel": setup.parallel or Parallel(),
            **{name: getattr(setup, name) for name in ("batch_size", "grad_accum", "recompute")},
        }
        run = Run(**step, layers=len(whole.layers), seq_len=setup.seq_len, fuses_loss=setup.recipe.loss == "fused")
        return Layout(
            **step,
            loss=setup.recipe.loss,
            seconds=estimate.seconds,
            communication_seconds=estimate.communication_seconds,
            bubble=estimate.bubble,
            tokens_per_second=estimate.tokens_per_second,
            samples_per_second=estimate.samples_per_second,
            mfu=estimate.mfu(estimate.seconds) if has_peak else None,
            bytes_per_device=estimate.bytes_per_device,
            is_tight=estimate.is_tight,
            assumptions=(*with_shares_of(whole.assumptions, estimate.ledger.assumptions), *estimate.assumptions),
            options={"mode": "train", **step} | ({"loss": "fused"} if chose_loss else {}),
            torchtitan=torchtitan_flags(run) if setup.takes_token_ids else None,
            megatron=megatron_flags(run) if setup.takes_token_ids else None,
        )

    @property
    def flags(self) -> str:
        """`options` for the command."""
        return flags_of({name: value for name, value in self.options.items() if value is True or value != 1})

    def record(self) -> Record:
        parallel, apart = self.parallel, ("parallel", "assumptions", "options", *TRAINERS)
        layout = {name: getattr(parallel, name) for name in _LAYOUT}
        layout |= {"zero": None} if parallel.shards == 1 else {}
        layout |= {"cp_exchange": None} if parallel.cp == 1 else {}
        figures = {name: value for name, value in vars(self).items() if name not in apart}
        trainers = {name: each and each.flags for name in TRAINERS for each in [getattr(self, name)]}
        return {**layout, **figures, "flags": self.flags, **trainers}


class EvenJobs(NamedTuple):
    """Near a job whose batch does not divide among its devices, two that need neither pp nor cp for that."""

    devices: int  # the most, up to those given, for the given batch
    global_batch: int  # the nearest, for the given devices


TRAINERS = {"torchtitan": "torchtitan", "megatron": "Megatron"}
_LAYOUT = ("dp", "fsdp", "tp", "zero", "pp", "virtual_stages", "cp", "cp_exchange", "ep")
_SHORT_LAYOUT = [
    *(Column(name, name, units.whole) for name in ("dp", "fsdp", "zero", "tp")),
    *(Column(name, name, str) for name in ("pp", "cp", "ep")),
    Column("batch", "batch", str),
]
_FIGURES = [
    Column("recompute", "recompute", lambda how: {False: "no", True: "yes"}.get(how, how)),
    Column("loss", "loss", str),
    Column("bytes_per_device", "memory", units.size),
    Column("seconds", "step", lambda seconds: units.duration(seconds) if seconds < 100 else f"{seconds:,.0f} s"),
]


def _as_shown(record: Record) -> Record:
    """With few enough columns for a screen."""
    stages = record["virtual_stages"]
    return record | {
        "pp": f"{record['pp']}x{stages}" if stages > 1 else record["pp"],
        "cp": f"{record['cp']} {record['cp_exchange']}" if record["cp"] > 1 else 1,
        "batch": f"{record['batch_size']}x{record['grad_accum']}",
    }


def _by_reason(left_out: dict[str, str]) -> dict[str, list[str]]:
    """Each reason once. A layout goes unnamed if a part of it is left out, as "tp=3 ep" is with "tp=3"."""
    parts = {name: set(name.split()) for name in left_out}
    alike = defaultdict(list)
    for name in sorted(left_out, key=lambda name: (len(name), name)):
        if not any(other < parts[name] for other in parts.values()):
            is_size = re.fullmatch(r"tp=\d+", name)
            alike[re.sub(rf"\b{name}\b", "such a tp", left_out[name]) if is_size else left_out[name]].append(name)
    return alike


class _Command(Paragraph):
    def as_text(self) -> str:
        return for_terminal(self.text)  # on one line, to be copied


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(Tabular):
    """The layouts that fit, fastest first."""

    ledger: Ledger  # of the smallest micro-batch on one device
    device: Device
    devices: int | None  # None if no count was given, and none works
    global_batch: int
    tuned: bool
    layouts: list[Layout]
    devices_needed: int | None  # the fewest that work; looked for if no count was given, or nothing fits on it
    even: EvenJobs | None  # if nothing works on these devices, though it does on fewer
    left_out: dict[str, str]  # layouts that cannot work, each with the reason
    unranked: Layout | None  # one that is faster than the best, but gathers the experts over the network
    untried: list[str]  # kinds of layout and of step that the search does not cover
    ranked: int  # layouts, by forecast
    traced: int
    notes: list[str]
    command: str = "tracer ..."  # the command line that a layout's flags complete

    @property
    def best(self) -> Layout | None:
        return self.layouts[0] if self.layouts else None

    @property
    def assumptions(self) -> list[str]:
        """Of sentences that differ in a figure alone, the faster layout's."""
        sentences = merged(sentence for layout in self.layouts for sentence in layout.assumptions)
        by_wording: dict[str, str] = {}
        for sentence in sentences:
            by_wording.setdefault(_FIGURE.sub("", sentence), sentence)
        return list(by_wording.values())

    def table(self) -> Table:
        names = (*_LAYOUT, "batch_size", "grad_accum")
        columns = [*(Column(name, name, str) for name in names), *_FIGURES, *self._rates()]
        return Table(columns, [each.record() for each in self.layouts])

    def _rates(self) -> list[Column]:
        unit = self.ledger.setup.unit
        rate = Column("tokens_per_second" if unit == "token" else "samples_per_second", f"{unit}s/s", units.count)
        return [rate, Column("mfu", "MFU", units.percent)]

    def _shown_table(self) -> Table:
        """A column that is 1 or empty in every row is left out."""
        records = [_as_shown(each.record()) for each in self.layouts]
        idle = {key for key in records[0] if all(record[key] in (1, None) for record in records)} - {"recompute"}
        idle -= {"zero"} if any(record["zero"] for record in records) else set()
        return Table([each for each in (*_SHORT_LAYOUT, *_FIGURES, *self._rates()) if each.key not in idle], records)

    def blocks(self) -> Sequence[Block]:
        setup = self.ledger.setup
        cluster = f"{self.devices:,} x {self.device.name}" if self.devices else self.device.name
        autocast = f"computing in {setup.autocast}" if setup.autocast else "no autocast"
        length = f" at length {setup.seq_len:,}" if setup.has_length else ""
        length += f" ({units.plural(self.global_batch * setup.seq_len, 'token')})" if setup.takes_token_ids else ""
        recipe = "; ".join([setup.optimizer or "no optimizer", *setup.recipe.words])
        step = (
            f"global batch {self.global_batch:,}{length}; {setup.dtype} weights, {autocast}; "
            f"{recipe}; {'tuned' if self.tuned else 'eager'}"
        )
        facts = [("Left out", f"{', '.join(names)}: {why}") for why, names in _by_reason(self.left_out).items()]
        if other := self.unranked:
            unranked = (
                f"{other.flags} is predicted at {units.duration(other.seconds)}. With little or no ep, it gathers the "
                "experts over the network in every pass. None of the published runs that check these times does."
            )
            facts.append(("Unranked", unranked))
        facts += [("Not tried", f"{'; '.join(self.untried)}.")]
        facts += [("Assumed", sentence) for sentence in self.assumptions]
        facts += [("Note", sentence) for sentence in self.notes]
        blocks: list[Block] = [
            Title(f"Training {setup.name} on {cluster} (estimates)"),
            Facts([("Step", step), ("Devices", self._verdict()), *self._searched()]),
        ]
        if self.layouts:
            blocks += [self._shown_table(), _Command(f"Fastest: {self._fastest_command()}")]
        differences = []
        for name, trainer in self._trainers().items():
            if trainer:
                blocks.append(_Command(f"{TRAINERS[name]}: {trainer.flags}"))
                differences += [(TRAINERS[name], " ".join(trainer.differences))] if trainer.differences else []
        return [*blocks, Facts([*differences, *self._tightness(), *facts])]

    def _tightness(self) -> list[tuple[str, str]]:
        """The fastest layout tends to fill the device, and the allocator needs room beside the tensors."""
        roomy = [each for each in self.layouts if not each.is_tight]
        if self.best is None or self.best in roomy:
            return []
        other = f", or take row {self.layouts.index(roomy[0]) + 1}: {roomy[0].flags}" if roomy else "."
        return [("Tight", f"The fastest {little_room(self.device, self.best.bytes_per_device)}{other}")]

    def _trainers(self) -> dict[str, TrainerFlags | None]:
        return {name: getattr(self.best, name, None) for name in TRAINERS}

    def _fastest_command(self) -> str | None:
        return f"{self.command} {self.best.flags}" if self.best else None

    def _searched(self) -> list[tuple[str, str]]:
        legend = (
            "pp is ranks x virtual stages, and batch"
            if any(each.parallel.virtual_stages > 1 for each in self.layouts)
            else "batch"
        )
        search = (
            f"{units.plural(self.ranked, 'layout')} ranked, and the leading {self.traced:,} traced. "
            f"In the table, {legend} is size x number of micro-batches."
        )
        return [("Search", search)] if self.layouts else []

    def _verdict(self) -> str:
        each = f"{units.size(self.device.memory)} each"
        if self.layouts:
            return f"{self.devices:,}, of {each}" + (": the fewest that hold this step" if self.devices_needed else "")
        if self.even:
            return (
                f"no layout works on {self.devices:,}, as the batch does not divide among them. Take "
                f"{units.plural(self.even.devices, 'device')}, or a global batch of {self.even.global_batch:,}."
            )
        if self.devices_needed:
            return f"no layout works on {self.devices:,}, of {each}. The fewest that work are {self.devices_needed:,}."
        return (
            f"no layout works on any number of them, of {each}. {'Those not left out' if self.left_out else 'All'} "
            "need more memory: try a shorter length, a larger device, or a global batch that more devices can share."
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain data, for JSON."""
        setup = self.ledger.setup
        return {
            **{name: getattr(setup, name) for name in ("name", "seq_len", "dtype", "autocast", "optimizer")},
            "recipe": setup.recipe.changes,
            "device": self.device.name,
            **{name: getattr(self, name) for name in ("devices", "devices_needed", "global_batch", "tuned")},
            "layouts": self.rows(),
            "command": self._fastest_command(),
            **{name: each and each._asdict() for name, each in self._trainers().items()},
            "even": self.even and self.even._asdict(),
            "left_out": self.left_out,
            "unranked": self.unranked and self.unranked.record(),
            "untried": self.untried,
            "assumptions": self.assumptions,
            "notes": self.notes,
        }
