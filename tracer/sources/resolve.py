"""Turns whatever the user passes as `model` into a way to build the module."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tracer.sources.config_file import read_config
from tracer.sources.dtypes import parse_dtype
from tracer.sources.presets import preset_fields, preset_names
from tracer.sources.quantization import Quantization
from tracer.sources.quiet import quiet

__all__ = ["Source", "parse_dtype", "resolve"]


@dataclass(frozen=True)
class Source:
    """A model that is ready to build."""

    name: str
    build: Callable[[], nn.Module]
    dtype: torch.dtype | None  # to give the module's float weights; None keeps them as built
    notes: list[str]
    quantization: Quantization | None


def resolve(
    model: Any,
    *,
    dtype: str | torch.dtype | None = None,
    overrides: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Source:
    """The source of a module, exported program, config, config file, preset, hub id or factory."""
    wanted = None if dtype is None else parse_dtype(dtype)
    if isinstance(model, nn.Module):
        return Source(getattr(model, "name_or_path", "") or type(model).__name__, lambda: model, wanted, [], None)
    if isinstance(model, torch.export.ExportedProgram):
        module = model.module()
        return Source("ExportedProgram", lambda: module, wanted, [], None)
    with quiet():
        from transformers import CONFIG_MAPPING

        from tracer.sources.building import build_model, model_class_for

        name, config = str(model), model
        if isinstance(model, str | Path):
            fields = preset_fields(name) if name in preset_names() else read_config(Path(model), name)
            config = CONFIG_MAPPING[fields["model_type"]](**{**fields, **(overrides or {})})
        else:
            name = config.model_type
        model_class, notes = model_class_for(config, name)
    build = partial(build_model, model_class, config, wanted or config.dtype or torch.bfloat16, name)
    return Source(name, build, None, notes, None)
