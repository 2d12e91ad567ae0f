"""What a step keeps for the next token, and the products that it wastes on tokens already seen."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

from tracer.analysis.index import Index
from tracer.analysis.ledger import Setup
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


def find_cache(index: Index, attended: list[tuple[Op, Value]], setup: Setup) -> Cache:
    run = index.run
    if setup.mode == "train" or not run.ops:
        return Cache({}, {}, {}, 0)
    read = {_uncopied(value, op).storage for op, value in attended}
    before, after = (run.cache_before, run.cache_after) if run.cache_after else _own_cache(index, read, setup.mode)
    appends: dict[Op, int] = {}
    by_tokens: Counter[int] = Counter()  # bytes added, by the number of tokens that they are for
    for storage in {value.storage for value in after}:
        op = storage.writer(len(storage.writes or ()))
        if op is None or op.index < run.ops[0].index:
            continue
        new = next((value.spec for value in reversed(op.inputs[1:]) if value.spec.is_float), None)
        if new and _joins_tokens(op.call) and new.numel:
            tokens = setup.batch_size * new.shape[op.call["dim"]]
        elif new and storage.writes and (new.numel < storage.spec.numel or storage in read):
            tokens = setup.tokens
        else:
            continue
        appends[op] = new.numel * storage.spec.itemsize
        by_tokens[tokens] += appends[op]
    own = [setup.tokens] if setup.tokens in by_tokens else by_tokens  # an encoder's tokens are not the sequence's
    return Cache(_held(before), _held(after), appends, sum(by_tokens[tokens] // tokens for tokens in own))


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
    start = run.ops[0].index
    kept = dict.fromkeys(storage for storage in held if storage.writes and storage.writes[-1].index >= start)
    successors: dict[Storage, Storage] = {}  # from each part of the cache as it began to its latest form
    beginnings: dict[Storage, Storage] = {}
    for storage in run.storages:
        if storage.op is not None and not storage.leaf and _joins_tokens(storage.op.call):
            first = storage.op.inputs[0].storage
            is_fresh = storage in attended and not first.nbytes
            if is_fresh or first in beginnings or (is_held(first) and mode == "decode"):
                beginnings[storage] = beginnings.get(first, first)
                successors[beginnings[storage]] = storage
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
