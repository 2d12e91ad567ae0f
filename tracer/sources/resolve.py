"""Turns whatever the user passes as `model` into a way to build the module."""

import copy
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tracer.errors import TraceError, near_names
from tracer.sources.config_file import Fields, read_config
from tracer.sources.dtypes import parse_dtype, stored_format
from tracer.sources.factories import FACTORY, load_factory
from tracer.sources.presets import preset_fields, preset_names
from tracer.sources.quantization import Quantization
from tracer.sources.quantization_methods import from_config, from_format
from tracer.sources.quiet import quiet

__all__ = ["Source", "parse_dtype", "resolve"]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SIXTEEN_BIT = (torch.bfloat16, torch.float16)
_KINDS = "an nn.Module, a transformers config, a config.json, a preset name, a hub id or file.py:factory"


@dataclass(frozen=True)
class Source:
    """A model that is ready to build."""

    name: str
    build: Callable[[], nn.Module]
    dtype: torch.dtype | None  # to give the module's float weights; None keeps them as built
    notes: list[str]
    quantization: Quantization | None


@dataclass(frozen=True)
class _Request:
    dtype: torch.dtype | None  # the `dtype` argument is either a float dtype
    quantization: Quantization | None  # or a stored format
    overrides: Mapping[str, Any]
    trust_remote_code: bool


def resolve(
    model: Any,
    *,
    dtype: str | torch.dtype | None = None,
    overrides: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Source:
    """The source of a module, exported program, config, config file, preset, hub id or factory.

    >>> resolve("gpt2", dtype="bf16", overrides={"n_layer": 2}).build().dtype
    torch.bfloat16
    """
    if not isinstance(overrides, Mapping | None):
        raise TraceError(f"overrides is a {type(overrides).__name__}. Pass a dict, such as {{'hidden_size': 2048}}.")
    stored = None if dtype is None else stored_format(dtype)
    request = _Request(
        dtype=None if dtype is None or stored else parse_dtype(dtype),
        quantization=from_format(stored) if stored else None,
        overrides=overrides or {},
        trust_remote_code=trust_remote_code,
    )
    if isinstance(model, nn.Module):
        return _from_module(model, str(getattr(model, "name_or_path", "") or type(model).__name__), request)
    with quiet():
        if isinstance(model, str | os.PathLike):
            return _from_text(os.fsdecode(model), isinstance(model, os.PathLike), request)
        if "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedConfig):
            return _from_config_object(model, request)
        if isinstance(model, torch.export.ExportedProgram):
            return _from_module(model.module(), "ExportedProgram", request)
    what = f"the class {model.__name__}, not an instance" if isinstance(model, type) else f"a {type(model).__name__}"
    raise TraceError(f"model is {what}. Pass {_KINDS}.")


def _from_module(module: nn.Module, name: str, request: _Request) -> Source:
    if request.overrides:
        raise TraceError(f"{name} is already built, so overrides cannot change it. Pass its config in its place.")
    dtype = request.dtype
    if request.quantization and any(p.is_floating_point() and p.dtype not in _SIXTEEN_BIT for p in module.parameters()):
        dtype = torch.bfloat16
    return Source(name, lambda: module, dtype, _storage_notes(request.quantization), request.quantization)


def _from_text(text: str, is_path: bool, request: _Request) -> Source:
    # os.path, unlike pathlib, takes a name that is too long or holds a null for one that does not exist.
    path = os.path.expanduser(text)
    file = os.path.join(path, "config.json") if os.path.isdir(path) else path
    preset = text.strip().lower()
    if os.path.exists(file):
        shown = os.path.join(text, "config.json") if file != path else text
        return _from_fields(read_config(Path(file), shown), shown, os.path.dirname(os.path.abspath(file)), request)
    if preset in preset_names() and not is_path:
        return _from_fields(preset_fields(preset), preset, None, request)
    if os.path.isdir(path):
        raise TraceError(f"The folder {text} has no config.json. Pass the model's folder, or the config file itself.")
    if FACTORY.fullmatch(text):
        dtype = torch.bfloat16 if request.quantization else request.dtype
        build = load_factory(text, request.overrides)
        return Source(text, build, dtype, _storage_notes(request.quantization), request.quantization)
    if _HUB_ID.fullmatch(text) and not is_path and not text.endswith((".json", ".py")):
        from tracer.sources.hub import fetch_config

        return _from_fields(read_config(fetch_config(text), text), text, text, request)
    if is_path or text.endswith((".json", ".py")) or "/" in text or os.sep in text:
        raise TraceError(f"There is no file or folder {text!r:.300}. Check the path.")
    raise TraceError(
        f"{text!r:.100} is not a preset or a path.{near_names(preset[:100], preset_names())} "
        "Run `tracer list` for all presets; a hub id is written owner/name."
    )


def _from_fields(fields: Fields, name: str, origin: str | None, request: _Request) -> Source:
    """`origin` is the folder or repository of a file; None for a preset, whose fields are known to be right."""
    from tracer.sources.checks import check_spelling
    from tracer.sources.configs import config_class_for, make_config, normalised, with_overrides

    code_at = origin if request.trust_remote_code else None
    config_class = config_class_for(fields, name, code_at)
    fields = normalised(config_class, fields)
    if origin is not None:
        check_spelling(config_class, fields, name)
    config = make_config(config_class, fields, name)
    if request.overrides:
        config, fields = with_overrides(config, fields, request.overrides, name)
    return _from_config(config, None if origin is None else fields, name, code_at, request)


def _from_config_object(config: Any, request: _Request) -> Source:
    from tracer.sources.checks import check_proportions, check_ranges
    from tracer.sources.configs import with_overrides

    name = config.name_or_path or type(config).__name__
    code_at = config.name_or_path if request.trust_remote_code else None
    config = copy.deepcopy(config)
    if request.overrides:
        config, _ = with_overrides(config, None, request.overrides, name)
    check_ranges(type(config), config.to_dict(), name)
    check_proportions(config, name)
    return _from_config(config, None, name, code_at, request)


def _from_config(config: Any, file_fields: Fields | None, name: str, code_at: str | None, request: _Request) -> Source:
    from tracer.sources.building import build_model, model_class_for
    from tracer.sources.defaults import defaults_used
    from tracer.sources.schema import config_parts

    model_class, notes = model_class_for(config, name, code_at)
    if file_fields is not None and (defaults := defaults_used(config, file_fields, model_class.__name__)):
        notes.append(f"Not in the config, so set by transformers: {', '.join(defaults)}.")
    if request.overrides:
        changes = (f"{key}={value!s:.200}" for key, value in request.overrides.items())
        notes.append(f"Overridden: {', '.join(changes)}.")
    parts = config_parts(config).values()
    named_dtype = next((parse_dtype(part.dtype) for part in parts if part.dtype is not None), torch.bfloat16)
    named_methods = [method for part in parts if (method := vars(part).pop("quantization_config", None))]
    quantization = request.quantization
    if named_methods and (request.dtype or quantization):
        notes.append("The dtype that was asked for replaces the config's quantization_config.")
    elif named_methods:
        quantization = from_config(named_methods[0], name)
    dtype = request.dtype or named_dtype
    if request.quantization and dtype not in _SIXTEEN_BIT:
        dtype = torch.bfloat16
    build = partial(build_model, model_class, config, dtype, name)
    return Source(name, build, None, notes + _storage_notes(quantization), quantization)


def _storage_notes(quantization: Quantization | None) -> list[str]:
    if quantization is None:
        return []
    return [f"Converted weights are counted as stored ({quantization.name}); activations and cache stay unquantized."]
