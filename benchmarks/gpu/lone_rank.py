"""Rank 0 of a large job, run alone on one GPU. Each collective is a local copy, as if all ranks held the same data.

FSDP2 and context parallelism are torch's own. `tp` and `ep` are applied as in a trace, which tests hold to gloo runs.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import set_rotate_method
from torch.testing._internal.distributed.fake_pg import FakeStore

from tracer import Parallel
from tracer.capture.parallel import layout
from tracer.capture.parallel.experts import apply

DEVICE = os.environ.get("BENCHMARK_DEVICE", "cuda")  # "cpu" tries the code out
Context = Callable[[], AbstractContextManager[Any]]


def laid_out(model: Any, parallel: Parallel) -> tuple[Context, Context]:
    """Shard a meta model and give it random weights. Returns the contexts of a forward pass and of both passes."""
    _join_fake_job(parallel.devices)
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(_in_turn(module.num_experts))
    layers = [f"model.layers.{place}" for place in range(len(model.model.layers))]
    with mock.patch.object(layout, "init_device_mesh", _mesh), mock.patch.object(apply, "init_device_mesh", _mesh):
        applied = layout.apply_layout(
            dict(model.named_modules()), layers, parallel, is_training=True, autocast=torch.bfloat16
        )
    _fill(model)
    ring = _mesh(DEVICE, (parallel.devices // parallel.cp, parallel.cp), mesh_dim_names=("others", "cp"))["cp"]
    # The context shards its buffers. The inputs here are a rank's already, so it gets one that nothing reads.
    unread = {"buffers": [torch.zeros(1, 2 * parallel.cp, device=DEVICE)], "buffer_seq_dims": [1]}
    return (
        lambda: applied.loss or nullcontext(),
        lambda: context_parallel(ring, **unread) if parallel.cp > 1 else nullcontext(),
    )


def _mesh(_: str, *args: Any, **kwargs: Any) -> Any:
    return init_device_mesh(DEVICE, *args, **kwargs)


@cache
def _join_fake_job(ranks: int) -> torch.library.Library:
    """The fake backend leaves these results unwritten. Arithmetic on NaNs draws less power, and so runs faster."""

    def own_part(output: Tensor, input: Tensor, **_: Any) -> None:
        output.copy_(input[: len(output)])

    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    dist.reduce_scatter_tensor = own_part
    set_rotate_method("alltoall")
    copies = torch.library.Library("_c10d_functional", "IMPL")
    copies.impl("reduce_scatter_tensor", lambda whole, _, size, __: whole.chunk(size)[0].clone(), DEVICE.upper())
    copies.impl("all_to_all_single", lambda rows, *_: rows.clone(), DEVICE.upper())
    return copies  # they last as long as it does


def _in_turn(experts: int) -> Callable[..., Any]:
    """Balanced routing: the tokens take the experts in turn."""

    def route(_: nn.Module, args: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        hidden, choices, weights = args
        return hidden, torch.arange(choices.numel(), device=DEVICE).view_as(choices) % experts, weights

    return route


@torch.no_grad()
def _fill(model: nn.Module) -> None:
    model.to_empty(device=DEVICE)
    for weight in model.parameters():
        part = weight.to_local() if hasattr(weight, "to_local") else weight
        part.normal_(std=0.02) if weight.dim() > 1 else part.fill_(1)
    for buffer in model.buffers():
        buffer.uniform_()
