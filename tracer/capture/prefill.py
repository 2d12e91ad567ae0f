"""Fills a transformers model's cache with a prompt, in one pass and without looping over its tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from tracer.capture import caches
from tracer.capture.records import Value
from tracer.capture.structure import is_under

_SHORT_PROMPT = 8


def prefill(
    modules: dict[str, nn.Module], layers: list[str], prompt: dict[str, Any], value_of: Callable[[Tensor], Value]
) -> tuple[Any, Any]:
    """The outputs of a borrowed model, and of its encoder if it has one."""
    model, length = modules[""], prompt[caches.token_argument(prompt)].shape[1]
    encoded = [None]
    if encoder := caches.encoder_of(model):
        encoder.register_forward_hook(lambda _, args, result: encoded.append(result))
    if length > 4 * _SHORT_PROMPT and _may_be_recurrent(model):
        with suppress(RuntimeError):  # a mixer that returns more than hidden states makes shapes clash
            trial = model(**{name: _first_tokens(held, length) for name, held in prompt.items()})
            mixers = [path for path in _state_writers(trial, value_of) if any(is_under(path, each) for each in layers)]
            with _shortened([modules[path] for path in mixers], length):
                return model(**prompt), encoded[-1]
    return model(**prompt), encoded[-1]


def _may_be_recurrent(model: nn.Module) -> bool:
    """A hint that saves plain attention models a trial run. No figure depends on it."""
    return "state" in caches.parameters_of(model) or any(isinstance(each, nn.Conv1d) for each in model.modules())


def _state_writers(output: Any, value_of: Callable[[Tensor], Value]) -> list[str]:
    """The modules that write a recurrent state, and nothing that grows with the length."""
    states = {value_of(tensor).storage for tensor in caches.recurrent_states(output)}
    writers: dict[bool, set[str]] = {True: set(), False: set()}
    for storage in (value_of(tensor).storage for tensor in caches.cache_tensors(output)):
        writers[storage in states] |= {op.site.module for op in (storage.op, *(storage.writes or ())) if op}
    return [path for path in writers[True] if not any(is_under(other, path) for other in writers[False])]


def _first_tokens(held: Any, length: int) -> Any:
    is_sequence = isinstance(held, Tensor) and held.dim() > 1 and held.shape[1] == length
    return held[:, :_SHORT_PROMPT] if is_sequence else held


@contextmanager
def _shortened(mixers: list[nn.Module], length: int) -> Iterator[None]:
    """Inside, these borrowed modules see the start of a prompt alone: the state that they leave has the same shape."""
    forwards = [mixer.forward for mixer in mixers]
    for mixer, forward in zip(mixers, forwards, strict=True):
        vars(mixer)["forward"] = partial(_on_first_tokens, forward, length)
    try:
        yield
    finally:
        for mixer, forward in zip(mixers, forwards, strict=True):
            vars(mixer)["forward"] = forward


def _on_first_tokens(forward: Any, length: int, /, *args: Any, **kwargs: Any) -> Any:
    output = forward(
        *(_first_tokens(held, length) for held in args),
        **{name: _first_tokens(held, length) for name, held in kwargs.items()},
    )
    first = output[0] if isinstance(output, tuple) else output
    whole = first[:, :1].expand(-1, length, *first.shape[2:]).contiguous()
    return (whole, *output[1:]) if isinstance(output, tuple) else whole
