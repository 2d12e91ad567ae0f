"""Plain records of a run. Identical calls share one `Call`, so each is costed once."""

from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple


@dataclass(frozen=True, eq=False, slots=True)
class TensorSpec:
    """A tensor without its values. One recording has one object per distinct spec."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: str  # torch's name: "bfloat16"
    itemsize: int

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Bytes of its distinct elements: a broadcast axis counts once, and so do overlapping windows."""
        if 0 in self.shape:
            return 0
        axes = [(size, step) for size, step in zip(self.shape, self.stride, strict=True) if step]
        span = 1 + sum((size - 1) * step for size, step in axes)
        return min(prod(size for size, _ in axes), span) * self.itemsize

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(eq=False, slots=True)
class Call:
    """One operator with one set of argument specs and scalars."""

    op: str  # "aten.addmm", without the overload
    arguments: dict[str, Any]  # by the schema's names, defaults filled in, a TensorSpec for each tensor
    inputs: tuple[TensorSpec, ...]  # every tensor argument in order, lists flattened
    outputs: tuple[TensorSpec, ...]  # every tensor returned; for an operator that returns none, those it mutates
    mutated: tuple[int, ...] = ()  # places in `inputs` that are written (in-place and out= operators)
    is_view: bool = False  # the outputs share the first input's storage and nothing is written
    target: Any = None  # the callable that replays it
    template: tuple[tuple[Any, ...], dict[str, Any]] = field(default=((), {}))  # args and kwargs as passed

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def out(self) -> TensorSpec:
        return self.outputs[0]


class Site(NamedTuple):
    """Where and when an operator ran."""

    module: str  # dotted path; "" is the model itself
    phase: str  # "forward", "backward", "recompute" or "optimizer"
    file: str
    line: int
