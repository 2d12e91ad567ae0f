"""What a step keeps for the next token, and the products that it wastes on tokens already seen."""

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

from tracer.analysis.index import Index
from tracer.analysis.weights import WeightUse
from tracer.capture.records import Call, Op, Storage, Value, producer
from tracer.costs.products import operands

_MAX_STEPS = 8


@dataclass(frozen=True)
class Cache:
    before: dict[Storage, int]  # with the bytes that the cache holds in each
    after: dict[Storage, int]
    appends: dict[Op, int]  # the operators that add tokens, with the bytes that they add
    bytes_per_token: int

    def __contains__(self, storage: Storage) -> bool:
        return storage in self.before or storage in self.after


def find_cache(index: Index, attended: list[tuple[Op, Value]], mode: str, tokens: int) -> Cache:
    run = index.run
    if mode == "train":
        return Cache({}, {}, {}, 0)
    read = {_uncopied(value, op).storage for op, value in attended}
    before, after = (run.cache_before, run.cache_after) if run.cache_after else _own_cache(index, read, mode)
    appends: dict[Op, int] = {}
    per_token = 0
    for storage in {value.storage for value in after}:
        op = storage.writer(len(storage.writes or ()))
        if op is None or op.index < run.ops[0].index:
            continue
        if _joins_tokens(op.call):
            appends[op] = op.inputs[-1].spec.numel * storage.spec.itemsize
        elif storage.writes:
            sources = [value.spec for value in op.inputs[1:] if value.spec.is_float]
            if sources and (sources[-1].numel < storage.spec.numel or storage in read):
                appends[op] = sources[-1].numel * storage.spec.itemsize
        if op in appends and op.inputs[-1].spec.numel % tokens == 0:
            per_token += appends[op] // tokens
    return Cache(_held(before), _held(after), appends, per_token)


def _held(values: Iterable[Value]) -> dict[Storage, int]:
    views: dict[Storage, dict[object, int]] = {}
    for value in values:
        views.setdefault(value.storage, {})[value.offset, value.spec] = value.spec.nbytes
    return {storage: min(sum(sizes.values()), storage.nbytes) for storage, sizes in views.items()}


def _joins_tokens(call: Call) -> bool:
    """A join on the last axis widens a token, or shifts a convolution's window."""
    rank = len(call.out.shape) if call.name == "cat" else 0
    return rank > 2 and call["dim"] % rank != rank - 1


def _uncopied(value: Value, reader: Op) -> Value:
    while (op := producer(value, reader)) and op.call.name in ("clone", "_to_copy", "repeat", "index_select"):
        value, reader = op.inputs[0], op
    return value


def _own_cache(index: Index, attended: set[Storage], mode: str) -> tuple[list[Value], list[Value]]:
    """For a model that names no cache: tensors from outside that it writes to, extends, attends to or hands back."""
    run = index.run

    def is_held(storage: Storage) -> bool:
        return storage.leaf is not None and storage.leaf.role in ("input", "buffer") and len(storage.spec.shape) > 1

    def whole(storage: Storage) -> Value:
        return Value(None, 0, storage.spec, storage, 0)

    held = [storage for storage in run.storages if is_held(storage) and storage.spec.is_float]
    start = run.ops[0].index if run.ops else 0
    kept = dict.fromkeys(storage for storage in held if storage.writes and storage.writes[-1].index >= start)
    successors: dict[Storage, Storage] = {}
    for storage in run.storages:
        op = storage.op
        if op is not None and not storage.leaf and _joins_tokens(op.call):
            first = op.inputs[0].storage
            if (
                storage in attended
                and not first.nbytes
                or first in successors.values()
                or (mode == "decode" and is_held(first))
            ):
                root = next((old for old, new in successors.items() if new is first), first)
                successors[root] = storage
    if mode == "decode":
        kept |= dict.fromkeys(storage for storage in held if storage in attended)
        returned = [value.storage for value in run.outputs[1:] if not value.storage.leaf]
        for value in run.inputs[1:]:  # a recurrent state
            match = next((each for each in returned if each.spec.shape == value.spec.shape), None)
            if match and value.spec.is_float and value.storage not in successors:
                returned.remove(match)
                successors[value.storage] = match
    after = [successors.get(storage, storage) for storage in kept | successors]
    return [whole(storage) for storage in kept | successors], [whole(storage) for storage in after]


def reprojections(cache: Cache, uses: list[WeightUse], tokens: int) -> dict[Op, Fraction]:
    """In decode, products that apply a weight to the whole cache, with the share that is for the new tokens."""
    needed = {}
    for use in uses:
        places = operands(use.op.call)
        if not places or use.op.call.name not in ("mm", "addmm", "bmm"):
            continue
        data = next((use.op.inputs[p] for p in places if use.op.inputs[p] is not use.operand), use.operand)
        rows, reader = data.spec.numel // max(data.spec.shape[-1], 1), use.op
        for _ in range(_MAX_STEPS if rows > tokens else 0):
            op = producer(data, reader)
            if op in cache.appends:
                needed[use.op] = Fraction(tokens, rows)
            if op is None or op in cache.appends or operands(op.call) or not op.inputs:
                break
            data, reader = max(op.inputs, key=lambda value: value.spec.nbytes), op
    return needed
