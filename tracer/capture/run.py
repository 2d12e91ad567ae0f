"""What capture hands to analysis."""

from dataclasses import dataclass, field
from functools import cached_property

from tracer.capture.records import Op, Storage, Value
from tracer.capture.values import Evaluator


@dataclass(eq=False, slots=True)
class Parameter:
    name: str
    module: str
    numel: int  # of the tensor that this device computes with
    trainable: bool
    value: Value
    stored_bytes: int  # on this device
    total_numel: int  # over all devices


@dataclass(kw_only=True)
class Run:
    """One recorded step."""

    ops: list[Op]
    storages: list[Storage]  # all that were alive at some time during it
    evaluator: Evaluator
    modules: list[str]
    containers: dict[str, list[str]]  # the children of each ModuleList, ModuleDict and Sequential
    layers: list[str]
    parameters: dict[Storage, Parameter]
    assumptions: list[str]
    is_real: bool = False  # it ran on real tensors, so no routing was assumed
    followed_routing: bool = False  # the model looked at which experts were chosen
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    cache_before: list[Value] = field(default_factory=list)
    cache_after: list[Value] = field(default_factory=list)
    encoder_cache: list[Value] = field(default_factory=list)  # the part that grows with the source, not the sequence
    gradients: set[Storage] = field(default_factory=set)
    optimizer_state: set[Storage] = field(default_factory=set)
    repeated: range = range(0)  # indices of the operators that stand for several micro-batches
    repeats: int = 1
    gathered: dict[Storage, Parameter] = field(default_factory=dict)  # the whole copies of sharded weights
    released: dict[Storage, list[int]] = field(default_factory=dict)  # when each was freed, taken again, freed, ...
    keeps_gathered: bool = False

    @cached_property
    def weights(self) -> dict[Storage, Parameter]:
        """The storages in which operators find parameters."""
        return self.parameters | self.gathered
