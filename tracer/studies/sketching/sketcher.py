"""Ledgers of a model's step under other options, each from a trace of its first few layers."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import inf, isclose
from typing import Any

from torch import nn

from tracer.analysis.launches import rows_of
from tracer.analysis.ledger import Ledger, Stack, layer_of_modules
from tracer.analysis.priced import PricedGraph
from tracer.errors import TraceError
from tracer.graph.cost import Cost
from tracer.graph.mesh import Parallel
from tracer.graph.pipeline.placement import layer_counts
from tracer.studies.sketching.launches import deepened_launches, deepened_rows, update_launches
from tracer.studies.sketching.memory import deepened_memory
from tracer.studies.sketching.owners import Owners
from tracer.studies.sketching.pipelines import miniature_layout, whole_pipeline
from tracer.studies.sketching.totals import parameter_counts, repeated_work
from tracer.studies.sketching.twins import Twins, find_twins, stack_of, without

TOLERANCE = 0.003  # within which the sketch of a step that is known must move the same bytes
_UNSURE_MARGIN = 0.05
_UNIFORM_OPTIMIZERS = ("adamw", "adam", "sgd", "none")


@dataclass(frozen=True, kw_only=True)
class Sketcher:
    """A sketch has the time, the memory and the totals of the whole model, eager and tuned.

    Its tables by module or layer list the kept layers alone, and its audit is theirs. A model that cannot be cut down
    is traced in full.
    """

    module: nn.Module
    step: Callable[..., Ledger]  # traces `module`, given the keywords of `trace` that change
    whole: Ledger  # what it gives with none
    twins: Twins

    @staticmethod
    def of(module: nn.Module, step: Callable[..., Ledger], whole: Ledger) -> "Sketcher":
        if len(whole.stages) > 1:  # its layers are compared on one rank
            uncut = replace(whole.setup.parallel or Parallel(), pp=1, virtual_stages=1, layers_per_stage=None)
            sketcher = Sketcher.of(module, partial(step, parallel=uncut), step(parallel=uncut))
            return replace(sketcher, step=step, whole=whole.eager)
        sketcher = Sketcher(module=module, step=step, whole=whole.eager, twins=find_twins(whole))
        if sketcher.twins.copies and sketcher._adds_up():
            return sketcher
        return replace(sketcher, twins=Twins({layer: layer for layer in whole.layers}))

    def ledger(self, **changes: Any) -> Ledger:
        """What `step(**changes)` would give: within 1%, or else within its `margin`."""
        parallel = changes.get("parallel", self.whole.setup.parallel)
        if parallel and parallel.pp > 1:
            sketch = self._of_pipeline(parallel, changes)
        elif self.twins.copies and _is_dealt_evenly(shallow := self.shallow(**changes)):
            sketch = deepened(shallow, self.twins, self.whole)
        else:
            sketch = None
        return sketch or self.step(**changes)

    def margin(self, parallel: Parallel | None, optimizer: object, tuned: bool) -> float:
        """The share by which a sketch with these options may be off; 0 if the step is a plain sum over layers.

        What a compiler keeps depends on the depth. With unlike layers or interleaved stages, the peak and the waits for
        the host depend on their order. Some optimizers treat weights apart, by their shapes.
        """
        setup, parallel = self.whole.setup, parallel or self.whole.setup.parallel or Parallel()
        if not self.twins.copies and parallel.pp == 1:
            return 0  # it is traced in full
        running = self.twins.running
        if tuned and len(set(map(stack_of, running.of))) > 1:
            return inf  # sketches of a tuned encoder-decoder have been 20% low
        has_uniform_update = setup.mode != "train" or str(optimizer).lower() in _UNIFORM_OPTIMIZERS
        is_plain_sum = not tuned and len(running.copies) <= 1 and parallel.virtual_stages == 1 and has_uniform_update
        return 0 if is_plain_sum else _UNSURE_MARGIN

    def shallow(self, **changes: Any) -> Ledger:
        with without(self.module, self.twins.left_out):
            return self.step(**changes)

    def _of_pipeline(self, parallel: Parallel, changes: dict[str, Any]) -> Ledger | None:
        twins = self.twins.running
        setup, layout = self.whole.setup, miniature_layout(twins, parallel)
        if not layout or changes.get("offload", setup.recipe.offload):
            return None
        if 0 in layer_counts(len(twins.of), parallel):
            return None
        kept = list(twins.of)[: sum(layout.layers_per_stage or ())]
        with without(self.module, twins.of.keys() - kept):
            miniature = self.step(**changes | {"parallel": layout})
        if not _is_dealt_evenly(miniature):
            return None
        layer_of, stands_for = layer_of_modules(miniature.modules, kept), Counter(twins.of.values())
        counts = parameter_counts(
            miniature, lambda module: stands_for[layer_of[module]] if layer_of[module] in kept else 1, self.whole
        )
        return whole_pipeline(miniature, twins, parallel, counts)

    def _adds_up(self) -> bool:
        """Whether the model runs with fewer layers, and their sketch is the step that is known."""
        try:
            sketch = deepened(self.shallow().eager, self.twins, self.whole)
        except TraceError:
            return False
        found, known = (_passes(each) for each in (sketch, self.whole))
        return found.matmul_flops == known.matmul_flops and isclose(found.bytes, known.bytes, rel_tol=TOLERANCE)


def _passes(ledger: Ledger) -> Cost:
    return Cost.total(row.cost for row in rows_of(ledger.launches) if row.kernel.phase != "optimizer")


def _is_dealt_evenly(shallow: Ledger) -> bool:
    """ZeRO stage 1 deals out whole weights to an optimizer that multiplies them, so a rank's share follows no layer."""
    parallel = shallow.setup.parallel
    shares_state = parallel is not None and parallel.shards > 1 and parallel.zero == 1
    return not (shares_state and any(row.kernel.phase == "optimizer" and row.kernel.is_product for row in shallow.rows))


def deepened(shallow: Ledger, twins: Twins, whole: Ledger) -> Ledger:
    """`whole` is of the same model, with any options."""

    def times(module: str) -> int:
        return 1 + twins.copies[shallow.layer_of[module]]

    return replace(
        shallow,
        **vars(_deepened_stack(shallow, twins.copies)),
        **parameter_counts(shallow, times, whole),
        **repeated_work([(shallow, times)]),
        other_stack=lambda: _deepened_stack(shallow.counterpart, twins.copies),
        at_batch=None,
    )


def _deepened_stack(shallow: Ledger, copies: Counter[str]) -> Stack:
    priced: PricedGraph = shallow.priced
    owners = Owners(priced)
    updates = update_launches(priced, owners, copies.__getitem__)
    return Stack(
        rows=[*deepened_rows(shallow, copies), *rows_of(updates)],
        is_tuned=shallow.is_tuned,
        order_launches=lambda: [*deepened_launches(shallow.launches, shallow, copies), *updates],
        measure_footprint=lambda: replace(
            shallow.footprint, memory=deepened_memory(shallow.footprint.memory, priced, owners, copies)
        ),
    )
