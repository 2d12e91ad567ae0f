"""Small tools that many tests share."""

import torch
from torch import nn

import tracer


class Function(nn.Module):
    """A function as a module, with any layers or tensors that it uses."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args):
        return self.function(self, *args)


def trace_function(function, *args, **options):
    return tracer.trace(Function(lambda _, *args: function(*args)), inputs=args, **options)


def meta(*shape, **options):
    return torch.empty(shape, device="meta", **options)


def small_config(model_type, **fields):
    """A shrunken transformers config whose sizes all differ."""
    from transformers import AutoConfig

    sizes = {
        "vocab_size": 97,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return AutoConfig.for_model(model_type, **sizes | fields)
