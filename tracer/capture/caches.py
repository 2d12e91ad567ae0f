"""Finding what a model keeps from one token to the next."""

import inspect
from collections.abc import Iterator, Mapping
from traceback import walk_tb
from typing import Any

from torch import Tensor, nn

from tracer.errors import TraceError

_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")  # transformers' own


def held_tensors(held: Any, seen: set[int] | None = None) -> Iterator[Tensor]:
    """Every tensor inside nested containers and plain objects."""
    seen = set() if seen is None else seen
    if isinstance(held, str | int | float | type | nn.Module | None) or id(held) in seen:
        return
    seen.add(id(held))
    if isinstance(held, Tensor):
        yield held
        return
    members = held.values() if isinstance(held, Mapping) else held if isinstance(held, list | tuple) else None
    for member in getattr(held, "__dict__", {}).values() if members is None else members:
        yield from held_tensors(member, seen)


def returned_cache(output: Any) -> tuple[str, Any] | None:
    """The field in which a transformers model returns its cache, and the cache."""
    fields = output if isinstance(output, Mapping) else {}
    return next(((name, fields[name]) for name in _NAMES if fields.get(name) is not None), None)


def cache_tensors(output: Any) -> list[Tensor]:
    """Counters and lengths are bookkeeping, not contents."""
    found = returned_cache(output)
    return [tensor for tensor in held_tensors(found and found[1]) if tensor.dim() > 1 and tensor.numel()]


def encoder_cache_tensors(output: Any) -> list[Tensor]:
    found = returned_cache(output)
    return list(held_tensors(getattr(found and found[1], "cross_attention_cache", None)))


def failed_in_cache(error: TraceError) -> bool:
    """Whether it arose in transformers' cache classes, as it does for a config with no attention layer."""
    frames = walk_tb(error.__cause__.__traceback__) if error.__cause__ else ()
    return any(frame.f_globals.get("__name__") == "transformers.cache_utils" for frame, _ in frames)


def _inner(module: nn.Module) -> Any:
    """The transformers model inside any wrappers."""
    return next((each for each in module.modules() if hasattr(type(each), "main_input_name")), None)


def parameters_of(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    """Empty unless it is a transformers model."""
    inner = _inner(module)
    return {} if inner is None else inspect.signature(inner.forward).parameters


def token_argument(kwargs: dict[str, Any]) -> str:
    return "decoder_input_ids" if "decoder_input_ids" in kwargs else "input_ids"


def split_prompt(module: nn.Module, kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """From the inputs of a whole sequence, those of all but its last token and those of the last."""
    name = token_argument(kwargs)
    if name not in kwargs or not parameters_of(module):
        raise TraceError(
            "tracer cannot tell how this model keeps its cache. Pass the arguments of one decode step as inputs=: "
            "the new token, and the cache or position that the model expects."
        )
    ids = kwargs[name]
    whole = {key: held for key, held in kwargs.items() if key != name}
    if not getattr(_inner(module).config, "use_cache", False):
        whole["use_cache"] = True
    mask = name.replace("input_ids", "attention_mask")
    prompt = whole | {name: ids[:, :-1]} | ({mask: whole[mask][:, :-1]} if mask in whole else {})
    return prompt, whole | {name: ids[:, -1:]}


def continuation(module: nn.Module, output: Any, encoded: Any, step: dict[str, Any]) -> dict[str, Any]:
    """The inputs of the next step, given what the prompt returned, and what its encoder did if there is one."""
    found = returned_cache(output)
    if found is None:
        raise TraceError(f"{type(module).__name__} returns no cache, so it has no decode step. Use mode='forward'.")
    if encoded is not None:
        step = {
            key: held for key, held in step.items() if key == "use_cache" or key.startswith(("decoder", "attention"))
        }
        step["encoder_outputs"] = encoded
    return step | {next((name for name in _NAMES if name in parameters_of(module)), found[0]): found[1]}


def encoder_of(module: nn.Module) -> nn.Module | None:
    inner = _inner(module)
    return (
        inner.get_encoder() if "encoder_outputs" in parameters_of(module) and inner.config.is_encoder_decoder else None
    )


def caches_by_default(module: nn.Module) -> bool:
    inner = _inner(module)
    return inner is not None and ("use_cache" in parameters_of(module) or getattr(inner.config, "use_cache", False))


def recurrent_states(output: Any) -> list[Tensor]:
    """The part of a returned cache whose size does not depend on the length."""
    found = returned_cache(output)
    cache = found and found[1]
    if isinstance(cache, list):
        return list(held_tensors(cache))
    names = ("conv_states", "recurrent_states")
    return list(held_tensors([getattr(layer, name, None) for layer in getattr(cache, "layers", ()) for name in names]))
