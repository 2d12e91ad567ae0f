"""The seconds and bytes of one micro-batch in each block, scaled from a few profiles."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from tracer.graph.cost import Cost
from tracer.graph.kernels import Heads, Kernel, Transfer
from tracer.graph.mesh import Strategy
from tracer.graph.nodes import BACKWARD, FORWARD, OPTIMIZER
from tracer.hardware.collectives import transfer_seconds
from tracer.hardware.devices import Device
from tracer.hardware.kernel_times import KernelTimer, Peaks
from tracer.studies.planning.profiles import ENTRY, EXIT, Block, Profile, Weights
from tracer.studies.planning.space import Split

PROFILED_CP = 2


class Load(NamedTuple):
    """Of one block, with no state shared."""

    forward: float  # seconds
    backward: float
    kept: float  # bytes
    kept_casts: float
    working: float
    buffers: int
    received: float
    dense: Weights
    experts: Weights
    tied: Weights
    largest_gradient: float


class Work(NamedTuple):
    """Seconds of one pass."""

    products: float
    attention: float  # of `products`
    other: float
    host: float
    host_for_messages: float  # of `host`


class Loads:
    """`profile(split, fuses_loss)` gives that of the least micro-batch, under a split like the one asked for."""

    def __init__(self, profile: Callable[[Split, bool], Profile], device: Device, devices: int) -> None:
        self._profile, self._device, self._devices = profile, device, devices
        self.of, self._work, self._timer = cache(self._loads), cache(self._block_work), cache(self._make_timer)
        self._with_weights = cache(self._weights_whole)
        self.seconds = cache(lambda transfer: transfer_seconds(transfer, device))

    def base(self, split: Split) -> Profile:
        return self._profile(Split(tp=split.tp, ep=split.ep), False)

    def update_seconds(self, split: Split) -> float:
        """For each trained element."""
        profile = self.base(split)
        return self._work(profile, None, OPTIMIZER, 1)[2] / profile.trained

    def _make_timer(self, profile: Profile, scale: float) -> KernelTimer:
        ledger = profile.ledger
        splits: Any = dict.fromkeys((FORWARD, BACKWARD), 1 / scale)
        return KernelTimer(
            peaks=Peaks(ledger.rows, self._device), eager=not ledger.is_tuned, splits=splits, trainers=self._devices
        )

    @staticmethod
    def _weights_whole(profile: Profile, kernel: Kernel, scale: float, expert_share: float) -> Kernel:
        """The timer scales all its bytes with the tokens, and those of weights must stay."""
        if kernel not in profile.constant_traffic:
            return kernel
        nbytes, are_experts = profile.constant_traffic[kernel]
        more = round(nbytes * ((expert_share if are_experts else 1) / scale - 1))
        return replace(kernel, cost=replace(kernel.cost, bytes_read=kernel.cost.bytes_read + more))

    def _block_work(
        self, profile: Profile, name: str | None, phase: str, scale: float, expert_share: float = 1
    ) -> Work:
        """With `scale` times the tokens, and that share of the experts."""
        kernels = profile.blocks[name].kernels if name else profile.update
        timer = self._timer(profile, scale)
        own = [kernel for kernel in kernels if kernel.phase == phase and kernel.kind != "collective"]
        timed = {kernel: self._with_weights(profile, kernel, scale, expert_share) for kernel in own}
        seconds = timer.seconds(timed.values())
        each = {kernel: seconds[timed[kernel]] for kernel in own}

        def total(is_counted: Callable[[Kernel], bool]) -> float:
            return sum(seconds * kernels[kernel] for kernel, seconds in each.items() if is_counted(kernel))

        host = {
            kernel: timer.host_seconds(kernel) * calls for kernel, calls in kernels.items() if kernel.phase == phase
        }
        return Work(
            products=total(lambda kernel: kernel.is_product and bool(name)),
            attention=total(lambda kernel: kernel.is_product and kernel.kind == "attention"),
            other=total(lambda kernel: not (kernel.is_product and name)),
            host=sum(host.values()),
            host_for_messages=sum(seconds for kernel, seconds in host.items() if kernel.kind == "collective"),
        )

    def _loads(self, split: Split, batch_size: int, recompute: bool | str, fuses_loss: bool) -> dict[str, Load]:
        """`split` has no pipeline."""
        base = self.base(split)
        scale = batch_size / base.ledger.setup.batch_size / split.cp
        loads = {name: self._load(split, name, scale, name not in (ENTRY, EXIT) and recompute) for name in base.blocks}
        if fuses_loss:
            fused, plain = self._profile(Split(), True), self.base(Split())
            passes = [self._work(each, EXIT, phase, scale) for each in (fused, plain) for phase in (FORWARD, BACKWARD)]
            seconds = [max(work.products + work.other, work.host) for work in passes]
            slowdown, block, load = sum(seconds[:2]) / sum(seconds[2:]), fused.blocks[EXIT], loads[EXIT]
            loads[EXIT] = load._replace(
                forward=load.forward * slowdown,
                backward=load.backward * slowdown,
                kept=(block.kept * scale + block.constant) / split.tp,
                working=block.working * min(scale, 1) / split.tp,
            )
        return loads

    def _load(self, split: Split, name: str, scale: float, recompute: bool | str) -> Load:
        base = self.base(split)
        block, parallel = base.blocks[name], base.ledger.setup.parallel
        expert_share = (parallel.ep if parallel else 1) / split.ep
        forward, backward = (
            self._skipping_masked(self._work(base, name, phase, scale, expert_share), split, name, phase)
            for phase in (FORWARD, BACKWARD)
        )
        waits = {phase: self._waiting(block.messages[phase], split, scale) for phase in (FORWARD, BACKWARD)}
        context = {FORWARD: self._context(split, name, FORWARD, scale, forward)}
        context[BACKWARD] = self._context(split, name, BACKWARD, scale, backward)
        everything = (
            forward.products * block.redone_products + waits[FORWARD] * block.redone_messages + context[FORWARD]
        )
        selected = waits[FORWARD] * block.redone_gathers + context[FORWARD] * (split.cp_exchange != "ring")
        redone = forward.other + (everything if recompute is True else selected) if recompute else 0
        kept = {False: block.kept, "selective": block.received + _results(block), True: block.received}[recompute]
        context_host = {phase: self._context_host(split, name, phase) for phase in (FORWARD, BACKWARD)}
        forward_host = forward.host + context_host[FORWARD]
        spared_host = forward.host_for_messages * (
            1 - (block.redone_messages if recompute is True else block.redone_gathers)
        )
        backward_host = backward.host + context_host[BACKWARD] + (forward_host - spared_host if recompute else 0)
        return Load(
            forward=max(forward.products + forward.other + waits[FORWARD] + context[FORWARD], forward_host),
            backward=max(
                backward.products + backward.other + waits[BACKWARD] + context[BACKWARD] + redone, backward_host
            ),
            kept=kept * scale,
            kept_casts=0 if recompute else block.constant,
            working=(block.working + (block.kept if recompute else 0)) * scale,
            buffers=block.buffers,
            received=block.received * scale,
            dense=block.dense,
            tied=block.tied,
            experts=block.experts.times(expert_share),
            largest_gradient=block.largest_gradient * (expert_share if block.experts.numel else 1),
        )

    def _skipping_masked(self, work: Work, split: Split, name: str, phase: str) -> Work:
        """Under `cp`, fused attention skips the masked pairs that it computes without."""
        if split.cp == 1 or not work.attention:
            return work
        kernels = self.base(split).blocks[name].kernels
        fused = [each for each in kernels if each.phase == phase and isinstance(each.geometry, Heads)]
        cost = Cost.total(kernel.cost for kernel in fused)
        skipped = work.attention * cost.masked_run_flops / max(cost.hardware_flops, 1)
        return work._replace(products=work.products - skipped, attention=work.attention - skipped)

    def _waiting(self, messages: Counter[Transfer], split: Split, scale: float) -> float:
        """Nothing runs beside the collectives of `tp` and `ep`."""
        seconds = 0.0
        for (name, nbytes, axis), calls in messages.items():
            own = axis._replace(size=split.ep) if axis.strategy is Strategy.EXPERT else axis
            seconds += calls * self.seconds(Transfer(name, round(nbytes * scale), own))
        return seconds

    def _context_host(self, split: Split, name: str, phase: str) -> float:
        """The seconds that launches take for `cp`."""
        if split.cp == 1:
            return 0
        profiles = self._profile(Split(cp=PROFILED_CP, cp_exchange=split.cp_exchange), False), self.base(Split())
        shared, alone = (self._work(profile, name, phase, 1).host for profile in profiles)
        return (shared - alone) * (split.cp - 1 if split.cp_exchange == "ring" else 1)

    def _context(self, split: Split, name: str, phase: str, scale: float, work: Work) -> float:
        """What `cp` adds: its own kernels, and the messages that attention does not hide."""
        if split.cp == 1:
            return 0
        profile = self._profile(Split(cp=PROFILED_CP, cp_exchange=split.cp_exchange), False)
        block_size = scale * PROFILED_CP / split.tp  # beside that of the profile
        own = self._work(profile, name, phase, block_size)
        added = max(own.other - self._work(self.base(Split()), name, phase, scale / split.tp).other, 0)
        sending = sum(
            calls
            * self.seconds(Transfer(kind, round(nbytes * block_size), axis._replace(size=split.cp, stride=split.tp)))
            for (kind, nbytes, axis), calls in profile.blocks[name].messages[phase].items()
        )
        if split.cp_exchange != "ring":
            return added + sending
        # In backward, gradients take one step more than keys and values.
        steps = split.cp - 1 if phase == FORWARD else (3 * split.cp - 1) / 5
        return added * (split.cp - 1) + max(sending * steps - work.attention * (1 - 1 / split.cp), 0)


def _results(block: Block) -> float:
    """The bytes that its products write in forward. Of one whose sum `tp` scatters, only a rank's part."""
    products = (each for each in block.kernels.items() if each[0].phase == FORWARD and each[0].is_product)
    sums = (each for each in block.messages[FORWARD].items() if each[0].name == "reduce_scatter")
    scattered = sum(transfer.nbytes * (1 - 1 / transfer.axis.size) * calls for transfer, calls in sums)
    return sum(kernel.cost.bytes_written * calls for kernel, calls in products) - scattered
