"""The calls that fail on meta tensors before they reach the dispatcher: naming a device, or reading values."""

import sys
from collections.abc import Callable
from functools import partial
from operator import call
from types import MethodWrapperType
from typing import Any

import numpy as np
import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled
from torch.overrides import TorchFunctionMode

from tracer.capture.cuda import fused, recurrent  # noqa: F401  (registers its kernels)
from tracer.capture.cuda.attention_choice import scaled_dot_product_attention
from tracer.capture.cuda.layouts import jagged, quantized, sparse
from tracer.capture.cuda.placement import QUESTIONS, answer
from tracer.capture.cuda.sequences import pack, unpack
from tracer.capture.cuda.training.chunked_loss import linear_cross_entropy
from tracer.capture.isolation import private
from tracer.capture.isolation.private import count_dispatch_modes, is_transformed
from tracer.capture.outside.numpy_aliases import NumpyAliases
from tracer.capture.recording import refusals
from tracer.capture.recording.recorder import Recorder
from tracer.capture.recording.shortcuts import NOT_CALLED, Shortcuts
from tracer.capture.recording.tensors import META
from tracer.graph.calls import replace_leaves
from tracer.graph.precision import dtype_name
from tracer.libraries.pytorch.stored import plain_parts
from tracer.libraries.registry import adapters

# Arguments whose values torch's C++ reads from host memory, by function name and place.
_HOST_ARGUMENTS = {
    torch.tensor_split: (1,),
    Tensor.tensor_split: (1,),
    torch.ctc_loss: (2, 3),
    torch.nn.functional.ctc_loss: (2, 3),
}
_PACKING: dict[Any, Callable[..., Any]] = {torch._pack_padded_sequence: pack, torch._pad_packed_sequence: unpack}
_VALUES_ONLY: dict[Any, Callable[[Tensor], Tensor]] = {
    torch.linalg.svdvals: lambda matrix: torch.ops.aten._linalg_svd(matrix, False, False)[1],
    torch.linalg.eigvalsh: lambda matrix: torch.ops.aten._linalg_eigh(matrix, "L", False)[0],
}
_CONVOLUTIONS = [getattr(torch, f"{name}{rank}d") for name in ("conv", "conv_transpose") for rank in (1, 2, 3)]
_DEVICES = (str, int, torch.device)
_LISTS = (list, np.ndarray)
_NO_KWARGS: dict[str, Any] = {}
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


class MetaFunctionMode(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder, self._locator, self._shortcuts = recorder, recorder.locator, Shortcuts(recorder)
        self.aliases = NumpyAliases(recorder, on_first=self._follow_aliases)
        groups: list[tuple[Callable[..., Any], list[Any]]] = [
            (call, [Tensor.dim, Tensor.size, Tensor.numel, Tensor.stride, Tensor.is_floating_point]),  # no operators
            (self._to, [Tensor.to]),
            (self._stay, [Tensor.cpu, Tensor.cuda, Tensor.xpu, Tensor.pin_memory]),
            (self._type, [Tensor.type]),
            (self._constant, [torch.tensor, torch.as_tensor, torch.asarray]),
            (self._new_constant, [Tensor.new_tensor]),
            (self._index, [Tensor.__getitem__, Tensor.__setitem__]),
            (self._read, [Tensor.tolist]),
            (self._array, [Tensor.numpy, Tensor.__array__]),
            (self._format, [Tensor.__format__]),
            (self._data_pointer, [Tensor.data_ptr]),
            (self._set_data, [Tensor.data.__set__]),  # type: ignore[attr-defined]
            (self._host_arguments, list(_HOST_ARGUMENTS)),
            (self._packing, list(_PACKING)),
            (self._values_only, list(_VALUES_ONLY)),
            (self._convolution, _CONVOLUTIONS),
            (self._recurrent, [torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu]),
            (self._attention, [torch.nn.functional.scaled_dot_product_attention]),
            (linear_cross_entropy, [getattr(torch.nn.functional, "linear_cross_entropy", None)]),  # from torch 2.13
            (self._cond, [torch.ops.higher_order.cond]),
            (self._while_loop, [torch.ops.higher_order.while_loop]),
        ]
        self.handlers = {function: handler for handler, functions in groups for function in functions}
        self.handlers |= dict.fromkeys(sparse.CONSTRUCTORS, partial(sparse.construct, recorder, self._constant))
        self.handlers |= {Tensor.new: sparse.new, **quantized.handlers(recorder)}
        recorder.subclass_operators[torch.ops.aten.unbind.int] = partial(jagged.unbind, recorder)
        recorder.subclass_operators[fused.adamw] = self._update_elements
        recorder.run_sparse = partial(sparse.run, recorder)
        for adapter in adapters():
            recorder.custom_operators |= adapter.operators(recorder.guesses.state)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) == 1:
            if func in QUESTIONS:
                return answer(self._recorder, func, args[0], sys._getframe(1))
            if type(func) is MethodWrapperType:  # such as x.shape
                return func(*args)
        if kwargs and kwargs.get("device") is not None and func is not Tensor.to:
            kwargs["device"] = META
        handler = self.handlers.get(func)
        if handler is None:
            return self._call(func, args, kwargs or _NO_KWARGS)
        return handler(func, *self._swapped(args), **kwargs or _NO_KWARGS)

    def _follow_aliases(self) -> None:
        """Only a step that shares memory with NumPy pays for that."""
        self.__class__ = _AliasedFunctionMode

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        has_autograd = is_grad_enabled() or (self._locator.differentiating and self._locator.needs_causes())
        if has_autograd or is_autocast_enabled() or count_dispatch_modes() > 1:
            if kwargs:  # F.layer_norm passes its weight by name
                kwargs = dict(zip(kwargs, self._swapped(tuple(kwargs.values())), strict=True))
            if args and type(args[0]) in (list, tuple):  # as for torch.cat
                args = (self._swapped(args[0]), *args[1:])
            return func(*self._swapped(args), **kwargs)
        result = NOT_CALLED if is_transformed() else self._shortcuts.call(func, args, kwargs)
        return func(*self._swapped(args), **kwargs) if result is NOT_CALLED else result

    def _swapped(self, args: Any) -> Any:
        """Real tensors give way to stand-ins before autograd links to them, or a device check sees them."""
        for each in args:
            if type(each) in _PLAIN_TENSORS and not each.is_meta:
                return replace_leaves(args, Tensor, self._on_meta)
        return args

    def _on_meta(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_meta or private.is_inside_vmap(tensor) else self._recorder.counterpart(tensor)

    def _to(self, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        target = args[0] if args else kwargs.get("device")
        is_move = isinstance(target, (*_DEVICES, Tensor))
        if args and isinstance(args[0], _DEVICES):
            args = (META, *args[1:])
        if kwargs.get("device") is not None:
            kwargs["device"] = META
        result = self._call(func, (tensor, *args), kwargs)
        return self.aliases.moved(tensor, to_host=_is_host(target)) if is_move and result is tensor else result

    def _stay(self, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.aliases.moved(tensor, to_host=func is Tensor.cpu)

    def _type(self, func: Any, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return answer(self._recorder, func, tensor, sys._getframe(1))
        if isinstance(dtype, str):  # "torch.cuda.FloatTensor"
            dtype = getattr(torch, dtype.rpartition(".")[2])
        return tensor.to(getattr(dtype, "dtype", dtype))

    def _constant(self, func: Any, data: Any, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(data, Tensor):
            return func(data, *args, **kwargs)
        data = replace_leaves(data, Tensor, self._recorder.read)
        requires_grad = kwargs.pop("requires_grad", False)
        with private.unrecorded():  # made on meta it would lose its values
            real = func(data, *args, **kwargs | {"device": "cpu"})
            if (
                kwargs.get("device") is not None and func is not torch.tensor
            ):  # on a GPU it shares no memory with an array
                real = real.clone()
        constant = self._recorder.constant(real)
        return constant.requires_grad_() if requires_grad else constant

    def _new_constant(self, func: Any, like: Tensor, data: Any, dtype: Any = None, **kwargs: Any) -> Tensor:
        return self._constant(torch.tensor, data, dtype=dtype or like.dtype, **kwargs)

    def _index(self, func: Any, tensor: Tensor, index: Any, *value: Any) -> Any:
        if type(index) is tuple:
            for part in index:
                if isinstance(part, _LISTS):
                    return func(tensor, tuple(map(self._index_tensor, index)), *value)
        elif isinstance(index, _LISTS):
            index = self._index_tensor(index)
        return self._call(func, (tensor, index, *value), _NO_KWARGS)

    def _index_tensor(self, part: Any) -> Any:
        if isinstance(part, np.ndarray) or (isinstance(part, list) and part and isinstance(part[0], int | np.integer)):
            return self._constant(torch.tensor, part)
        return part

    def _read(self, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        real = self._recorder.read(tensor)
        with private.unrecorded():
            return func(real, *args, **kwargs)

    def _array(self, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        real = self.aliases.array_of(tensor)
        with private.unrecorded():
            return func(real, *args, **kwargs)

    def _format(self, func: Any, tensor: Tensor, form: str) -> str:
        return format(tensor.item(), form) if tensor.dim() == 0 else func(tensor, form)

    def _data_pointer(self, func: Any, tensor: Tensor) -> int:
        recorder = self._recorder
        storage = recorder.value_of(tensor).storage
        if storage.leaf is None or storage.leaf.role != "parameter":
            finding = f"{recorder.locator.refused_site()} takes the address of a tensor"
            raise recorder.refuse(refusals.raw_kernel(finding))
        return 0  # weights' addresses are compared to find ties and check alignment

    def _set_data(self, func: Any, tensor: Tensor, data: Tensor) -> None:
        func(tensor, data)
        self._recorder.tensors.bind(tensor, self._recorder.value_of(data))

    def _update_elements(self, weights: list[Tensor], grads: list[Tensor], state: list[Tensor]) -> None:
        """No subclass knows the fused AdamW, so it updates the plain tensors that hold a weight's elements."""
        with self._recorder:
            fused.adamw([next(plain_parts([each])) for each in weights], list(plain_parts(grads)), state)

    def _host_arguments(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        read, places = self._recorder.read, _HOST_ARGUMENTS[func]
        return func(*(read(x) if at in places and isinstance(x, Tensor) else x for at, x in enumerate(args)), **kwargs)

    def _convolution(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """It compares dtypes before the dispatcher, where the recorder would cast a clash with the chosen dtype."""
        recorder = self._recorder
        if recorder.chosen_dtype and len(args) > 1 and args[0].dtype != args[1].dtype and not is_autocast_enabled():
            x, weight = args[:2]
            if x.is_floating_point() and weight.is_floating_point():
                recorder.guesses.note_cast(self._locator.here(), dtype_name(x.dtype), dtype_name(weight.dtype))
                args = (x.to(weight.dtype), *args[1:])
        return self._call(func, args, kwargs)

    def _recurrent(self, func: Any, data: Tensor, second: Any, *args: Any) -> Any:
        is_packed = isinstance(second, Tensor) and not second.is_floating_point()
        return func(data, self._recorder.read(second) if is_packed else second, *args)

    def _attention(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """`vmap` would write it out before the choice of a kernel is reached."""
        if jagged.is_attention_over_sequences(*args, **kwargs):
            return jagged.attention(self._recorder, *args, **kwargs)
        if is_transformed() and not is_autocast_enabled():
            return scaled_dot_product_attention(*args, **kwargs)
        return self._call(func, args, kwargs)

    def _packing(self, func: Any, data: Tensor, counts: Tensor, *options: Any) -> Any:
        return _PACKING[func](data, self._recorder.read(counts), *options)

    def _values_only(self, func: Any, matrix: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Under a dispatch mode torch computes the vectors too, which only a gradient needs."""
        needs_vectors = torch.is_grad_enabled() and matrix.requires_grad
        return func(matrix, *args, **kwargs) if needs_vectors else _VALUES_ONLY[func](matrix)

    def _cond(self, func: Any, condition: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
        with self:
            return (if_true if condition else if_false)(*operands)

    def _while_loop(self, func: Any, condition: Any, body: Any, carried: Any, fixed: Any) -> Any:
        with self:
            while condition(*carried, *fixed):
                carried = body(*carried, *fixed)
            return tuple(carried)


class _AliasedFunctionMode(MetaFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        versions = {} if type(func) is MethodWrapperType else self.aliases.update_tensors((args, kwargs))
        result = super().__torch_function__(func, types, args, kwargs)
        self.aliases.update_arrays(versions)
        return result


def _is_host(device: Any) -> bool:
    return isinstance(device, str | torch.device) and torch.device(device).type == "cpu"
