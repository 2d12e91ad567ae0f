"""The traces behind a plan."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from math import gcd, isclose
from typing import Any

from torch import nn

from tracer.analysis.ledger import Ledger
from tracer.errors import TraceError
from tracer.hardware.devices import Device
from tracer.hardware.estimate import Estimate
from tracer.studies.divisors import divisors
from tracer.studies.planning.loads import PROFILED_CP
from tracer.studies.planning.profiles import Profile
from tracer.studies.planning.result import Layout
from tracer.studies.planning.space import Choice, Sharing, Space, Split
from tracer.studies.sketching.sketcher import Sketcher

FIXED_EFFORT = 1000  # a trace takes as long as so many operators more than it has
MARGIN = 0.01  # a sketch this near to the device's memory may be on the wrong side of it
_FEW_LAYERS = 12
_KEPT_TRACES = 16


class Trials:
    """Of one model's training step: `step` takes the keywords that a plan chooses."""

    def __init__(
        self,
        module: nn.Module,
        step: Callable[..., Ledger],
        inputs: Callable[[int], Any] | None,
        device: Device,
        tuned: bool,
        optimizer: object,
    ) -> None:
        self.device, self._tuned, self._optimizer = device, tuned, optimizer
        self._step, self._inputs = step, inputs
        self._stacks = [each for each in module.modules() if each._modules]
        self.effort = 0  # of all traces so far, in operators
        self._traced, self._profiled = lru_cache(_KEPT_TRACES)(self._trace), cache(self._make_profile)
        self.refused: dict[str, str] = {}  # the splits that have no profile, with the reason
        self.least_batch = 1
        try:
            self.alone = self._ledger()
        except TraceError:  # batch normalisation may need two; any other fault is raised again
            self.least_batch = 2
            self.alone = self._ledger()
        if self.alone.setup.parallel:
            raise TraceError("The model is already sharded. Pass it as it was before, and the plan chooses a layout.")
        self.on_one_device = Estimate(self.alone, device, tuned=tuned)  # refuses a dtype that it has no peak for
        self._sketcher = Sketcher.of(module, self._ledger, self.alone)
        if inputs:  # a fault in them is no layout's
            self._sketcher.shallow(batch_size=self.least_batch + 1)
        self.twins = self._sketcher.twins
        self.experts = gcd(*(mixture.experts for mixture in self.alone.priced.patterns.mixtures))

    def space(self, global_batch: int, recomputes: Sequence[bool | str], *, may_fuse_loss: bool) -> Space:
        setup = self.alone.setup
        attends = setup.has_length and any(row.kernel.kind == "attention" for row in self.alone.rows)
        can_fuse = may_fuse_loss and setup.takes_token_ids and self._profiled(Split(), True) is not None
        return Space(
            global_batch=global_batch,
            least_batch=self.least_batch,
            node_size=self.device.node_size,
            layers=len(self.alone.layers),
            length=setup.seq_len if attends else 0,
            experts=self.experts,
            casts_weights=setup.autocast not in (None, setup.precision.weights),
            recomputes=recomputes,
            fusings=(False, True) if can_fuse else (False,),
        )

    def profile(self, split: Split, fuses_loss: bool = False) -> Profile:
        """Of a split that can work."""
        found = self._profiled(self._standing_for(split), fuses_loss)
        assert found is not None
        return found

    def can_split(self, split: Split) -> bool:
        """As far as the profiles tell."""
        needed = [Split(tp=split.tp, ep=split.ep)]
        needed += [Split(cp=PROFILED_CP, cp_exchange=split.cp_exchange)] * (split.cp > 1)
        if not all(self._profiled(self._standing_for(each), False) for each in needed):
            return False
        shares_heads = split.cp > 1 and split.cp_exchange == "heads"
        return not (shares_heads and any(shape.kv_heads % split.cp for shape in self.profile(needed[0]).heads))

    def layout(self, choice: Choice) -> Layout:
        estimate = Estimate(self._sketcher.ledger(**choice.options).fullest, self.device, tuned=self._tuned)
        if self._is_fit_in_doubt(estimate):
            estimate = Estimate(self._ledger(**choice.options), self.device, tuned=self._tuned)
        return Layout.of(estimate, whole=self.alone, chose_loss=choice.fuses_loss)

    def _is_fit_in_doubt(self, sketch: Estimate) -> bool:
        nbytes, memory = sketch.bytes_per_device, self.device.memory
        if self._is_short and isclose(nbytes, memory, rel_tol=MARGIN):
            return True
        margin = self._sketcher.margin(sketch.ledger.setup.parallel, self._optimizer, self._tuned)
        return memory * (1 - margin) < nbytes <= self.room

    @property
    def room(self) -> float:
        """The bytes within which a layout surely fits."""
        return self.device.memory * (1 if self._is_short else 1 - MARGIN)

    @property
    def _is_short(self) -> bool:
        """Whether a trace of all layers takes little longer than a sketch."""
        return len(self.twins.left_out) <= _FEW_LAYERS

    def _standing_for(self, split: Split) -> Split:
        """One size of `ep` stands for all above 1."""
        return split._replace(ep=self._profiled_ep) if split.ep > 1 else split

    @cached_property
    def _profiled_ep(self) -> int:
        sizes = divisors(self.experts)[1:]
        return max((size for size in sizes if size <= self.device.node_size), default=sizes[0])

    def _make_profile(self, split: Split, fuses_loss: bool) -> Profile | None:
        sharing = Sharing(dp=split.ep // gcd(split.ep, split.devices), zero=1 if split.cp > 1 else 3)
        choice = Choice(split, sharing, batch_size=self.least_batch, fuses_loss=fuses_loss)
        try:
            ledger = self._sketcher.shallow(**choice.options)
        except TraceError as error:
            if split == Split() and not fuses_loss:
                raise
            names = [f"tp={split.tp}"] * (split.tp > 1) + ["ep"] * (split.ep > 1) + ["fused loss"] * fuses_loss
            self.refused[" ".join(names) or f"cp by {split.cp_exchange}"] = str(error)
            return None
        return Profile(ledger.tuned if self._tuned else ledger)

    def _ledger(self, **changes: Any) -> Ledger:
        """The model may lack layers just now, so their number tells traces apart too."""
        options = Choice(batch_size=self.least_batch).options | changes
        return self._traced(sum(len(stack._modules) for stack in self._stacks), **options)

    def _trace(self, _layers: int, **options: Any) -> Ledger:
        size = options["batch_size"]
        if self._inputs:
            options["inputs"] = self._inputs(options.pop("batch_size"))
        self.effort += FIXED_EFFORT
        ledger = self._step(**options)
        if ledger.setup.batch_size != size:
            raise TraceError(
                f"The inputs for a micro-batch of {size:,} hold {ledger.setup.batch_size:,}. "
                "Pass inputs= a function from the micro-batch size to inputs of that size."
            )
        self.effort += sum(len(stage.priced.graph.ops) for stage in ledger.stages)
        return ledger
