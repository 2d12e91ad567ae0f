"""A trace on a device: its bounds, its predicted time, whether it fits, and what a measured time means."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from math import inf
from statistics import fmean
from typing import NamedTuple

from tracer.analysis.launches import KernelPart, Row
from tracer.analysis.ledger import Ledger
from tracer.errors import TraceError
from tracer.graph.kernels import Kernel
from tracer.hardware import capacity
from tracer.hardware.devices import Device, find_device
from tracer.hardware.estimate.assumptions import network_assumption, time_assumptions, uses_network
from tracer.hardware.estimate.budget import Budget, check_reachable, run_budget
from tracer.hardware.estimate.ranks import time_ranks, within_pipeline
from tracer.hardware.formats import as_run_on
from tracer.hardware.kernel_times import KernelTimer, Peaks
from tracer.hardware.pipeline_time import PipelineTime
from tracer.hardware.timeline import Schedule, schedule
from tracer.hardware.utilisation import Reading, verdict
from tracer.hardware.windows import masked_flops_in_windows
from tracer.limits import MAX_DEVICES, checked_count, checked_positive

CONVENTIONS = {"causal": False, "megatron": False, "palm": True}  # whether masked pairs count as the model's FLOPs


class Timing(NamedTuple):
    """A group of kernels on one device."""

    flops: int  # all that they run
    bytes: int
    seconds: float
    bound: str  # the higher roof: "compute" or "memory"; for collectives, "network"

    @property
    def intensity(self) -> float:
        """FLOPs per byte."""
        return self.flops / self.bytes if self.bytes else 0.0


class Estimate:
    """One step of a trace on `devices` devices. Times are estimates; the counts behind them are exact."""

    def __init__(self, ledger: Ledger, device: str | Device, devices: int | None = None, tuned: bool = False) -> None:
        parallel = ledger.setup.parallel
        traced = parallel.devices if parallel else 1
        self.device = find_device(device)
        self.devices = traced if devices is None else checked_count("devices", devices, MAX_DEVICES)
        if not isinstance(tuned, bool):
            raise TraceError(f"tuned must be True or False, not {tuned!r}.")
        self.ledger = ledger = ledger.tuned if tuned else ledger
        self.tuned = tuned = ledger.is_tuned
        if traced > 1 and self.devices != traced:
            raise TraceError(
                f"This trace is of one of {traced:,} devices, so it cannot be timed on {self.devices:,}. "
                "Leave `devices` out, or trace again with another `parallel`."
            )
        training = ledger.setup.mode == "train"
        self._ideal_split = self.devices // traced
        self._split = 1 if training else self._ideal_split  # devices that share the traced work
        self.replicas = (parallel.replicas if parallel else 1) * (self._ideal_split if training else 1)
        self._trainers = traced if training else 0  # devices that wait for each other's gradients
        self._runs = [as_run_on(stage, self.device) for stage in ledger.stages]
        self._run = self._runs[ledger.rank]
        self._peaks = Peaks([row for run in self._runs for row in run.rows], self.device.in_job(self.devices))
        splits = {"forward": self._split, "backward": self._split, "optimizer": self._ideal_split}
        self._timer = KernelTimer(peaks=self._peaks, eager=not tuned, splits=splits, trainers=self._trainers)

    def _mean(self, figure: Callable[[Ledger], float]) -> float:
        """Over the ranks of a pipeline, so that it is the whole job's figure for each device."""
        return sum(map(figure, self._runs)) / len(self._runs)

    def _mean_of_kernels(self, figure: Callable[[Kernel], float]) -> float:
        return self._mean(lambda run: sum(figure(kernel) * calls for _, kernel, calls in run.timed_rows))

    @cached_property
    def _model_flops(self) -> float:
        return self._mean(lambda run: run.model_flops)

    @property
    def timed_rows(self) -> list[Row]:
        """The kernels that run."""
        return self._run.timed_rows

    # The job

    @property
    def global_batch(self) -> int:
        """Sequences in one step of the whole job."""
        return self.ledger.setup.batch_size * self.ledger.setup.grad_accum * self.replicas

    @property
    def tokens(self) -> int:
        """Tokens in one step of the whole job."""
        return self.ledger.setup.tokens * self.replicas

    @property
    def samples(self) -> int:
        """Sequences, images, clips or graphs in one step of the whole job."""
        return self.ledger.setup.samples * self.replicas

    # The roofline

    @property
    def peak(self) -> float:
        """One device's FLOP/s in the dtype of most of the products."""
        return self.device.peak(next(iter(self._peaks.major), self._peaks.fallback))

    @property
    def ridge(self) -> float:
        """The FLOPs per byte above which arithmetic binds."""
        return self.peak / self.device.bandwidth

    @property
    def intensity(self) -> float:
        """The step's FLOPs per byte that no fusion avoids."""
        return self._mean(lambda run: run.total.flops) / self._min_bytes if self._min_bytes else 0.0

    @cached_property
    def _min_bytes(self) -> float:
        """Of one replica. Replicas that share the optimizer's state share its traffic too."""
        min_bytes = fmean(stage.footprint.min_bytes for stage in self.ledger.stages)
        update = self._mean(lambda run: sum(row.cost.bytes for row in run.rows if row.kernel.phase == "optimizer"))
        return min_bytes - min(update, min_bytes) * (1 - 1 / self._ideal_split)

    @cached_property
    def compute_seconds(self) -> float:
        """The model's FLOPs, each at the peak of its dtype."""

        def seconds(kernel: Kernel) -> float:
            split = self._timer.split(kernel) if kernel.is_product else self._split
            return kernel.cost.flops / self._peaks.of(kernel) / split

        return self._mean(lambda run: sum(seconds(kernel) * calls for _, kernel, calls in run.rows))

    @cached_property
    def _executed_seconds(self) -> float:
        """All that the kernels run, each at the peak of its dtype."""
        return self._mean_of_kernels(
            lambda kernel: kernel.cost.hardware_flops / self._peaks.of(kernel) / self._timer.split(kernel)
        )

    @property
    def memory_seconds(self) -> float:
        """`min_bytes` at full bandwidth."""
        return self._min_bytes / self.device.bandwidth / self._split

    @property
    def bound(self) -> str:
        return "compute" if self.compute_seconds >= self.memory_seconds else "memory"

    # The prediction

    @cached_property
    def schedule(self) -> Schedule:
        """The predicted step, in kernels, waits for launches, communication and the pipeline's bubble."""
        step = _in_turn(*self._stretches) if self.ledger.setup.generation else self._schedules[self.ledger.rank]
        if self.pipeline:
            step = within_pipeline(step, self.timed_rows, self.pipeline)
        parts = {row.kernel for row in self.timed_rows if isinstance(row.kernel, KernelPart)}
        shares = {part: step.each.get(part.whole, 0.0) * part.share for part in parts}
        return replace(step, each=step.each | shares)

    @cached_property
    def _schedules(self) -> list[Schedule]:
        """Of each pipeline rank, as if it never waited for another."""
        return [schedule(run.launches, self._timer) for run in self._runs]

    @cached_property
    def pipeline(self) -> PipelineTime | None:
        """When each rank of a pipeline works on what."""
        pipeline = self.ledger.setup.pipeline
        return time_ranks(pipeline, self._runs, self._schedules) if pipeline else None

    @property
    def bubble(self) -> float:
        """The share of the step in which a pipeline rank waits for the work of others, on average over the ranks."""
        return self.pipeline.bubble if self.pipeline else 0.0

    @property
    def seconds(self) -> float:
        return self.pipeline.seconds if self.pipeline else self.schedule.seconds

    @property
    def communication_seconds(self) -> float:
        """For which computation waits."""
        return self.schedule.communication_seconds

    @property
    def tokens_per_second(self) -> float:
        """Of the whole job. Of a recorded generation, the output tokens."""
        generation = self.ledger.setup.generation
        tokens = generation.output_tokens * self.replicas if generation else self.tokens
        return tokens / self.seconds if self.seconds else inf

    @property
    def samples_per_second(self) -> float:
        """Of the whole job."""
        return self.samples / self.seconds if self.seconds else inf

    @property
    def time_to_first_token(self) -> float:
        """Seconds to read the prompts. A forward trace also spends time on logits for every position."""
        if generation := self.ledger.setup.generation:
            return self._stretches[0].seconds / generation.prompts
        if self.ledger.setup.mode != "forward":
            self._require("prefill", "The time to the first token")
        return self.seconds

    @property
    def time_per_output_token(self) -> float:
        """Seconds between two tokens of one sequence in decode, if all the new tokens of a step are accepted."""
        if generation := self.ledger.setup.generation:
            return self._stretches[1].seconds / generation.decoded
        self._require("decode", "The time per output token")
        return self.seconds / self.ledger.setup.queries

    @cached_property
    def _stretches(self) -> list[Schedule]:
        """A generation's prefill, and its decode steps. The host waits for the first token, so it cannot run ahead."""
        return [schedule([stretch], self._timer) for stretch in self._run.launches]

    def by(self, key: str) -> dict[str, Timing]:
        """Kernel time under "op", "kind", "module", "layer" or "phase". The rest of `seconds` is waits for launches."""
        label = self.ledger.label(key)
        groups: dict[str, list[Row]] = defaultdict(list)
        for row in self.timed_rows:
            groups[label(row)].append(row)
        return {name: self.timing(rows) for name, rows in self.ledger.in_eager_order(key, groups).items()}

    def timing(self, rows: list[Row]) -> Timing:
        """Of some of `timed_rows`."""
        flops, nbytes, compute_seconds = 0, 0, 0.0
        for _, kernel, calls in rows:
            split = self._timer.split(kernel)
            flops += kernel.cost.hardware_flops * calls // split
            nbytes += kernel.cost.bytes * calls // split
            compute_seconds += kernel.cost.hardware_flops * calls / split / self._peaks.of(kernel)
        if all(row.kernel.kind == "collective" for row in rows):
            bound = "network"
        else:
            bound = "compute" if compute_seconds > nbytes / self.device.bandwidth else "memory"
        return Timing(flops=flops, bytes=nbytes, seconds=sum(map(self.schedule.seconds_of, rows)), bound=bound)

    # Memory

    @property
    def bytes_per_device(self) -> int:
        """The peak of tensor memory on one device."""
        return capacity.bytes_per_device(self.ledger, self._ideal_split)

    @property
    def fits(self) -> bool:
        return self.bytes_per_device <= self.device.memory

    @property
    def is_tight(self) -> bool:
        """Whether it is a training step that fits only if the allocator wastes little."""
        return self.ledger.setup.mode == "train" and self.device.is_tight(self.bytes_per_device)

    @property
    def largest_batch(self) -> int | None:
        """The largest `batch_size` that fits at this length; None if any would. It may trace the step again."""
        return self._batch_limit.size

    @property
    def largest_batch_is_bound(self) -> bool:
        """Whether `largest_batch` is only a bound: a lower one if the traced batch fits, otherwise an upper one."""
        return self._batch_limit.is_bound

    @cached_property
    def _batch_limit(self) -> capacity.BatchLimit:
        return capacity.confirmed_limit(self.ledger, self._ideal_split, self.device.memory)

    # Utilisation, from a measured step time

    def mfu(self, seconds: float, *, convention: str = "causal", peak: object = None) -> float:
        """Model FLOPs per second over the dense peak: the 16-bit one, or that of the dtype `peak`.

        The optimizer's work is left out. The "causal" convention (Megatron's) leaves masked pairs out of attention;
        "palm" counts those within a sliding window's width, and all of them where there is no window.
        """
        return self._share_of_peak((self._model_flops + self._masked_flops(convention)) / self._split, seconds, peak)

    def hfu(self, seconds: float, *, convention: str = "causal", peak: object = None) -> float:
        """As `mfu`, of all that the kernels run, the optimizer's too."""
        executed = self._mean_of_kernels(lambda kernel: kernel.cost.hardware_flops / self._timer.split(kernel))
        masked = self._masked_flops(convention)
        skipped = max(masked - self._mean_of_kernels(lambda kernel: kernel.cost.masked_run_flops), 0)
        return self._share_of_peak(executed + skipped / self._split, seconds, peak)

    def _masked_flops(self, convention: str) -> float:
        return self._mean(masked_flops_in_windows) if _counts_masked(convention) else 0

    def mbu(self, seconds: float) -> float:
        """`min_bytes` per second over the bandwidth."""
        return self.memory_seconds / _checked_seconds(seconds)

    def reading(self, seconds: float) -> Reading:
        """Every utilisation of a measured step, and what they mean."""
        mfu, mbu = self.mfu(seconds), self.mbu(seconds)
        palm_mfu = self.mfu(seconds, convention="palm")
        moved = self._mean_of_kernels(lambda kernel: kernel.cost.bytes / self._timer.split(kernel))
        return Reading(
            seconds=seconds,
            mfu=mfu,
            palm_mfu=palm_mfu,
            hfu=self.hfu(seconds),
            mbu=mbu,
            verdict=verdict(
                compute=self.compute_seconds / seconds,
                executed=self._executed_seconds / seconds,
                memory=mbu,
                traffic=moved / self.device.bandwidth / seconds,
            ),
        )

    def _share_of_peak(self, flops: float, seconds: float, dtype: object) -> float:
        return flops / self.device.peak(dtype) / _checked_seconds(seconds)

    # A whole run

    def budget(self, tokens: float, mfu: float | None = None) -> Budget:
        """Training on `tokens` tokens, at the given MFU or else at the predicted speed."""
        return self._budget_at(tokens, mfu, must_reach=True)

    def _budget_at(self, tokens: float, mfu: float | None, *, must_reach: bool) -> Budget:
        self._require("train", "A training time")
        tokens = checked_positive("tokens", tokens, "a count, such as 2e12")
        step_flops = self._model_flops * self.devices
        if not step_flops:
            raise TraceError("This step has no FLOPs, so it has no training time. Check what was traced.")
        if mfu is None:
            mfu = self.mfu(self.seconds)
        elif must_reach:
            most = self.mfu(max(self._executed_seconds, self.memory_seconds))
            is_memory_bound = self.memory_seconds > self._executed_seconds
            check_reachable(mfu, most=most, is_memory_bound=is_memory_bound, peak=self.peak, device=self.device)
        return run_budget(
            tokens=tokens,
            flops=step_flops * tokens / self.tokens,
            by_rule=self.ledger.audit["rule"] * self.replicas / step_flops,
            mfu=mfu,
            device=self.device,
            devices=self.devices,
        )

    def training_time(self, tokens: float, mfu: float | None = None) -> float:
        """The seconds of `budget(tokens, mfu)`."""
        return self.budget(tokens, mfu).seconds

    def _require(self, mode: str, figure: str) -> None:
        if self.ledger.setup.mode != mode:
            raise TraceError(f"{figure} needs a {mode} trace, not a {self.ledger.setup.mode} one. Use mode={mode!r}.")

    @property
    def assumptions(self) -> list[str]:
        """Sentences for whatever the times rest on that was neither traced nor measured."""
        rows = [row for run in self._runs for row in run.timed_rows]
        said = time_assumptions(self.ledger, rows, self._timer, ideal_split=self._ideal_split)
        return [*said, self._network_assumption] if uses_network(rows, self.device) else said

    @cached_property
    def _network_assumption(self) -> str:
        return network_assumption(self._peaks.device, self.seconds, lambda other: Estimate(self.ledger, other).seconds)


def _in_turn(first: Schedule, second: Schedule) -> Schedule:
    return Schedule(
        each=first.each | second.each,
        kernel_seconds=first.kernel_seconds + second.kernel_seconds,
        launch_seconds=first.launch_seconds + second.launch_seconds,
        exposed={key: first.exposed.get(key, 0) + second.exposed.get(key, 0) for key in first.exposed | second.exposed},
    )


def _counts_masked(convention: str) -> bool:
    if not isinstance(convention, str) or convention not in CONVENTIONS:
        raise TraceError(f"convention is {convention!r}. Use 'causal' (masked pairs left out) or 'palm' (counted).")
    return CONVENTIONS[convention]


def _checked_seconds(seconds: float) -> float:
    return checked_positive("seconds", seconds, "the measured time of one step, such as 0.85")
