"""The terms that lead from the 2N rule to the traced total.

The rule gives each parameter 2 FLOPs per token, 6 in training. Each term is the work of one sort, less what the rule
gave to the parameters that do that work; so the terms sum to the total exactly.
"""

from collections import Counter
from dataclasses import dataclass

from tracer.analysis.ledger import Row, Setup
from tracer.capture.run import Parameter

_ALWAYS = ("rule", "embedding", "attention", "norm", "elementwise")


@dataclass(slots=True)
class WeightWork:
    """Matmul FLOPs of the products that one parameter is in."""

    forward: int = 0
    backward: int = 0
    products: int = 0  # in one forward pass


def audit(
    setup: Setup,
    rows: list[Row],
    kinds: dict[Parameter, str | None],
    work: dict[Parameter, WeightWork],
    idle: dict[Parameter, int],
) -> dict[str, int]:
    """`kinds`: what first reads each parameter, if anything does. `idle`: its elements that a token skips."""
    passes = 3 if setup.mode == "train" else 1
    per_parameter = 2 * passes * setup.tokens
    terms = Counter(dict.fromkeys(_ALWAYS, 0))
    launches: Counter = Counter()  # type: ignore[type-arg]
    for _, kernel, calls in rows:
        launches[kernel] += calls
    for kernel, calls in launches.items():
        if kernel.phase == "optimizer":
            terms["optimizer"] += kernel.cost.flops * calls
        elif kernel.kind in _ALWAYS:
            terms[kernel.kind] += kernel.cost.flops * calls
        else:
            terms["elementwise"] += kernel.cost.vector_flops * calls
            terms["other_products"] += kernel.cost.matmul_flops * calls

    experts_surplus = 0
    for parameter, kind in kinds.items():
        active = parameter.numel - idle.get(parameter, 0)
        terms["rule"] += per_parameter * parameter.total_numel
        terms["sharding"] -= per_parameter * (parameter.total_numel - parameter.numel)
        terms["idle_experts"] -= per_parameter * (parameter.numel - active)
        if parameter in work:
            done = work[parameter]
            terms["other_products"] -= done.forward + done.backward
            surplus = passes * done.forward - per_parameter * active
            if parameter in idle:
                experts_surplus += surplus  # one expert's extra token is another's missing one
            else:
                terms["shared_weights" if done.products > 1 and surplus > 0 else "weight_reuse"] += surplus
            frozen = 0 if passes == 1 or parameter.trainable else done.forward
            terms["frozen_weights"] -= frozen
            terms["skipped_gradients"] += done.backward - (passes - 1) * done.forward + frozen
        elif kind is None and parameter not in idle:
            terms["unused_weights"] -= per_parameter * active
        else:
            terms[kind if kind in ("embedding", "norm") else "elementwise"] -= per_parameter * active
    terms["weight_reuse"] += experts_surplus
    return {name: flops for name, flops in terms.items() if flops or name in _ALWAYS}
