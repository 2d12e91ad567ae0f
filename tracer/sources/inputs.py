"""What a module is called with."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from tracer.errors import TraceError


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    seq_len: int | None
    labels: str | None
    notes: list[str]
    optional_labels: dict[str, Any] = field(default_factory=dict)


def given_inputs(inputs: Any) -> Inputs:
    args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (inputs, {})
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    first = next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)), None)
    tokens = first is not None and first.ndim == (3 if first.is_floating_point() else 2)
    return Inputs(args, kwargs, first.shape[1] if first is not None and tokens else None, None, [])


def trained_length(module: nn.Module) -> int | None:
    return getattr(getattr(module, "config", None), "max_position_embeddings", None)


def default_inputs(module: nn.Module, seq_len: int | None, batch_size: int, mode: str, dtype: torch.dtype) -> Inputs:
    if seq_len is None:
        raise TraceError("Pass seq_len.")
    first = next(m for m in module.modules() if isinstance(m, nn.Embedding | nn.Linear))
    if isinstance(first, nn.Linear):
        return Inputs(
            (torch.empty(batch_size, seq_len, first.in_features, dtype=dtype, device="meta"),), {}, seq_len, None, []
        )
    ids = torch.full((1, seq_len), 5, device="cpu").expand(batch_size, -1)
    name = next((n for n in ("labels", "targets") if n in inspect.signature(module.forward).parameters), None)
    labels = {name: ids} if name else {}
    if hasattr(module, "main_input_name"):
        return Inputs(
            (),
            {"input_ids": ids, **(labels if mode == "train" else {})},
            seq_len,
            name if mode == "train" else None,
            [],
        )
    return Inputs((ids,), labels if mode == "train" else {}, seq_len, name, [], {} if mode == "train" else labels)
