"""Which parameters each product multiplies."""

from typing import NamedTuple

from tracer.analysis.index import Index, is_weights_alone
from tracer.analysis.pricing import Pricer, Role
from tracer.capture.records import ROUTED, Op, Storage, Value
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


def _computed_weight(op: Op, candidates: list[Value], parameters: dict[Storage, Parameter]) -> WeightUse | None:
    for operand in reversed(candidates):
        source, gathered = operand, False
        while (step := source.storage.op) and not source.storage.leaf and not is_weights_alone(source):
            is_pick = step.call.name in GATHERS and any(each.storage.origin & ROUTED for each in step.inputs[1:])
            if not is_pick and step.call.name not in ("clone", "_to_copy"):
                break
            source, gathered = step.inputs[0], gathered or is_pick
        if is_weights_alone(source) and (roots := _roots(source.storage, parameters, _MAX_STEPS, set())):
            roots.sort(key=lambda each: -each.numel)
            matrices = [each for each in roots if sum(size > 1 for size in each.value.spec.shape) > 1]
            return WeightUse(op, operand, matrices or roots[:1], gathered)
    return None


def _roots(storage: Storage, parameters: dict[Storage, Parameter], steps: int, seen: set[Storage]) -> list[Parameter]:
    if storage in seen or not steps:
        return []
    seen.add(storage)
    if storage in parameters:
        return [parameters[storage]]
    makers = [op for op in (storage.op, *(storage.writes or ())) if op and op.call.name != "embedding"]
    sources = [value.storage for op in makers for value in op.inputs if is_weights_alone(value)]
    return [root for source in sources for root in _roots(source, parameters, steps - 1, seen)]
