"""Tries each lever alone, and then finds the few that together make a step fit.

A combination starts with every lever at its leanest. Then each lever, the costliest in time first, goes back as far
as the memory allows. So none of what is left can be spared. A second search first drops whole levers, for the fewest.
On the way, a combination is not traced if the weights, or a leaner or milder one, settle whether it fits.

Sketches steer the search. What it returns is confirmed by full traces, and it runs again on what those showed.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from math import ceil, log2
from typing import Any

from tracer.errors import TraceError
from tracer.hardware.estimate import Estimate
from tracer.report.text.flags import changed_flags
from tracer.studies.advice.layouts import faster_layouts, larger_layouts, leaner_layouts
from tracer.studies.advice.levers import LAYOUT, MICRO_BATCH, Setting, Step, faster_settings, leaner_settings
from tracer.studies.advice.result import Change, named_remedies

Estimator = Callable[[Mapping[str, Any]], Estimate]  # of the step with some keywords changed
Margin = Callable[[Mapping[str, Any]], float]  # the share by which such a step's sketch may be off
Levers = dict[str, list[Setting]]  # the settings of each, the leanest last
Chosen = dict[str, Setting]  # by lever

NOTABLE = 0.01  # of the time or the memory
MOST_DOUBLINGS = 3  # of the devices, beyond the least that the bytes need


class Search:
    def __init__(self, step: Step, now: Estimate, *, sketch: Estimator, margin: Margin, confirm: Estimator) -> None:
        self._step, self._now = step, now
        self._sketch, self._margin, self._confirm = sketch, margin, confirm
        self._tried: dict[frozenset[Setting], Change | None] = {}
        self._checked: set[frozenset[Setting]] = set()
        # `devices=` shares a step out ideally, and a model that is sharded already has its layout.
        self._may_lay_out = now.devices == 1 or step.options.get("parallel") is not None
        self._levers = _by_lever(leaner_settings(step))

    def changes(self) -> list[Change]:
        """All that save time or memory: exact ones first, and then the most useful."""
        return self._confirmed(self._all_changes)

    def remedies(self) -> list[Change]:
        """For a step that does not fit as it is: the few of `changes` that are named as making it fit."""
        return self._confirmed(lambda: named_remedies(self._changes_that_fit()))

    def _confirmed(self, find: Callable[[], list[Change]]) -> list[Change]:
        while True:
            found = find()
            unsure = [(key, each) for key, each in self._tried.items() if each and self._is_open(key, each, found)]
            if not unsure:
                return found
            for key, change in unsure:
                self._checked.add(key)
                self._tried[key] = self._traced_in_full(change)

    def _is_open(self, key: frozenset[Setting], change: Change, found: list[Change]) -> bool:
        """Whether it is shown, or is passed over for a few bytes that only a sketch says it lacks."""
        if key in self._checked:
            return False
        margin = self._margin(change.options)
        nearly_fits = not change.fits and change.bytes_per_device < self._now.device.memory * (1 + margin)
        return margin > 0 and (nearly_fits or change in found)

    def _traced_in_full(self, change: Change) -> Change | None:
        try:
            return replace(change, **self._figures(self._confirm(change.options)))
        except TraceError:
            return None

    def _all_changes(self) -> list[Change]:
        step, now = self._step, self._now
        found = [self._change(setting) for setting in _extremes(self._levers)]
        if now.fits:
            layouts = faster_layouts(step) if self._may_lay_out else ()
            found += [self._change(setting) for setting in layouts]
            found += map(self._fastest_that_fits, _by_lever(faster_settings(step)).values())
        else:
            found += [*map(self._change, self._layouts()), *self._combinations()]
        return self._ranked(found)

    def _changes_that_fit(self) -> list[Change]:
        combinations = self._combinations()
        alone = [self._change(each) for each in (*_extremes(self._levers), *self._layouts()) if self._fits(each)]
        return self._ranked(alone + combinations)

    def _ranked(self, found: Iterable[Change | None]) -> list[Change]:
        useful = {id(change): change for change in found if change and self._is_useful(change)}
        return sorted(useful.values(), key=self._rank)

    def _combinations(self) -> list[Change]:
        """Those that fit: exact ones, and those that may change the numerics."""
        levers = self._levers | self._layout_lever()
        exact = _by_lever(setting for settings in levers.values() for setting in settings if setting.is_exact)
        return (self._least_that_fit(exact) or self._on_more_devices(exact)) + self._least_that_fit(levers)

    def _layouts(self) -> list[Setting]:
        return list(leaner_layouts(self._step)) if self._may_lay_out else []

    def _layout_lever(self) -> Levers:
        changes = [(self._change(setting), setting) for setting in self._layouts()]
        sizes = {setting: change.bytes_per_device for change, setting in changes if change and change.saved_bytes > 0}
        return {LAYOUT: sorted(sizes, key=sizes.__getitem__, reverse=True)} if sizes else {}

    def _least_that_fit(self, levers: Levers, *fixed: Setting) -> list[Change]:
        if self._weights_overflow([*fixed, *(settings[-1] for settings in levers.values())]):
            return []
        alone = {lever: self._change(settings[-1]) for lever, settings in levers.items()}
        seconds = {lever: change.seconds for lever, change in alone.items() if change}
        leanest = {lever: levers[lever][-1] for lever in sorted(seconds, key=seconds.__getitem__, reverse=True)}
        if not self._fits(*fixed, *leanest.values()):
            return []
        fewest = self._eased(leanest, {lever: [setting] for lever, setting in leanest.items()}, fixed)
        found = (self._change(*fixed, *self._eased(start, levers, fixed).values()) for start in (leanest, fewest))
        return [change for change in found if change and change.fits]

    def _eased(self, start: Chosen, levers: Levers, fixed: tuple[Setting, ...]) -> Chosen:
        """Each lever in turn is dropped, or else set to the mildest position that still fits."""
        chosen = dict(start)
        for lever in start:
            del chosen[lever]
            others = (*fixed, *chosen.values())
            if not self._fits(*others):
                chosen[lever] = self._mildest_that_fits(levers[lever], others)
        return chosen

    def _mildest_that_fits(self, settings: list[Setting], others: tuple[Setting, ...]) -> Setting:
        """The last is known to fit."""
        return settings[bisect_left(settings[:-1], True, key=lambda setting: self._fits(*others, setting))]

    def _on_more_devices(self, levers: Levers) -> list[Change]:
        """With no offloading, as more devices make it needless."""
        if not self._may_lay_out:
            return []
        levers = {lever: each for lever, each in levers.items() if lever in (MICRO_BATCH, "loss", "recompute")}
        leanest = self._change(*(each[-1] for each in levers.values() if self._change(each[-1])))
        nbytes = leanest.bytes_per_device if leanest else self._now.bytes_per_device
        least = max(ceil(log2(nbytes / self._now.device.memory)), 1)
        for doublings in range(least, least + MOST_DOUBLINGS):
            for layout in larger_layouts(self._step, 2**doublings):
                if remedies := self._least_that_fit(levers, layout):
                    return remedies
        return []

    def _fastest_that_fits(self, settings: list[Setting]) -> Change | None:
        """Each setting takes more memory than the one before."""
        fitting = bisect_left(settings, True, key=lambda each: not ((change := self._change(each)) and change.fits))
        return self._change(settings[fitting - 1]) if fitting else None

    def _fits(self, *settings: Setting) -> bool:
        key = frozenset(settings)
        if key not in self._tried:
            if self._weights_overflow(key):
                return False
            for tried, change in self._tried.items():
                if change and (self._is_leaner(key, tried) if change.fits else self._is_leaner(tried, key)):
                    return change.fits
        change = self._change(*settings)
        return change is not None and change.fits

    def _weights_overflow(self, settings: Iterable[Setting]) -> bool:
        now = self._now
        ideal_split = 1 if now.ledger.setup.parallel else now.devices
        is_too_much = now.ledger.footprint.memory.weights > ideal_split * now.device.memory
        return is_too_much and not any(setting.changes_weights for setting in settings)

    def _is_leaner(self, first: frozenset[Setting], second: frozenset[Setting]) -> bool:
        """Whether `first` has all of `second`, or leaner positions, and beside that only what saves memory."""
        more = {setting.lever: setting for setting in first - second}
        for setting in second - first:
            positions = self._levers.get(setting.lever, [])
            if setting not in positions or more.get(setting.lever) not in positions[positions.index(setting) :]:
                return False
        return all(map(self._saves_memory, more.values()))

    def _saves_memory(self, setting: Setting) -> bool:
        if setting.only_frees:
            return setting in self._levers.get(setting.lever, ())
        alone = self._tried.get(frozenset([setting]))
        return alone is not None and alone.saved_bytes > 0

    def _change(self, *settings: Setting) -> Change | None:
        """None if the step cannot run so, or if nothing changes."""
        key = frozenset(settings)
        if key not in self._tried:
            try:
                self._tried[key] = self._estimated(settings) if settings else None
            except TraceError:
                self._tried[key] = None
        return self._tried[key]

    def _estimated(self, settings: tuple[Setting, ...]) -> Change:
        options = self._step.changes(settings)
        regroups_samples = self._step.couples_samples and "batch_size" in options
        return Change(
            options=options,
            flags=changed_flags(self._step.current(options), options),
            words=", ".join(setting.words for setting in settings),
            is_exact=all(setting.is_exact for setting in settings) and not regroups_samples,
            **self._figures(self._sketch(options)),
        )

    def _figures(self, then: Estimate) -> dict[str, Any]:
        return {
            "devices": then.devices,
            "seconds": then.seconds,
            "bytes_per_device": then.bytes_per_device,
            "host_bytes": then.ledger.footprint.memory.host,
            "fits": then.fits,
            "is_tight": then.is_tight,
            "saved_bytes": self._now.bytes_per_device - then.bytes_per_device,
            "lost_seconds": then.seconds - self._now.seconds,
        }

    def _is_faster(self, change: Change) -> bool:
        return change.lost_seconds < -NOTABLE * self._now.seconds

    def _is_useful(self, change: Change) -> bool:
        if change.saved_bytes > NOTABLE * self._now.bytes_per_device:
            return True
        return change.fits and (self._is_faster(change) or not self._now.fits)

    def _rank(self, change: Change) -> tuple[float, ...]:
        """What makes the step fit or run faster, by its time; then the rest, by the time that a byte saved costs."""
        if change.fits and (self._is_faster(change) or not self._now.fits):
            return not change.is_exact, 0, change.devices, change.seconds
        return not change.is_exact, 1, max(change.lost_seconds, 0) / change.saved_bytes, -change.saved_bytes


def _by_lever(settings: Iterable[Setting]) -> Levers:
    levers: Levers = defaultdict(list)
    for setting in settings:
        levers[setting.lever].append(setting)
    return dict(levers)


def _extremes(levers: Levers) -> list[Setting]:
    """Every setting, but of the many micro-batches only the first and the last.

    Where samples meet, only the first: batch norm or a contrastive loss over one sample does not train.
    """
    sizes = levers.get(MICRO_BATCH, [])
    shown = sizes[:1] + [last for last in sizes[-1:] if last.is_exact]
    return [each for lever, settings in levers.items() for each in (shown if lever == MICRO_BATCH else settings)]
