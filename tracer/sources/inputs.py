"""What a module is called with: inputs that follow from the model, or the user's own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tracer.errors import TraceError
from tracer.sources.graph_inputs import check_fixed_sizes, graph_arguments, recorded_examples
from tracer.sources.lengths import MissingLength, length_notes, trained_length
from tracer.sources.plain_inputs import SIGNAL_LAYERS, first_layer, is_time_first, plain_inputs
from tracer.sources.quiet import quiet
from tracer.sources.samples import Inputs, Wanted
from tracer.sources.wrappers import parameters_of, unwrapped

__all__ = ["Inputs", "MissingLength", "default_inputs", "given_inputs", "length_notes", "trained_length"]

_TOKEN_KEYWORDS = ("input_ids", "inputs_embeds", "decoder_input_ids", "decoder_inputs_embeds")
_NOT_TOKENS = ("pixel_values", "input_values", "input_features")


def default_inputs(module: nn.Module, seq_len: int | None, batch_size: int, mode: str, dtype: torch.dtype) -> Inputs:
    """Inputs that follow from the model. Integers are real, and expanded over the batch; floats are meta tensors."""
    model = unwrapped(module)
    wanted = Wanted(seq_len, batch_size, mode == "train", dtype)
    if (examples := recorded_examples(model)) is not None:
        inputs = _described(*graph_arguments(model, examples, wanted), None)
        check_fixed_sizes(inputs.seq_len, inputs.batch_size, wanted)
        unused = wanted.unused_length("the shapes that its graph recorded") if inputs.seq_len is None else []
        return replace(inputs, notes=unused)
    if _is_transformers(model):
        from tracer.sources.transformers_inputs import transformers_inputs

        with quiet():
            inputs = transformers_inputs(model, wanted)
    else:
        inputs = plain_inputs(model, wanted)
    return replace(inputs, notes=inputs.notes + length_notes(model, inputs.seq_len))


def given_inputs(inputs: Any, module: nn.Module | None = None) -> Inputs:
    """The user's tensor, tuple of arguments or mapping of keywords. `module` helps to tell length from batch."""
    model = None if module is None else unwrapped(module)
    if isinstance(inputs, Mapping) and all(isinstance(key, str) for key in inputs):
        return _described((), dict(inputs), model)
    if isinstance(inputs, torch.Tensor | nn.utils.rnn.PackedSequence):
        return _described((inputs,), {}, model)
    if isinstance(inputs, tuple | list):
        if inputs and all(type(item) is int for item in inputs) and next(iter(_hints(model)), None) is not int:
            raise TraceError(f"inputs is {inputs!r:.60}, which holds no tensor. For a shape, pass torch.empty(shape).")
        return _described(tuple(inputs), {}, model)
    raise TraceError(f"inputs is a {type(inputs).__name__}. Pass a tensor, a tuple of arguments or a dict of keywords.")


def _hints(model: nn.Module | None) -> list[Any]:
    return [] if model is None else [parameter.annotation for parameter in parameters_of(model).values()]


def _described(args: tuple[Any, ...], kwargs: dict[str, Any], model: nn.Module | None) -> Inputs:
    names = [] if model is None else list(parameters_of(model))
    named = {names[i] if i < len(names) else f"#{i}": value for i, value in enumerate(args)} | kwargs
    tensors = {name: value for name, value in named.items() if isinstance(value, torch.Tensor) and value.ndim}
    batched = [name for name in (*names, *tensors) if name in tensors and tensors[name].ndim > 1]  # not a time step
    leading = next((name for name in (*_TOKEN_KEYWORDS, *_NOT_TOKENS, *batched, *tensors) if name in tensors), None)
    batch_size, seq_len = (None, None) if leading is None else _batch_and_length(leading, tensors[leading], model)
    labels = next((name for name in ("labels", "targets") if name in tensors), None)
    notes = [] if model is None else length_notes(model, seq_len)
    return Inputs(args, kwargs, seq_len, labels, notes, {}, batch_size)


def _batch_and_length(name: str, x: torch.Tensor, model: nn.Module | None) -> tuple[int, int | None]:
    plain = None if model is None or _is_transformers(model) else model
    axes = x.ndim - 1 if x.is_floating_point() else x.ndim  # all but the width
    if name in _NOT_TOKENS or axes > 2 or x.is_complex():
        return x.shape[0], None
    if axes < 2:
        return (x.shape[0] if axes else 1, None) if x.is_floating_point() else (1, x.shape[0])
    if plain is not None and x.is_floating_point() and isinstance(layer := first_layer(plain), SIGNAL_LAYERS):
        return x.shape[0], x.shape[2 if x.shape[1] == layer.in_channels else 1]
    if plain is not None and is_time_first(plain):
        return x.shape[1], x.shape[0]
    return x.shape[0], x.shape[1]


def _is_transformers(model: nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__)
