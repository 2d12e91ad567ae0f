"""Advice as people read it."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, overload

from tracer.hardware.estimate import Estimate
from tracer.report.estimates import little_room
from tracer.report.text import units
from tracer.report.text.display import Block, Column, Facts, Paragraph, Record, Table, Tabular, Title

MUCH_FASTER = 0.9  # of the time of an exact change


@dataclass(frozen=True, kw_only=True)
class Change:
    """One option or a few, and the step that they give."""

    options: dict[str, Any]  # the keywords of `trace` that change
    flags: str  # the same for the command
    words: str
    is_exact: bool  # the step computes the same numbers, but for the order of its sums
    devices: int
    seconds: float
    bytes_per_device: int
    host_bytes: int  # for each device
    fits: bool
    is_tight: bool
    saved_bytes: int  # negative if it takes more
    lost_seconds: float  # negative if it is faster

    def record(self) -> Record:
        return {name: value for name, value in vars(self).items() if name != "options"}


def _as_shown(change: Change) -> Record:
    return change.record() | {"fits": "tight" if change.is_tight else change.fits}


def _cheapest_of(changes: Iterable[Change]) -> Change | None:
    """Of those that fit: on the fewest devices, exact if it can be, and then the fastest."""
    fitting = (change for change in changes if change.fits)
    return min(fitting, key=lambda change: (change.devices, not change.is_exact, change.seconds), default=None)


def named_remedies(changes: Sequence[Change]) -> list[Change]:
    """The cheapest that fits; and one of the other kind, exact or not, if it is worth weighing."""
    cheapest = _cheapest_of(changes)
    if cheapest is None:
        return []
    other = _cheapest_of(change for change in changes if change.is_exact != cheapest.is_exact)
    if other and (other.is_exact or other.seconds < MUCH_FASTER * cheapest.seconds):
        return [cheapest, other]
    return [cheapest]


def _in_words(now: Estimate, change: Change) -> str:
    where = f"on each of {change.devices:,} devices" if change.devices > 1 else "on the device"
    host = f" and {units.size(change.host_bytes)} on the host" if change.host_bytes else ""
    against = f" ({units.signed_percent(change.lost_seconds / now.seconds)})" if change.devices == now.devices else ""
    numerics = "" if change.is_exact else ". It changes the numerics"
    return (
        f"{change.flags}: {units.size(change.bytes_per_device)} {where}{host}, "
        f"{units.duration(change.seconds)} per step{against}{numerics}"
    )


@dataclass(frozen=True, kw_only=True, repr=False)
class Advice(Tabular, Sequence[Change]):
    """Changes, the most useful first. Those that alter the numerics come after the exact ones."""

    now: Estimate
    changes: list[Change]
    sizes: list[str]  # sentences on sizes of the model that waste the hardware

    @overload
    def __getitem__(self, place: int) -> Change: ...
    @overload
    def __getitem__(self, place: slice) -> list[Change]: ...
    def __getitem__(self, place: int | slice) -> Change | list[Change]:
        return self.changes[place]

    def __len__(self) -> int:
        return len(self.changes)

    @property
    def cheapest(self) -> Change | None:
        """The cheapest change that makes the step fit. None if it fits as it is, or if none does."""
        return None if self.now.fits else _cheapest_of(self.changes)

    @property
    def remedies(self) -> list[tuple[str, str]]:
        """What makes the step fit, in labelled sentences."""
        if self.now.fits:
            return []
        if self.cheapest is None:
            return [("To fit", "no change that was tried is enough. `tracer plan` searches all layouts and sizes.")]
        labelled = zip(("To fit", "Or"), named_remedies(self.changes), strict=False)
        return [(label, _in_words(self.now, change)) for label, change in labelled] + self._tightness(self.cheapest)

    def _tightness(self, cheapest: Change) -> list[tuple[str, str]]:
        if not cheapest.is_tight:
            return []
        roomy = _cheapest_of(change for change in self.changes if not change.is_tight)
        other = f", or take {_in_words(self.now, roomy)}" if roomy else "."
        return [
            ("Tight", f"With {cheapest.flags}, it {little_room(self.now.device, cheapest.bytes_per_device)}{other}")
        ]

    def _smaller_batch(self) -> list[tuple[str, str]]:
        """Advice keeps the batch, but inference has no accumulation, and whoever serves can take fewer at once."""
        now, setup = self.now, self.now.ledger.setup
        if now.fits or setup.mode == "train" or setup.batch_size == 1:
            return []
        if now.largest_batch_is_bound or not now.largest_batch:
            return []
        return [("Batch", f"with no other change, {now.largest_batch:,} of the {setup.batch_size:,} fit at once")]

    def table(self) -> Table:
        return self._table_of([change.record() for change in self.changes], "flags")

    def _table_of(self, records: list[Record], heading: str) -> Table:
        now = self.now
        columns = [
            *[Column("devices", "devices", units.whole)] * any(each.devices != now.devices for each in self),
            Column("bytes_per_device", "memory", units.size),
            Column("saved_bytes", "vs now", lambda saved: units.signed_percent(-saved / now.bytes_per_device)),
            Column("seconds", "step", units.duration),
            Column("lost_seconds", "vs now", lambda lost: units.signed_percent(lost / now.seconds)),
            Column("fits", "fits", lambda fits: {True: "yes", False: "no"}.get(fits, fits)),
            Column("flags", heading),
        ]
        return Table(columns, records)

    def blocks(self) -> Sequence[Block]:
        now = self.now
        verdict = (
            f"{'fits' if now.fits else 'does not fit'}: {units.size(now.bytes_per_device)} of "
            f"{units.size(now.device.memory)} on each device; {units.duration(now.seconds)} per step, "
            f"{'tuned' if now.tuned else 'eager'}"
        )
        blocks: list[Block] = [
            Title(f"What to change in {now.ledger.setup.name} on {now.devices:,} x {now.device.name} (estimates)"),
            Facts([("Now", verdict), *self.remedies, *self._smaller_batch()]),
        ]
        for heading, is_exact in (("exact changes", True), ("changes to the numerics", False)):
            if group := [_as_shown(change) for change in self if change.is_exact == is_exact]:
                blocks.append(self._table_of(group, heading))
        if not self.changes:
            blocks.append(Paragraph("No option that was tried saves 1% of the time or of the memory."))
        remarks = [("Size", sentence) for sentence in self.sizes]
        remarks += [("Assumed", sentence) for sentence in (*now.ledger.assumptions, *now.assumptions)]
        return [*blocks, Facts(remarks)] if remarks else blocks

    def to_dict(self) -> dict[str, Any]:
        """Plain data, for JSON."""
        cheapest = self.cheapest
        return {"changes": list(map(asdict, self)), "cheapest": cheapest and asdict(cheapest), "sizes": self.sizes}
