"""Ranks all layouts by forecast, and traces the leaders."""

from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from heapq import heapify, heappop, heappush
from itertools import count, product
from math import inf

from tracer.errors import TraceError
from tracer.report.text import units
from tracer.studies.divisors import divisors
from tracer.studies.planning.corrections import Candidate, Corrections
from tracer.studies.planning.forecasts import Forecast, Forecaster
from tracer.studies.planning.loads import Loads
from tracer.studies.planning.refusals import Refusals
from tracer.studies.planning.result import EvenJobs, Layout
from tracer.studies.planning.space import Choice, Space, Split
from tracer.studies.planning.trials import Trials

MEMORY_DOUBT = 0.15  # the most by which a forecast peak is taken to be too high
HORIZON = 1.1  # the most by which a forecast time is taken to be too long
# The shares by which corrected forecasts may be too high, for the first rivals of a row and for later ones
SLIGHT, WIDE = Forecast(seconds=0, peak=0.04), Forecast(seconds=0.05, peak=MEMORY_DOUBT)
CLEAR = Forecast(seconds=-0.1, peak=0)  # for rivals that lead even if their forecasts are too low
# Efforts, in operators traced
TABLE_EFFORT = 30_000  # what a table's rows leave of it goes to their rivals
WINNER_EFFORT = 15_000  # beyond that, for layouts that look faster than the first row
LEANEST_EFFORT = 20_000


def _memory_kind(choice: Choice) -> object:
    """Among such layouts, a higher forecast means a higher peak."""
    return choice.split, choice.sharing, choice.recompute, choice.virtual_stages, choice.grad_accum > 1


class Search:
    """On one count of devices."""

    def __init__(self, trials: Trials, space: Space, devices: int) -> None:
        self._trials, self._space, self._devices, self._room = trials, space, devices, trials.room
        self._loads = Loads(trials.profile, trials.device.in_job(devices), devices)
        state_size = trials.alone.footprint.memory.optimizer / max(trials.alone.trainable_params, 1)
        self._forecaster = Forecaster(self._loads, list(trials.twins.of.values()), trials.device, state_size)
        self._corrections = Corrections()
        self._rows: dict[object, Layout] = {}  # the fastest of each way
        self._refusals = Refusals()
        self._too_large: dict[object, float] = {}  # the forecast peak of a layout of each kind that did not fit
        self._apart: list[Candidate] = []  # those that gather experts
        self.forecasts = self.traces = 0

    def fastest(self, top: int, on_row: Callable[[], object] = lambda: None) -> list[Layout]:
        """First a row for each of the leading ways; then whatever may better the table, for a fixed effort."""
        ranked, pool = self._ranked(self._splits()), list[Candidate]()
        limit = self._trials.effort + TABLE_EFFORT
        while len(self._rows) < top and (candidate := self._next_way(pool, ranked, self._rows)):
            pool.remove(candidate)
            if self._try(candidate):
                on_row()
        if not self._rows and not self._try_apart():
            self.holds_step()
        most_traces = self.traces + top  # whatever the effort: a row may have turned out far slower than its forecast
        while self.traces < most_traces and (candidate := self._next_rival(pool, ranked, top, CLEAR)):
            pool.remove(candidate)
            self._try(candidate)
        last_limit = self._trials.effort + WINNER_EFFORT
        for rows, doubt, most in (1, SLIGHT, last_limit), (top, SLIGHT, limit), (1, WIDE, limit), (top, WIDE, limit):
            while self._trials.effort < most and (candidate := self._next_rival(pool, ranked, rows, doubt)):
                pool.remove(candidate)
                self._try(candidate)
        return sorted(self._rows.values(), key=lambda layout: layout.seconds)[:top]

    def faster_unranked(self, best: Layout) -> Layout | None:
        """FSDP can look faster than `ep`. No published run of that kind checks the times, so it is set apart."""
        found = self._try_apart(best.seconds)
        return found if found and found.seconds < best.seconds else None

    def _try_apart(self, seconds: float = inf) -> Layout | None:
        candidate = self._next_way(self._apart, iter(()), rows={})
        return self._try(candidate) if candidate and candidate.forecast.seconds < seconds * HORIZON else None

    def holds_step(self) -> bool:
        """Whether the leanest layouts fit."""
        lean = [choice for split in self._splits() for choice in self._space.leanest(split, self._devices)]
        candidates = [candidate for choice in lean if (candidate := self._candidate(choice))]
        limit = self._trials.effort + LEANEST_EFFORT
        for candidate in sorted(candidates, key=lambda each: each.forecast.peak):
            may_fit = self._corrections.applied(candidate).peak < self._room * (1 + MEMORY_DOUBT)
            if may_fit and self._trials.effort < limit and self._is_open(candidate) and self._try(candidate):
                return True
        return False

    def _next_way(
        self, pool: list[Candidate], ranked: Iterator[Candidate], rows: Container[object]
    ) -> Candidate | None:
        """The fastest that should fit, of the ways that have no row."""

        def seconds(candidate: Candidate) -> float:
            if candidate.choice.way in rows or not self._is_open(candidate):
                return inf
            expected = self._corrections.applied(candidate)
            return expected.seconds if expected.peak <= self._room else inf

        return _best(pool, ranked, seconds)

    def _next_rival(
        self, pool: list[Candidate], ranked: Iterator[Candidate], top: int, doubt: Forecast
    ) -> Candidate | None:
        """The fastest that may beat its way's row and the table's last, if its forecast is too high by `doubt`."""
        times = sorted(layout.seconds for layout in self._rows.values())
        last = times[top - 1] if len(times) >= top else inf

        def seconds(candidate: Candidate) -> float:
            row, expected = self._rows.get(candidate.choice.way), self._corrections.applied(candidate)
            may_lead = expected.seconds * (1 - doubt.seconds) < min(last, row.seconds if row else inf)
            may_fit = expected.peak < self._room * (1 + doubt.peak)
            return expected.seconds if may_lead and may_fit and self._is_open(candidate) else inf

        return _best(pool, ranked, seconds, last * HORIZON)

    def _is_open(self, candidate: Candidate) -> bool:
        needs_more = candidate.forecast.peak >= self._too_large.get(_memory_kind(candidate.choice), inf)
        return not (needs_more or self._refusals.rule_out(candidate.choice))

    def _try(self, candidate: Candidate) -> Layout | None:
        """Its layout, if that fits."""
        choice = candidate.choice
        self.traces += 1
        try:
            layout = self._trials.layout(choice)
        except TraceError as error:
            self._refusals.refuse(choice, str(error))
            return None
        self._refusals.accept(choice)
        self._corrections.add(candidate, layout)
        fits, row = layout.bytes_per_device <= self._room, self._rows.get(choice.way)
        if not fits:
            self._too_large[_memory_kind(choice)] = candidate.forecast.peak
        if fits and (row is None or layout.seconds < row.seconds):
            self._rows[choice.way] = layout
        return layout if fits else None

    def left_out(self) -> dict[str, str]:
        """Why layouts cannot work, whatever the memory."""
        splits = list(self._space.splits(self._devices))
        with_batch = {split.tp for split in splits if self._space.batches(split, self._devices)}
        reasons = {
            f"tp={tp}": f"A global batch of {self._space.global_batch:,} does not divide among "
            f"{units.plural(self._devices // tp, 'replica')}, nor among those of any pp or cp."
            for tp in sorted({split.tp for split in splits} - with_batch)
        }
        return reasons | self.refused()

    def refused(self) -> dict[str, str]:
        return self._trials.refused | self._refusals.reasons()

    def _splits(self) -> list[Split]:
        splits = (split for split in self._space.splits(self._devices) if self._space.batches(split, self._devices))
        return list(filter(self._trials.can_split, splits))

    def _ranked(self, splits: list[Split]) -> Iterator[Candidate]:
        """All that may fit, by forecast. The choices of a split are forecast only when its bound comes up."""
        places = count()
        has_ep = any(split.ep > 1 for split in splits)
        queue: list[tuple[float, int, Candidate | tuple[Split, bool | str]]] = []
        for split, recompute in product(splits, self._space.recomputes):
            size, micro_batches = self._space.batches(split, self._devices)[-1]  # the cheapest for each sequence
            try:
                bound = self._forecaster.least_seconds(split, size * micro_batches, size, recompute)
            except TraceError as error:  # a device with no known links
                self._refusals.refuse(Choice(split), str(error))
                continue
            queue.append((bound, next(places), (split, recompute)))
        heapify(queue)
        while queue:
            _, _, item = heappop(queue)
            if not isinstance(item, Candidate):
                for candidate in self._candidates(*item):
                    heappush(queue, (candidate.forecast.seconds, next(places), candidate))
            elif has_ep and self._space.gathers_experts(item.choice):
                self._apart.append(item)
            else:
                yield item

    def _candidates(self, split: Split, recompute: bool | str) -> Iterator[Candidate]:
        space, most = self._space, self._room * (1 + MEMORY_DOUBT)
        for sharing, fuses_loss in product(space.sharings(split, self._devices), space.fusings):
            for size, micro_batches in space.batches(split, self._devices):
                choice = Choice(split, sharing, 1, size, micro_batches, recompute, fuses_loss)
                plain = self._candidate(choice)
                if plain is None or plain.forecast.peak > most:  # interleaving and larger micro-batches need more
                    break
                yield plain
                for stages in space.virtual_stages(split, micro_batches)[1:]:
                    candidate = self._candidate(choice._replace(virtual_stages=stages))
                    if candidate and candidate.forecast.peak <= most:
                        yield candidate

    def _candidate(self, choice: Choice) -> Candidate | None:
        self.forecasts += 1
        try:
            return Candidate(self._forecaster.forecast(choice), choice)
        except TraceError as error:
            self._refusals.refuse(choice, str(error))
            return None


def fewest_devices(trials: Trials, space: Space) -> tuple[int | None, dict[str, str]]:
    """The least count on which the leanest layout fits; and if there is none, the layouts that cannot work."""
    memory, reasons = trials.alone.footprint.memory, dict[str, str]()
    state = memory.weights + memory.gradients + memory.optimizer
    for devices in space.counts_of_devices():
        if devices * trials.device.memory >= state:
            search = Search(trials, space, devices)
            if search.holds_step():
                return devices, {}
            reasons = {why: name for name, why in search.refused().items()} | reasons
    return None, {name: why for why, name in reasons.items()}


def even_jobs(trials: Trials, space: Space, devices: int) -> EvenJobs | None:
    """None if the batch divides among these devices, or no near job does better."""
    sizes = [tp for tp in divisors(space.node_size) if trials.can_split(Split(tp=tp))]
    replicas = {tp: devices // tp for tp in sizes if devices % tp == 0}

    def divides(batch: int, tp: int, count: int) -> bool:
        return bool(replace(space, global_batch=batch).batches(Split(tp=tp), count))

    batch = space.global_batch
    if any(divides(batch, tp, devices) for tp in replicas):
        return None
    counts = [tp * n for tp, n in product(sizes, divisors(batch)) if tp * n < devices and divides(batch, tp, tp * n)]
    batches = [n * max(round(batch / n), space.least_batch) for n in replicas.values()]
    return EvenJobs(devices=max(counts), global_batch=min(batches, key=lambda n: abs(n - batch))) if counts else None


def _best(
    pool: list[Candidate], ranked: Iterator[Candidate], seconds: Callable[[Candidate], float], horizon: float = inf
) -> Candidate | None:
    """`pool` has those that `ranked` has given so far, in order. It grows as far as a better one may lie."""
    best, least = None, inf
    for place in count():
        if place == len(pool):
            if (following := next(ranked, None)) is None:
                break
            pool.append(following)
        candidate = pool[place]
        if candidate.forecast.seconds > horizon:
            break
        if (found := seconds(candidate)) < least:
            best, least, horizon = candidate, found, min(horizon, found * HORIZON)
    return best
