"""Finds norms that are written out: a tensor scaled by a statistic of its own squares, then by weights."""

from itertools import islice

from tracer.analysis.index import Index, is_weights_alone
from tracer.capture.records import Call, Op, Value, producer

_ON_THE_STATISTIC = frozenset("rsqrt sqrt pow add clamp clamp_min maximum reciprocal mul div _to_copy".split())
_SPREADS = frozenset({"var", "std", "var_mean", "std_mean", "linalg_vector_norm", "norm"})
_AVERAGES = frozenset({"mean", "sum"})
_AFFINE = frozenset({"mul", "add", "_to_copy"})
_MAX_STEPS = 8


def norm_operators(index: Index) -> list[Op]:
    found: list[Op] = []
    for op in index.forward(_scales_rows):
        data, scale = op.inputs if _distinct(op.call, 0) >= _distinct(op.call, 1) else op.inputs[::-1]
        members = [op]
        source = _statistic_source(scale, op, members)
        if source is not None and _peeled(*source, members).storage is _peeled(data, op, members).storage:
            found += members
            found += _affine_part(op, index)
    return found


def _distinct(call: Call, place: int) -> int:
    return call.inputs[place].nbytes // call.inputs[place].itemsize


def _scales_rows(call: Call) -> bool:
    is_scaling = call.name in ("mul", "div") and len(call.inputs) == 2 and call.out.is_float
    return is_scaling and _distinct(call, 0) != _distinct(call, 1)


def _statistic_source(value: Value, reader: Op, members: list[Op]) -> tuple[Value, Op] | None:
    """The tensor whose root mean square, or the like, `value` is; and the operator that reads it."""
    for _ in range(_MAX_STEPS):
        op = producer(value, reader)
        if op is None:
            return None
        name = op.call.name
        members += (op, value.op or op)  # a view of it has a gradient too
        if name in _SPREADS:
            return op.inputs[0], op
        if name in _AVERAGES:
            square = producer(op.inputs[0], op)
            if square is None or not _is_square(square):
                return None
            members.append(square)
            return square.inputs[0], square
        if name not in _ON_THE_STATISTIC:
            return None
        value, reader = next((each for each in op.inputs if not each.storage.leaf), op.inputs[0]), op
    return None


def _is_square(op: Op) -> bool:
    if op.call.name == "pow":
        return op.call["exponent"] == 2
    if op.call.name != "mul" or len(op.inputs) != 2:
        return False
    first, second = (_peeled(value, op, []).storage for value in op.inputs)
    return first is second


def _peeled(value: Value, reader: Op, members: list[Op]) -> Value:
    """The norm's input, before casts, centring and an early multiplication by the weight."""
    while (op := producer(value, reader)) is not None and op.site.module == reader.site.module:
        name, inputs = op.call.name, op.inputs
        if name == "_to_copy":
            value = inputs[0]
        elif name == "sub" and len(inputs) == 2 and (mean := producer(inputs[1], op)) and "mean" in mean.call.name:
            members.append(mean)
            value = inputs[0]
        elif name == "mul" and len(inputs) == 2 and is_weights_alone(inputs[0]) != is_weights_alone(inputs[1]):
            value = inputs[is_weights_alone(inputs[0])]
        else:
            break
        members.append(op)
        reader = op
    return value


def _affine_part(scaling: Op, index: Index) -> list[Op]:
    """The casts, weight and bias that follow in the same module, with what prepares them, such as `1 + weight`."""
    members, last = [], scaling
    for op in islice(index.after(scaling), _MAX_STEPS):
        if op.site.module != scaling.site.module:
            break
        others = [value for value in op.inputs if producer(value, op) is not last]
        if len(others) == len(op.inputs):
            continue
        if op.call.name not in _AFFINE or not all(map(is_weights_alone, others)):
            break
        members.append(last := op)
        for value in others:
            while (step := producer(value, op)) and step.call.name in _AFFINE and step.site.module == op.site.module:
                members.append(step)
                value, op = step.inputs[0], step
    return members
