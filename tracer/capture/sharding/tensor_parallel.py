"""Splits a model's layers by its own plan."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from tracer.capture.sharding import private
from tracer.errors import TraceError

_STYLES = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}


def split_layers(root: nn.Module, mesh: DeviceMesh) -> None:
    size = mesh["tp"].size()
    model: Any = next((each for each in root.modules() if getattr(each, "tp_plan", None)), None)
    if model is None:
        raise TraceError(
            f"{type(root).__name__} has no tensor-parallel plan, so tp={size} cannot work. Use fsdp, or give it one: "
            'model.tp_plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}.'
        )
    if hasattr(type(model), "main_input_name"):
        _check_heads(model.config.get_text_config(), model.tp_plan, size)
        private.apply_transformers_plan(model, mesh)
    else:
        plan = {pattern: _style(model, pattern, style, size) for pattern, style in model.tp_plan.items()}
        parallelize_module(model, mesh["tp"], plan, src_data_rank=None)


def _check_heads(config: Any, plan: Mapping[str, str], size: int) -> None:
    repeats_heads = any(style.startswith("unit_") for style in plan.values())
    fields = {"num_attention_heads": "attention heads"} | (
        {} if repeats_heads else {"num_key_value_heads": "key-value heads"}
    )
    for field, words in fields.items():
        heads = getattr(config, field, None)
        if isinstance(heads, int) and heads % size:
            divisors = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
            raise TraceError(f"{heads} {words} are not divisible by tp={size}. Use one of: {divisors}.")


def _style(model: nn.Module, pattern: str, style: Any, size: int) -> ParallelStyle:
    if not isinstance(style, ParallelStyle) and style not in _STYLES:
        raise TraceError(f"tp_plan gives {pattern} the style {style!r}. Use 'colwise', 'rowwise' or a ParallelStyle.")
    matches = {path: each for path, each in model.named_modules() if fnmatchcase(path, pattern)}
    if not matches:
        raise TraceError(f"tp_plan names {pattern}, which matches no module. Correct it or take it out.")
    for path, layer in matches.items():
        width = {"colwise": "out_features", "rowwise": "in_features"}.get(style) if isinstance(style, str) else None
        if width and getattr(layer, width, 0) % size:
            raise TraceError(f"{path} has {width}={getattr(layer, width)}, not divisible by tp={size}. Change tp.")
    return style if isinstance(style, ParallelStyle) else _STYLES[style]()
