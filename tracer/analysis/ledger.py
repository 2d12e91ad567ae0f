"""All that a trace found, as plain data. Tables, estimates and saved files need nothing else, and no torch."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tracer.capture.layout import Parallel
from tracer.costs.cost import Cost
from tracer.errors import TraceError

KEYS = ("kind", "op", "module", "layer", "phase")
ROOT = "(model)"  # how tables name the model itself, whose path is ""


class Gemm(NamedTuple):
    """`batch` products of [m, k] and [k, n]. Where one operand is a weight, m counts the rows fed to it."""

    batch: int
    m: int
    n: int
    k: int


class Heads(NamedTuple):
    """The shape of a fused attention kernel."""

    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int


class Transfer(NamedTuple):
    """A collective."""

    name: str  # "all_reduce", "all_gather", "reduce_scatter", "all_to_all" or "broadcast"
    nbytes: int  # the whole buffer for all_gather and reduce_scatter, one rank's otherwise
    group: str  # the mesh axis: "dp", "fsdp", "tp", or the user's own name
    size: int  # ranks in the group
    stride: int  # distance between neighbouring ranks of the group


@dataclass(frozen=True, eq=False, slots=True)
class Kernel:
    """One operator at one shape and source line. Layers that are alike share their kernels."""

    op: str  # "mm"; operators outside aten and tracer keep their namespace
    kind: str
    phase: str  # "forward", "backward" (recomputation too) or "optimizer"
    cost: Cost  # of one run; all zero for a view, which launches nothing
    dtype: str  # what it computes in
    shapes: str  # for display: "[4096, 8192] [8192, 1024] -> [4096, 1024]"
    source: str  # "modeling_llama.py:176"
    geometry: Gemm | Heads | Transfer | None = None


class Row(NamedTuple):
    """A kernel in a module. Rows stand in the order of their first run."""

    module: str
    kernel: Kernel
    calls: int

    @property
    def cost(self) -> Cost:
        return self.kernel.cost * self.calls


class Holding(NamedTuple):
    """Bytes alive at the peak, of one category and from one layer."""

    category: str  # "weights", "buffers", "gradients", "optimizer", "activations", "kv_cache" or "temporaries"
    layer: str
    nbytes: int


class Moment(NamedTuple):
    """A point on the memory curve."""

    operator: int
    phase: str
    nbytes: int


@dataclass(frozen=True)
class Memory:
    """Bytes of tensors. The parts do not all coexist, so `peak` is not their sum."""

    weights: int  # the parameters, as stored
    gradients: int
    optimizer: int
    activations: int  # training: kept for backward; otherwise: the most alive at once beside weights and cache
    kv_cache: int
    peak: int
    activations_by_layer: dict[str, int]
    at_peak: list[Holding]  # largest first; sums to `peak`
    timeline: list[Moment]  # a few hundred points, the peak among them


@dataclass(frozen=True)
class Footprint:
    """The figures that follow from storages and their lifetimes."""

    memory: Memory
    min_bytes: int
    kv_bytes_per_token: int
    tuned_rows: list[Row]  # the step as a compiled stack runs it: vector operators merged, nothing wasted


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What was traced, and how."""

    name: str
    mode: str  # "forward", "decode" or "train"
    seq_len: int
    batch_size: int
    grad_accum: int
    tokens: int
    dtype: str  # how weights are stored: "bfloat16", or with a quantised format "bfloat16 + awq int4"
    autocast: str | None
    inputs: str  # what was fed in: "input_ids int64[1, 4096]"
    loss: str | None = None  # in words
    optimizer: str | None = None  # the recipe, in words
    recompute: bool = False
    parallel: Parallel | None = None


@dataclass(frozen=True, kw_only=True)
class Ledger:
    setup: Setup
    rows: list[Row]
    modules: dict[str, int]  # every module's path, in definition order, with the parameters it owns itself
    layers: list[str]  # paths of the repeated blocks, in order
    params: int
    matmul_params: int
    active_params: int
    trainable_params: int
    unsplit_flops: int  # of products whose weights tensor parallelism leaves whole: every rank of a group repeats them
    audit: dict[str, int]  # signed terms that sum to `total.flops`; "rule" comes first
    assumptions: list[str]  # what was not derived
    notes: list[str]  # what else the reader should know: config defaults, a length past the trained one
    never_ran: list[str]  # outermost modules with weights that no operator touched
    crossover: int | None  # the length at which attention matches the weights, if this one trace settles it
    measure_footprint: Callable[[], Footprint] = field(repr=False, compare=False)

    @cached_property
    def footprint(self) -> Footprint:
        return self.measure_footprint()

    @cached_property
    def total(self) -> Cost:
        return _sum(count_launches(self.rows).items())

    @cached_property
    def layer_of(self) -> dict[str, str]:
        return layer_of_modules(self.modules, self.layers)

    def label(self, key: str) -> Callable[[Row], str]:
        """The function that gives a row's name under `key`."""
        if key not in KEYS:
            raise TraceError(f"Costs cannot be grouped by {key!r}. Use one of: {', '.join(KEYS)}.")
        if key == "module":
            return lambda row: row.module or ROOT
        if key == "layer":
            layer_of = self.layer_of
            return lambda row: layer_of[row.module]
        return lambda row: getattr(row.kernel, key)

    def by(self, key: str, rows: Iterable[Row] | None = None) -> dict[str, Cost]:
        """Costs summed under `key`, in the order of first use."""
        label = self.label(key)
        groups: dict[str, list[tuple[Kernel, int]]] = defaultdict(list)
        for row in self.rows if rows is None else rows:
            groups[label(row)].append(row[1:])
        contents = {name: tuple(group) for name, group in groups.items()}
        sums = {content: _sum(content) for content in set(contents.values())}  # alike layers are summed once
        return {name: sums[content] for name, content in contents.items()}

    def rows_under(self, path: str) -> list[Row]:
        """The rows of a module and of all below it."""
        prefix = f"{path}." if path else ""
        return [row for row in self.rows if row.module == path or row.module.startswith(prefix)]


def count_launches(rows: Iterable[Row]) -> dict[Kernel, int]:
    launches: dict[Kernel, int] = defaultdict(int)
    for _, kernel, calls in rows:
        launches[kernel] += calls
    return launches


def layer_of_modules(modules: Iterable[str], layers: Iterable[str]) -> dict[str, str]:
    """For each module, the row of `by("layer")` that it belongs to: its block, else itself."""
    inside = {block: block for block in layers}
    rows = {}
    for path in modules:  # parents come first
        if block := inside.get(path) or inside.get(path.rpartition(".")[0]):
            inside[path] = block
        rows[path] = block or path or ROOT
    return rows


def _sum(content: Iterable[tuple[Kernel, int]]) -> Cost:
    return Cost.total(kernel.cost * (calls * rows) for (kernel, calls), rows in Counter(content).items())
