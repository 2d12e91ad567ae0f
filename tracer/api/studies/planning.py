"""`plan`: the ways to train a model on a cluster, fastest first."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tracer import limits
from tracer.analysis.ledger import Ledger
from tracer.api.prepared import prepare
from tracer.api.tracing import trace
from tracer.capture.isolation.interrupts import InterruptGuard
from tracer.capture.recipes.optimizers import OptimizerChoice
from tracer.errors import TraceError, near_names
from tracer.graph.recipe import OPTIONS, Recipe
from tracer.hardware.devices import Device, find_device
from tracer.hardware.estimate.attention import DENSE_MASK
from tracer.interpreter.collector import collecting_rarely
from tracer.progress import progress
from tracer.studies.planning.result import MAX_LAYOUTS, Layout, Plan
from tracer.studies.planning.search import Search, even_jobs, fewest_devices
from tracer.studies.planning.trials import Trials

RECOMPUTES = (False, "selective", True)
_OTHER_LEVERS = {"offload": "offloading", "matmul_dtype": "8-bit products"}
_WRITTEN_ATTENTION = (
    "The model writes attention out, so these rows store and read every score. A fused kernel needs less memory "
    "and time: for a transformers model, try --set attn_implementation=flex_attention."
)


def plan(
    model: Any,
    seq_len: int | None = None,
    *,
    global_batch: int,
    device: str | Device,
    devices: int | None = None,
    top: int = 10,
    tuned: bool = False,
    inputs: Callable[[int], Any] | None = None,
    resolution: int | tuple[int, int] | None = None,
    frames: int | None = None,
    images: int | None = None,
    dtype: str | torch.dtype | None = None,
    autocast: str | torch.dtype | None = None,
    loss: Callable[[Any], Tensor] | str | None = None,
    optimizer: OptimizerChoice = "adamw",
    overrides: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
    **recipe: Any,
) -> Plan:
    """The `top` fastest layouts that fit on `devices` devices, by default on the fewest that hold the step.

    >>> plan("gpt2", 1024, global_batch=8, device="h100", top=1).devices
    1

    `global_batch` counts the sequences in one optimizer step. `inputs` is a function from a micro-batch size to the
    inputs of that size. The other options are those of `trace` and of `Trace.on`; `recompute` and the fused
    loss are chosen by the plan, unless `recompute` or `loss` is given.
    """
    device = find_device(device)
    global_batch = limits.checked_count("global_batch", global_batch, limits.MAX_BATCH_SIZE)
    top = limits.checked_count("top", top, MAX_LAYOUTS)
    if devices is not None:
        devices = limits.checked_count("devices", devices, limits.MAX_DEVICES)
    if inputs is not None and not callable(inputs):
        raise TraceError("A plan tries several micro-batches, so inputs= is a function: lambda n: torch.empty(n, 64).")
    if name := next((name for name in recipe if name not in OPTIONS), None):
        raise TraceError(f"plan has no option {name}.{near_names(name, OPTIONS)} It chooses the layout and the batch.")
    recompute = recipe.pop("recompute", None)
    recomputes = RECOMPUTES if recompute is None else (Recipe.checked("train", {"recompute": recompute}).recompute,)
    with InterruptGuard(), collecting_rarely(), progress("Planning", total=top) as bar:
        prepared = prepare(model, dtype=dtype, overrides=overrides, trust_remote_code=trust_remote_code)
        widened, notes, of_widening = {}, [], set[str]()
        if (stored := prepared.source.quantization) and dtype is None and not recipe.get("lora"):
            as_stored, prepared, widened = prepared, prepared.in_dtype("bfloat16"), {"dtype": "bfloat16"}
            of_widening = {*prepared.source.notes} - {*as_stored.source.notes}
            notes.append(
                f"The checkpoint is stored as {stored.name}, which cannot be trained, so the plan is for bfloat16."
            )
        given: dict[str, Any] = {"resolution": resolution, "frames": frames, "images": images}
        given |= {"autocast": autocast, "loss": loss, "optimizer": optimizer, **recipe}

        def step(**choice: Any) -> Ledger:
            return trace(prepared, seq_len, mode="train", **given | choice).ledger

        trials = Trials(prepared.module, step, inputs, device, tuned, optimizer)
        space = trials.space(global_batch, recomputes, may_fuse_loss=loss is None)
        fewest, left_out = (None, {}) if devices else fewest_devices(trials, space)
        devices, search, layouts, unranked = devices or fewest, None, [], None
        if devices:
            search = Search(trials, space, devices)
            layouts, left_out = search.fastest(top, bar.update), search.left_out()
            unranked = search.faster_unranked(layouts[0]) if layouts else None
        even = None
        if devices and not layouts:
            fewest, _ = fewest_devices(trials, space)
            even = even_jobs(trials, space, devices) if fewest and fewest < devices else None
            even = even if even and fewest and even.devices >= fewest else None
    if trials.alone.priced.patterns.attention.score_products:
        notes.append(_WRITTEN_ATTENTION)
    is_unsaid = all(layout.parallel.cp > 1 for layout in layouts)  # a row without cp has it as an assumption
    if is_unsaid and DENSE_MASK in trials.on_one_device.assumptions:
        notes.append(DENSE_MASK)
    unused = [words for name, words in _OTHER_LEVERS.items() if not recipe.get(name)]

    def with_dtype(layout: Layout) -> Layout:
        return replace(layout, options=layout.options | widened)

    return Plan(
        ledger=trials.alone,
        device=device,
        devices=devices,
        global_batch=global_batch,
        tuned=tuned,
        layouts=list(map(with_dtype, layouts)),
        unranked=unranked and with_dtype(unranked),
        devices_needed=fewest,
        even=even,
        left_out=left_out,
        untried=[*space.untried(), *unused],
        ranked=search.forecasts if search else 0,
        traced=search.traces if search else 0,
        notes=[*notes, *(note for note in trials.alone.notes if note not in of_widening)],
    )
