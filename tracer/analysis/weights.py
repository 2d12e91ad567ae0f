"""Which parameters each product multiplies."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from tracer.analysis.index import Index, is_weights_alone
from tracer.analysis.pricing import Pricer, Role
from tracer.capture.records import INPUT, ROUTED, Op, Storage, Value
from tracer.capture.run import Parameter
from tracer.costs.products import operands

GATHERS = frozenset({"embedding", "index", "index_select", "gather", "_embedding_bag", "_embedding_bag_forward_only"})
_MAX_STEPS = 12


class WeightUse(NamedTuple):
    op: Op
    operand: Value
    parameters: list[Parameter]  # the largest first; several if the operand was computed from them
    gathered: bool  # the operand is a router's pick from the parameter


def weight_uses(index: Index, pricer: Pricer, roles: dict[Op, Role]) -> list[WeightUse]:
    parameters = index.run.weights
    uses = []
    for op in index.forward(lambda call: pricer.plain(call)[1].matmul_flops):
        if (roles[op].kind if op in roles else pricer.plain(op.call)[0]) == "attention":
            continue
        places = operands(op.call)
        candidates = [op.inputs[p] for p in places] if places else [v for v in op.inputs if len(v.spec.shape) > 1]
        direct = [value for value in candidates if value.storage in parameters]
        if direct:
            found = sorted((parameters[value.storage] for value in direct), key=lambda each: -each.numel)
            uses.append(WeightUse(op, max(direct, key=lambda value: value.spec.numel), found, False))
        elif use := _computed_weight(op, candidates, parameters):
            uses.append(use)
    return uses


def buffer_weights(index: Index, uses: list[WeightUse], attention: Container[Op]) -> set[Storage]:
    """Matrices that are multiplied like weights but kept as buffers, as quantised layers do; with their scales."""
    found: set[Storage] = set()
    with_parameters = {use.op for use in uses}
    for op in index.forward(operands):
        if op not in with_parameters and op not in attention:
            for value in op.inputs:
                if not value.storage.origin & INPUT:
                    roots = [
                        each
                        for each in _leaves(value.storage, _MAX_STEPS, set())
                        if each.leaf and each.leaf.role == "buffer"
                    ]
                    found.update(roots if any(len(each.spec.shape) > 1 and not each.writes for each in roots) else ())
    return found


def _computed_weight(op: Op, candidates: list[Value], parameters: dict[Storage, Parameter]) -> WeightUse | None:
    for operand in reversed(candidates):
        source, gathered = operand, False
        while (step := source.storage.op) and not source.storage.leaf and not is_weights_alone(source):
            is_pick = step.call.name in GATHERS and any(each.storage.origin & ROUTED for each in step.inputs[1:])
            if not is_pick and step.call.name not in ("clone", "_to_copy"):
                break
            source, gathered = step.inputs[0], gathered or is_pick
        if is_weights_alone(source) and (roots := _roots(source.storage, parameters)):
            roots.sort(key=lambda each: -each.numel)
            matrices = [each for each in roots if sum(size > 1 for size in each.value.spec.shape) > 1]
            return WeightUse(op, operand, matrices or roots[:1], gathered)
    return None


def _roots(storage: Storage, parameters: dict[Storage, Parameter]) -> list[Parameter]:
    return [parameters[leaf] for leaf in _leaves(storage, _MAX_STEPS, set(), parameters) if leaf in parameters]


def _leaves(storage: Storage, steps: int, seen: set[Storage], ends: Container[Storage] = ()) -> Iterator[Storage]:
    """What a tensor that depends on no input was computed from."""
    if storage in seen or not steps:
        return
    seen.add(storage)
    if storage.leaf or storage in ends:
        yield storage
        return
    for op in (op for op in (storage.op, *(storage.writes or ())) if op and op.call.name != "embedding"):
        for value in (value for value in op.inputs if not value.storage.origin & INPUT):
            yield from _leaves(value.storage, steps - 1, seen, ends)
