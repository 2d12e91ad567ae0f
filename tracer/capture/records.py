"""Plain records of a run. Identical calls share one `Call`, so each is costed once."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import prod
from operator import attrgetter
from os.path import basename
from typing import Any, NamedTuple


@dataclass(eq=False, slots=True)
class TensorSpec:
    """A tensor without its values. One recording has one object per distinct spec."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: str  # torch's name: "bfloat16"
    itemsize: int
    numel: int = field(init=False)
    nbytes: int = field(init=False)  # of its distinct elements: a broadcast axis counts once, and so do overlaps
    is_float: bool = field(init=False)

    def __post_init__(self) -> None:
        axes = [(size, step) for size, step in zip(self.shape, self.stride, strict=True) if step]
        span = 1 + sum((size - 1) * step for size, step in axes)
        self.numel = prod(self.shape)
        self.nbytes = min(prod(size for size, _ in axes), span) * self.itemsize if self.numel else 0
        self.is_float = "float" in self.dtype or "complex" in self.dtype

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
    declared: Any = None  # the kind and Cost that a user's rule gave it
    name: str = field(init=False)  # without the namespace, and the same whether in place or not: "add"

    def __post_init__(self) -> None:
        self.name = self.op.partition(".")[2].removesuffix("_")

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def out(self) -> TensorSpec:
        return self.outputs[0]

    def bind(self, operands: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The args and kwargs as passed, with `operands` in the places of the tensors."""
        supply = iter(operands)
        return replace_leaves(self.template, TensorSpec, lambda _: next(supply))


class Site(NamedTuple):
    """Where and when an operator ran."""

    module: str  # dotted path; "" is the model itself
    phase: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.module or 'The model'} ({self.source})"

    @property
    def source(self) -> str:
        return f"{basename(self.file)}:{self.line}"


# Phases. SETUP prepares the step and is no part of it; INLINED operators run inside another's kernel.
FORWARD, BACKWARD, RECOMPUTE, OPTIMIZER = "forward", "backward", "recompute", "optimizer"
SETUP, INLINED = "setup", "inlined"

# Bits of `Storage.origin`: what its contents depend on. Plain ints, as they are combined for every operator.
WEIGHT = 1  # a parameter
INPUT = 2  # the model's inputs
UNKNOWN = 4  # values that a trace does not have
ROUTED = 8  # a choice among unknown scores, with no product since
UNWRITTEN = 16  # nothing: it was allocated and never filled


@dataclass(eq=False, slots=True, repr=False)
class Op:
    """One run of an operator."""

    call: Call
    inputs: tuple["Value", ...]
    site: Site
    index: int  # the time at which it ran
    cause: "Op | None"  # in backward, the forward operator whose gradient this is


@dataclass(eq=False, slots=True, repr=False)
class Storage:
    """One allocation. Views share it, and in-place operators write to it."""

    op: Op | None  # what allocated it; None if it came from outside
    place: int  # among that operator's outputs
    spec: TensorSpec
    nbytes: int
    origin: int
    writes: list[Op] | None = None
    freed: int | None = None  # the index of the first operator that ran without it
    leaf: "Leaf | None" = None

    def version(self, time: float) -> int:
        """How many writes it had taken before `time`."""
        return bisect_left(self.writes, time, key=_index) if self.writes else 0

    def before_the_step(self, version: int) -> "tuple[Storage, int] | None":
        """The record that tells how this version was made, if an earlier recording has it."""
        made = self.leaf.recipe if self.leaf and not version else None
        return None if made is None else (made, len(made.writes or ()))

    def writer(self, version: int) -> Op | None:
        """The operator that brought it to `version`."""
        return self.writes[version - 1] if self.writes and version else self.op


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A tensor: an edge of the graph."""

    op: Op | None  # what returned it; None if it came from outside
    place: int
    spec: TensorSpec
    storage: Storage
    offset: int  # into the storage, in elements


@dataclass(eq=False, slots=True, repr=False)
class Leaf:
    """What is known of a tensor that came from outside."""

    role: str  # "parameter", "buffer", "input" or "constant"
    name: str
    content: Any = None  # the real tensor, if there is one
    trainable: bool = False
    recipe: Storage | None = None  # if the model's constructor made it on meta: the record of that


def producer(value: Value, reader: Op) -> Op | None:
    """The operator whose result `reader` finds in `value`: views are looked through, in-place writes are not."""
    storage = value.storage
    return storage.writer(storage.version(reader.index)) if storage.writes else storage.op


def replace_leaves(tree: Any, leaf_type: type, replace: Callable[[Any], Any]) -> Any:
    """A copy of nested arguments in which `replace` has been applied to each `leaf_type`, in order."""
    if isinstance(tree, leaf_type):
        return replace(tree)
    if type(tree) in (list, tuple):
        return type(tree)([replace_leaves(item, leaf_type, replace) for item in tree])
    if type(tree) is dict:
        return {key: replace_leaves(item, leaf_type, replace) for key, item in tree.items()}
    return tree


_index = attrgetter("index")
