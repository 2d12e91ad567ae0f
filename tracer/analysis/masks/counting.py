"""Counts where a mask's formula is open.

A tile whose bounds settle it is counted whole; only tiles on an edge of the mask are split, so a mask made of
positions and document ids takes about O(T). One with no such structure is evaluated tile by tile.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from itertools import product
from math import prod
from typing import Any

import torch
from torch import Tensor

from tracer.analysis.masks.formula import Apply, Constant, Coordinate, Picked, Residue, Stored, Term, Unknown, leaves
from tracer.analysis.masks.lowering import Sizes
from tracer.capture.records import Call
from tracer.capture.values import Evaluator
from tracer.errors import TraceError
from tracer.limits import MAX_MASK_PAIRS

_CHUNK = 2**20  # elements evaluated at once
_FAN = 4  # a tile splits into _FAN x _FAN
_ALWAYS_MASKED = -1e8  # an additive term this low is a mask
_MASKED = -9000.0  # so is BERT's -10,000, unless it is one step of a slope such as ALiBi's
_MONOTONE = frozenset(
    "add sub rsub mul neg lt le gt ge to where masked_fill minimum maximum clamp clamp_min clamp_max tanh exp log "
    "relu floor ceil trunc sign".split()
)  # in each operand, so that the extremes lie at the corners
_DIVISIONS = frozenset({"div", "floor_divide"})

Bounds = tuple[Tensor, Tensor] | None
Tables = dict[Term, Tensor]  # for each leaf its values, [queries or 1, keys or 1]


@contextmanager
def _one_thread() -> Iterator[None]:
    """The operators here are small, and waking torch's thread pool for each can take ten times as long as they do."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def count_open(term: Term, sizes: Sizes, evaluator: Evaluator) -> tuple[int, bool]:
    """The open pairs in a box, and whether unknown values had to be taken as open."""
    found = list(dict.fromkeys(leaves(term)))
    unknowns = [leaf for leaf in found if isinstance(leaf, Unknown)]
    placed = [leaf for leaf in found if isinstance(leaf, Stored | Picked | Coordinate)]
    constants: Tables = {leaf: _scalar(leaf.number, leaf.dtype) for leaf in found if isinstance(leaf, Constant)}
    *lead, queries, keys = sizes
    varying = [size if any(leaf.frame.strides[axis] for leaf in placed) else 1 for axis, size in enumerate(lead)]
    counts: dict[Any, int] = {}  # by content: the sequences of a batch often share one mask
    total = 0
    for index in product(*map(range, varying)):
        tables = constants | {leaf: _table(leaf, index, queries, keys, evaluator) for leaf in placed}
        content = tuple(_fingerprint(tables[leaf]) for leaf in placed) if prod(varying) > 1 else ()
        if content not in counts:
            counts[content] = max(_count(term, tables | guess, queries, keys) for guess in _guesses(unknowns))
        total += counts[content]
    return total * prod(lead) // prod(varying), bool(unknowns)


def _scalar(number: Any, dtype: str) -> Tensor:
    return torch.tensor([[number]], dtype=torch.float64 if isinstance(number, float) else None).to(
        getattr(torch, dtype)
    )


def _guesses(unknowns: list[Unknown]) -> Iterator[Tables]:
    """Whether 1 or 0 means "open" depends on how the model uses a mask, so both are tried."""
    for choice in product((1, 0), repeat=min(len(unknowns), 3)):
        yield {leaf: _scalar(choice[min(place, 2)], leaf.dtype) for place, leaf in enumerate(unknowns)}


def _fingerprint(table: Tensor) -> Any:
    return table.double().numpy().tobytes() if 1 in table.shape else table.data_ptr()


def _table(leaf: Stored | Picked | Coordinate, index: Sizes, queries: int, keys: int, evaluator: Evaluator) -> Tensor:
    *lead, down, across = leaf.frame.strides
    offset = leaf.frame.offset + sum(place * stride for place, stride in zip(index, lead, strict=True))
    shape = (queries if down else 1, keys if across else 1)
    if isinstance(leaf, Coordinate):
        return offset + torch.arange(shape[0])[:, None] * down + torch.arange(shape[1]) * across
    if isinstance(leaf, Picked):
        _check_size(prod(leaf.shape))
        picked = torch.zeros(leaf.shape, dtype=torch.bool)
        picked[tuple(evaluator.value(each, leaf.op.index).clone() for each in leaf.op.inputs[1:-1])] = True
        return picked.as_strided(shape, (down, across), offset)
    content = evaluator.content(leaf.storage, leaf.version)
    table = content.as_strided(shape, (down, across), content.storage_offset() + offset)
    return table.clone() if leaf.storage.writes else table


def _exact(term: Term, values: Callable[[Term], Tensor]) -> Tensor:
    if not isinstance(term, Apply):
        return values(term)
    return term([_exact(operand, values) for operand in term.operands])


def _block(term: Term, tables: Tables, rows: slice, columns: slice) -> Tensor:
    def values(leaf: Term) -> Tensor:
        table = tables[leaf]
        return table[rows if table.shape[0] > 1 else slice(None), columns if table.shape[1] > 1 else slice(None)]

    return _exact(term, values)


def _count(term: Term, tables: Tables, queries: int, keys: int) -> int:
    threshold = _threshold(term, tables)
    if queries * keys > _CHUNK // 4 and min(queries, keys) > _FAN and all(1 in t.shape for t in tables.values()):
        tables = dict(tables)
        term = _with_residues(term, tables)
        return _Tiles(term, _sorted(tables), queries, keys, threshold).count()
    _check_size(queries * keys)
    total, step = 0, max(_CHUNK // keys, 1)
    for start in range(0, queries, step):
        is_open = _is_open(_block(term, tables, slice(start, start + step), slice(None)), threshold)
        total += int(is_open.count_nonzero()) * min(step, queries - start) * keys // is_open.numel()
    return total


def _check_size(pairs: int) -> None:
    if pairs > MAX_MASK_PAIRS:
        raise TraceError(
            f"Its mask has no structure that lets it be counted quickly, and over {MAX_MASK_PAIRS:,} pairs would have "
            "to be looked at one by one. Trace a shorter sequence."
        )


def _is_open(values: Tensor, threshold: float) -> Tensor:
    return values if values.dtype == torch.bool else ~(values.float() <= threshold)


def _threshold(term: Term, tables: Tables) -> float:
    first, last, whole = slice(1), slice(-1, None), slice(None)
    for rows, columns in ((last, whole), (first, whole)):
        edge = _block(term, tables, rows, columns)
        if edge.dtype == torch.bool:
            break
        edge = edge.float()
        if len(edge[(edge > _ALWAYS_MASKED) & (edge < _MASKED / 2)].div(1000).round().unique()) > 2:
            return _ALWAYS_MASKED
    return _MASKED


def _with_residues(term: Term, tables: Tables, period: int = 0) -> Term:
    """(q - k) % n depends only on q % n and k % n, by which rows and columns can be sorted. Adds them to `tables`."""
    if not isinstance(term, Apply):
        if period and tables[term].numel() > 1 and not tables[term].is_floating_point():
            tables[Residue(term, period)] = tables[term] % period
            return Residue(term, period)
        return term
    if term.name == "remainder" and isinstance(term.how, Call) and type(term.how["other"]) is int:
        period = max(term.how["other"], 0)
    elif term.name not in ("add", "sub", "neg") or not isinstance(term.how, Call) or term.how.out.is_float:
        period = 0
    return replace(term, operands=tuple(_with_residues(operand, tables, period) for operand in term.operands))


def _sorted(tables: Tables) -> Tables:
    """Reordering queries or keys changes no count, and gathers scattered padding or strides into solid tiles."""
    for leaf in tables:
        table = tables[leaf]
        vector, axis = table.flatten(), int(table.shape[0] == 1)
        if (vector[1:] < vector[:-1]).count_nonzero() * 256 > len(vector) and len(vector.unique()) <= 256:
            order = vector.argsort(stable=True)
            tables = {key: t.index_select(axis, order) if t.shape[axis] > 1 else t for key, t in tables.items()}
    return tables


class _Tiles:
    def __init__(self, term: Term, tables: Tables, queries: int, keys: int, threshold: float) -> None:
        self._term, self._threshold = term, threshold
        self._lengths = (queries, keys)
        self._axes = {leaf: int(table.shape[0] == 1) for leaf, table in tables.items()}
        # Level n holds each leaf's least and greatest value over runs of _FAN ** n places.
        self._levels = [{leaf: (table.flatten(),) * 2 for leaf, table in tables.items()}]
        while _FAN ** len(self._levels) < max(queries, keys):
            self._levels.append({leaf: _pooled(*bounds) for leaf, bounds in self._levels[-1].items()})
        self._looked_at = 0

    def count(self) -> int:
        origin = torch.zeros(1, dtype=torch.int64)
        return self._split(len(self._levels) - 1, origin, origin)

    def _split(self, level: int, rows: Tensor, columns: Tensor) -> int:
        """The open pairs in these tiles of the level above, from their parts at `level`."""
        parts, side = torch.arange(_FAN), _FAN**level
        places = (rows[:, None, None] * _FAN + parts[:, None], columns[:, None, None] * _FAN + parts)  # [n, F, 1|F]
        height, width = ((n - at * side).clamp(0, side) for n, at in zip(self._lengths, places, strict=True))
        area = height * width  # [n, F, F]; 0 beyond the edge
        self._looked_at += area.numel()
        _check_size(self._looked_at * _FAN)

        def values(leaf: Term, end: int = 0) -> Tensor:
            vector = self._levels[level][leaf][end]
            return (
                vector.view(1, 1, 1)
                if len(vector) == 1
                else vector[places[self._axes[leaf]].clamp_max(len(vector) - 1)]
            )

        if not level:
            return int((area * _is_open(_exact(self._term, values), self._threshold)).sum())
        bounds = _bounds(self._term, lambda leaf: (values(leaf, 0), values(leaf, 1)))
        unsettled, total = area > 0, 0
        if bounds is not None:
            all_open, some_open = (_is_open(end, self._threshold) for end in bounds)
            all_open &= bounds[0] == bounds[0]  # a bound that is NaN settles nothing
            unsettled, total = unsettled & some_open & ~all_open, int((area * all_open).sum())
        rows, columns = (at.expand_as(area)[unsettled].split(_CHUNK // _FAN**2) for at in places)
        return total + sum(self._split(level - 1, *chunk) for chunk in zip(rows, columns, strict=True) if len(chunk[0]))


def _pooled(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    def runs(vector: Tensor) -> Tensor:
        return torch.cat([vector, vector[-1:].expand(-len(vector) % _FAN)]).view(-1, _FAN)

    return (low, high) if len(low) == 1 else (runs(low).amin(1), runs(high).amax(1))


def _bounds(term: Term, of_leaf: Callable[[Term], Bounds]) -> Bounds:
    """The least and greatest value of `term` in each tile; None if they cannot be told."""
    if isinstance(term, Constant | Unknown):
        value = of_leaf(term)
        return value and (value[0], value[0])
    if not isinstance(term, Apply):
        return of_leaf(term)
    found = [_bounds(operand, of_leaf) for operand in term.operands]
    operands = [each for each in found if each is not None]
    result = _rule(term, operands) if len(operands) == len(found) else None
    if result is None and (term.name == "to_bool" or (isinstance(term.how, Call) and term.how.out.dtype == "bool")):
        return torch.zeros(1, 1, 1, dtype=torch.bool), torch.ones(1, 1, 1, dtype=torch.bool)
    return result


def _rule(term: Apply, operands: list[tuple[Tensor, Tensor]]) -> Bounds:
    name, (low, high) = term.name, operands[0]
    if all(each[0].dtype == torch.bool for each in operands) or name in _MONOTONE:
        return _at_corners(term, operands)
    if name in _DIVISIONS and (len(operands) == 1 or bool((operands[1][0] > 0).all())):
        return _at_corners(term, operands)
    if name == "abs":
        least, greatest = _at_corners(term, operands)
        return least * ((low > 0) | (high < 0)), greatest
    if name in ("eq", "ne", "to_bool", "logical_not"):
        scalar = term.how.arguments.get("other", 0) if isinstance(term.how, Call) else 0
        other_low, other_high = operands[1] if len(operands) > 1 else (scalar, scalar)
        always, ever = (low == other_high) & (high == other_low), (low <= other_high) & (high >= other_low)
        return (always, ever) if name in ("eq", "logical_not") else (~ever, ~always)
    if name == "remainder" and len(operands) == 1 and isinstance(term.how, Call) and term.how["other"] > 0:
        period = term.how["other"]
        in_one_period = low // period == high // period
        return (low % period) * in_one_period, torch.where(in_one_period, high % period, period)
    return None


def _at_corners(term: Apply, operands: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    ends = [(low,) if low is high else (low, high) for low, high in operands]
    corners = [term(list(corner)) for corner in product(*ends)]
    return reduce(torch.minimum, corners), reduce(torch.maximum, corners)
