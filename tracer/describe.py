"""Facts about a model and its inputs that a summary states."""

from collections import Counter
from itertools import islice

import torch
from torch import nn

from tracer.capture.records import Value

_WINDOW_WORDS = ("window", "chunk", "local", "index_topk", "sparse", "span")
_SHOWN_INPUTS = 4
_SAMPLED_WEIGHTS = 64


def weights_dtype(module: nn.Module) -> torch.dtype:
    """The float dtype that most of the first weights have."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in islice(module.parameters(), _SAMPLED_WEIGHTS):
        if not nn.parameter.is_lazy(parameter):
            sizes[parameter.dtype] += parameter.numel()
    return next((dtype for dtype, _ in sizes.most_common() if dtype.is_floating_point), torch.get_default_dtype())


def describe_inputs(inputs: list[Value]) -> str:
    named = [f"{value.storage.leaf.name if value.storage.leaf else ''} {value.spec}".strip() for value in inputs]
    more = [f"and {len(named) - _SHOWN_INPUTS:,} more"] if len(named) > _SHOWN_INPUTS else []
    return ", ".join(named[:_SHOWN_INPUTS] + more)


def may_have_window(module: nn.Module) -> bool:
    """Whether a setting hints that attention changes its form at greater lengths. Only a config can rule that out."""
    config = getattr(module, "config", None)
    if not hasattr(config, "get_text_config"):
        return True
    settings = vars(config.get_text_config())  # type: ignore[union-attr]
    return any(
        type(value) is int
        and value > 0
        and any(word in name for word in _WINDOW_WORDS)
        and "layers" not in name
        and "expert" not in name
        and "step" not in name
        for name, value in settings.items()
    )
