"""A case as a real step, with random weights and tokens."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from benchmarks.gpu.cases import Case
from benchmarks.gpu.lone_rank import DEVICE, laid_out
from tracer.libraries.inputs import default_inputs
from tracer.libraries.resolve import resolve

aten = torch.ops.aten
PRODUCTS = [
    aten.mm.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
]
Step = Callable[[], None]


def real_step(case: Case) -> tuple[nn.Module, Step]:
    options = case.options
    model: Any = resolve(case.model, dtype=options["dtype"], overrides=case.overrides).build()
    forward_context: Callable[[], AbstractContextManager[Any]] = nullcontext
    passes_context: Callable[[], AbstractContextManager[Any]] = nullcontext
    seq_len = case.seq_len
    if parallel := options.get("parallel"):
        forward_context, passes_context = laid_out(model, parallel)
        seq_len //= parallel.cp
    else:
        with torch.device(DEVICE):
            model = type(model)._from_config(model.config, dtype=model.dtype)
    inputs = _inputs(model, seq_len, case.batch_size, options["mode"])
    if options["mode"] != "train":
        return model, _inference(model.eval(), inputs, options["mode"])

    _recompute(model.train(), options.get("recompute", False))
    run = _compiled(model, case.compiled)
    by_mesh = defaultdict(list)  # one call of a fused optimizer takes DTensors of one mesh
    for weight in model.parameters():
        by_mesh[getattr(weight, "device_mesh", None)].append(weight)
    optimizer = options["optimizer"]([{"params": weights} for weights in by_mesh.values()])

    def train() -> None:
        for _ in range(options.get("grad_accum", 1)):
            with passes_context():
                with torch.autocast(DEVICE, torch.bfloat16, "autocast" in options), forward_context():
                    loss = run(**inputs).loss
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, train


def _inputs(model: Any, seq_len: int | None, batch_size: int, mode: str) -> dict[str, Any]:
    inputs = {}
    for name, x in default_inputs(model, seq_len, batch_size, mode, model.dtype).kwargs.items():
        inputs[name] = torch.randn_like(x, device=DEVICE) if x.is_meta else x.contiguous().to(DEVICE)
    if "input_ids" in inputs:  # varied, so that a router spreads them; and all in the first rank's part of the table
        inputs["input_ids"].random_(1000, 15000)
    if mode == "train" and hasattr(model.config, "use_cache"):
        inputs["use_cache"] = False
    return inputs


def _inference(model: Any, inputs: dict[str, Any], mode: str) -> Step:
    if mode == "forward":
        return torch.no_grad()(lambda: model(**inputs))
    ids = inputs["input_ids"]
    with torch.no_grad():
        cache = model.model(ids[:, :-1]).cache

    @torch.no_grad()
    def decode() -> None:
        model(ids[:, -1:], cache=cache)
        cache.crop(-1)

    return decode


def _recompute(model: Any, recompute: bool | str) -> None:
    selective = {"context_fn": partial(create_selective_checkpoint_contexts, PRODUCTS)}
    if recompute:
        model.activation_checkpointing_enable({"use_reentrant": False, **(selective if recompute is not True else {})})


def _compiled(model: Any, what: str | None) -> Any:
    if what == "blocks":  # as torchtitan does
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True  # or they would run eagerly
        for module in (*model.base_model.layers, model.base_model.norm):
            module.forward = torch.compile(module.forward)
        model.loss_function = torch.compile(model.loss_function)
    return torch.compile(model) if what == "whole" else model
