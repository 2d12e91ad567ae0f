"""Measurements of real CPU runs. Nothing here comes from tracer, so agreeing with it means something."""

import weakref
from math import prod

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _convolution(data, weight, out, transposed):
    """Every weight meets every position of the output, or of the input when transposed."""
    images = data if transposed else out
    return weight.numel() * images.shape[0] * prod(images.shape[2:])


def _grouped(a, b, offsets=None, *_):
    """Adds up the groups one by one, from the real offsets."""
    if offsets is None:
        return a.numel() * b.shape[-1]
    sizes = offsets.diff(prepend=offsets.new_zeros(1)).tolist()
    if a.ndim == 3:
        return sum(a.shape[1] * a.shape[2] * n for n in sizes)
    if b.ndim == 3:
        return sum(m * b.shape[1] * b.shape[2] for m in sizes)
    return sum(a.shape[0] * k * b.shape[1] for k in sizes)


def _attention(q, k, v):
    return prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])


def _recurrent(x, input_weight, hidden_weight):
    return prod(x.shape[:-1]) * (input_weight.numel() + hidden_weight.numel())


MULTIPLY_ADDS = {
    "mm": lambda a, out: out.numel() * a[0].shape[-1],
    "bmm": lambda a, out: out.numel() * a[0].shape[-1],
    "mv": lambda a, out: a[0].numel(),
    "dot": lambda a, out: a[0].numel(),
    "addmm": lambda a, out: out.numel() * a[1].shape[-1],
    "baddbmm": lambda a, out: out.numel() * a[1].shape[-1],
    "addmv": lambda a, out: a[1].numel(),
    "convolution": lambda a, out: _convolution(a[0], a[1], out, a[6]),
    "convolution_backward": lambda a, out: _convolution(a[1], a[2], a[0], a[7]) * sum(a[10][:2]),
    "_grouped_mm": lambda a, out: _grouped(*a),
    "grouped_mm_fallback": lambda a, out: _grouped(*a),
    "grouped_mm_fallback_backward": lambda a, out: 2 * _grouped(*a),
    "_scaled_dot_product_flash_attention_for_cpu": lambda a, out: _attention(*a[:3]),
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda a, out: 2 * _attention(*a[1:4]),
    "mkldnn_rnn_layer": lambda a, out: _recurrent(*a[:3]),
    "mkldnn_rnn_layer_backward": lambda a, out: 2 * _recurrent(*a[:3]),
}
HIDES_PRODUCTS = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd", "_trilinear", "linear", "matmul")


class Products(TorchDispatchMode):
    """FLOPs of all products that run, masked or not, at 2 per multiply-add."""

    flops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__.removesuffix("_")
        assert name not in HIDES_PRODUCTS, f"the oracle cannot see inside {name}"
        if name in MULTIPLY_ADDS:
            self.flops += 2 * MULTIPLY_ADDS[name](args, out)
        return out


class LiveBytes(TorchDispatchMode):
    """The most bytes that storages hold at once: those of `held`, and all that operators return."""

    def __init__(self, held):
        super().__init__()
        self.sizes = {}
        self.now = self.peak = 0
        self._watch(held)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        self._watch(out)
        return out

    def _watch(self, tree):
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage))
        self.peak = max(self.peak, self.now)

    def _release(self, key):
        self.now -= self.sizes.pop(key)
