"""`trace`: from a model to its figures."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tracer import limits
from tracer.analysis.accounts import draw_up
from tracer.analysis.graph import make_graph
from tracer.analysis.ledger import Setup
from tracer.analysis.pricing import kind_of
from tracer.analysis.step import PricedStep
from tracer.capture.caches import failed_in_cache
from tracer.capture.environment import undisturbed
from tracer.capture.layout import Parallel
from tracer.capture.recorder import Recorder
from tracer.capture.run import Run
from tracer.capture.steps import Built, Capture, Step, build
from tracer.capture.training import OptimizerChoice, optimizer_factory
from tracer.costs.custom import CUSTOM_RULES
from tracer.describe import describe_inputs, may_have_window, weights_dtype
from tracer.errors import TraceError, near_names
from tracer.progress import progress
from tracer.result import Trace
from tracer.sources.inputs import Inputs, default_inputs, given_inputs
from tracer.sources.quiet import quiet
from tracer.sources.resolve import Source, parse_dtype, resolve

MODES = ("forward", "decode", "train")


@dataclass(frozen=True)
class Prepared:
    """A model that is built once and can be traced many times."""

    source: Source
    built: Built
    stored_bytes: Mapping[str, int]

    @property
    def module(self) -> nn.Module:
        return self.built.module


def prepare(
    model: Any,
    *,
    dtype: str | torch.dtype | None = None,
    overrides: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Prepared:
    if isinstance(model, Prepared):
        return model
    source = resolve(model, dtype=dtype, overrides=overrides, trust_remote_code=trust_remote_code)
    if isinstance(model, nn.Module | torch.export.ExportedProgram):
        built = Built(source.build())
    else:
        with undisturbed():
            built = build(source.build, kind_of)
    return Prepared(source, built, source.quantization.stored_bytes(built.module) if source.quantization else {})


def trace(
    model: Any,
    seq_len: int | None = None,
    *,
    batch_size: int = 1,
    mode: str = "forward",
    inputs: Any = None,
    dtype: str | torch.dtype | None = None,
    autocast: str | torch.dtype | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    recompute: bool = False,
    optimizer: OptimizerChoice = "adamw",
    grad_accum: int = 1,
    parallel: Parallel | None = None,
    overrides: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Trace:
    """What one step of `model` costs, found with no weights and no GPU. The model is left as it was.

    >>> t = trace("llama-3.3-70b", 4096)
    >>> t.matmul_flops
    591353645891584

    `model` is a module, an exported program, a transformers config, a path to one, a hub id or a preset name.
    `mode` is "forward", "decode" (one token against a context of `seq_len`) or "train". `inputs` replaces the default
    inputs. `dtype` is how weights are stored, and `autocast` the compute dtype over them. `loss`, `recompute`,
    `optimizer` and `grad_accum` shape a training step. `overrides` changes fields of a config.
    """
    if seq_len is not None:
        seq_len = limits.checked_count("seq_len", seq_len, limits.MAX_SEQ_LEN)
    batch_size = limits.checked_count("batch_size", batch_size, limits.MAX_BATCH_SIZE)
    grad_accum = limits.checked_count("grad_accum", grad_accum, limits.MAX_GRAD_ACCUM)
    _check_mode(mode, loss=loss is not None, recompute=recompute, grad_accum=grad_accum > 1)
    if loss is not None and not callable(loss):
        raise TraceError(f"loss is {loss!r:.40}. Pass a function of the model's output, such as lambda y: y.mean().")
    if parallel is not None and not isinstance(parallel, Parallel):
        raise TraceError(f"parallel is {parallel!r:.40}. Pass a layout, such as tracer.Parallel(fsdp=8).")
    options = Step(
        mode=mode,
        args=(),
        kwargs={},
        inputs_given=inputs is not None,
        autocast=_autocast_dtype(autocast),
        loss=loss,
        recompute=recompute,
        optimizer=optimizer_factory(optimizer),
        grad_accum=grad_accum,
        parallel=parallel if parallel and parallel.devices > 1 else None,
    )
    with progress("Tracing"):
        prepared = prepare(model, dtype=dtype, overrides=overrides, trust_remote_code=trust_remote_code)
        return _trace(prepared, options, batch_size, inputs, seq_len)


def _check_mode(mode: str, **training_options: bool) -> None:
    if mode not in MODES:
        raise TraceError(f"There is no mode {mode!r}.{near_names(str(mode), MODES)} Use one of: {', '.join(MODES)}.")
    for name, is_set in training_options.items():
        if is_set and mode != "train":
            raise TraceError(f"{name} applies to a training step only. Add mode='train', or leave {name} out.")


def _autocast_dtype(autocast: str | torch.dtype | None) -> torch.dtype | None:
    dtype = None if autocast is None else parse_dtype(autocast)
    if dtype not in (None, torch.bfloat16, torch.float16):
        raise TraceError(f"autocast computes in bfloat16 or float16, not {autocast}. Use dtype= for the weights.")
    return dtype


def _trace(prepared: Prepared, options: Step, batch_size: int, inputs: Any, seq_len: int | None) -> Trace:
    source, module = prepared.source, prepared.module
    with undisturbed(), quiet():
        dtype = source.dtype or weights_dtype(module)
        if inputs is None:
            fed = default_inputs(module, seq_len, batch_size, options.mode, dtype)
        else:
            fed = given_inputs(inputs, module)
        step = replace(
            options, args=fed.args, kwargs=fed.kwargs, dtype=source.dtype, stored_bytes=prepared.stored_bytes
        )
        capture, run = _capture_fed(prepared, step, fed)
        if inputs is not None:
            batch_size, length = _size_of_given(fed, run, options.mode, batch_size, seq_len)
        else:
            batch_size, length = fed.batch_size or batch_size, fed.seq_len or 1
        stored = str(dtype).removeprefix("torch.")
        setup = Setup(
            name=source.name,
            mode=step.mode,
            seq_len=length,
            batch_size=batch_size,
            grad_accum=step.grad_accum,
            tokens=batch_size * (1 if step.mode == "decode" else length) * step.grad_accum,
            dtype=f"{stored} + {source.quantization.name}" if source.quantization else stored,
            autocast=None if step.autocast is None else str(step.autocast).removeprefix("torch."),
            inputs=describe_inputs(run.inputs),
            loss=capture.loss,
            optimizer=capture.optimizer,
            recompute=step.recompute,
            parallel=capture.parallel,
        )
        priced = PricedStep(run, setup)
        ledger = draw_up(priced, [*source.notes, *fed.notes], has_window=may_have_window(module))
    can_retrace = inputs is None and fed.seq_len is not None
    retrace = partial(_trace, prepared, options, batch_size, None) if can_retrace else None
    return Trace(ledger, partial(make_graph, priced), retrace)


def _capture(prepared: Prepared, step: Step) -> tuple[Capture, Run]:
    capture = Capture(prepared.built, step, Recorder(kind_of), CUSTOM_RULES.values())
    return capture, capture.run()


def _capture_fed(prepared: Prepared, step: Step, fed: Inputs) -> tuple[Capture, Run]:
    """Default inputs are amended where the first run shows that they do not give a whole forward pass."""
    try:
        capture, run = _capture(prepared, step)
    except TraceError as error:
        if step.inputs_given or step.mode != "forward" or not failed_in_cache(error):
            raise
        capture, run = _capture(prepared, replace(step, kwargs=step.kwargs | {"use_cache": False}))
        run.assumptions.append("The model's own cache fails with this config, so it ran with use_cache=False.")
    if step.mode == "forward" and fed.optional_labels and _covers_one_position(run, fed):
        return _capture(prepared, replace(step, kwargs=step.kwargs | fed.optional_labels))
    return capture, run


def _covers_one_position(run: Run, fed: Inputs) -> bool:
    """Whether the model, given no targets, has applied its head to the last position alone."""
    return bool(run.outputs) and fed.seq_len != 1 and run.outputs[0].spec.shape[1:-1] in ((), (1,))


def _context(run: Run, seq_len: int | None) -> int:
    """The context of a decode step with the user's own cache."""
    fused = (op.call["key"].shape[-2] for op in run.ops if "key" in op.call.arguments)
    written_out = (op.call.out.shape[-1] for op in run.ops if op.call.name == "_softmax" and len(op.call.out.shape) > 2)
    keys = max(fused, default=0) or max(written_out, default=0)
    if seq_len and keys == 1 < seq_len:
        raise TraceError(
            f"seq_len is {seq_len:,}, but with these inputs= the new token attends to itself alone. Pass the cache "
            "too; or leave inputs= out, and a transformers model fills its own."
        )
    if seq_len and 0 < keys < seq_len:
        run.assumptions.append(
            f"The given cache has {keys:,} keys for a context of {seq_len:,}: it is taken as a window."
        )
    return seq_len or keys or 1


def _size_of_given(fed: Inputs, run: Run, mode: str, batch_size: int, seq_len: int | None) -> tuple[int, int]:
    """The batch size and length that the user's own inputs stand for."""
    sequences = fed.batch_size or batch_size
    if batch_size not in (1, sequences) and seq_len in (None, fed.seq_len):
        raise TraceError(f"batch_size is {batch_size:,}, but inputs= holds a batch of {sequences:,}. Leave it out.")
    if mode == "decode":
        if (fed.seq_len or 1) > 1:
            raise TraceError(
                f"A decode step takes one token per sequence, but inputs= has {fed.seq_len:,}. Pass the new token "
                "alone with the cache, or use mode='forward'."
            )
        return sequences, _context(run, seq_len)
    if seq_len is None or seq_len == fed.seq_len:
        return sequences, fed.seq_len or 1
    rows = sequences * (fed.seq_len or 1)
    if (fed.seq_len or 1) > 1 and seq_len not in (sequences, rows):
        raise TraceError(f"seq_len is {seq_len:,}, but inputs= holds {fed.seq_len:,} tokens a sequence. Leave it out.")
    return (rows // seq_len if rows % seq_len == 0 else sequences), seq_len
