"""The calls that fail on meta tensors before they reach the dispatcher: naming a device, or reading values."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tracer.capture import private
from tracer.capture.recorder import Recorder, raw_kernel_message
from tracer.capture.records import replace_leaves
from tracer.capture.tensors import META

# Arguments whose values torch's C++ reads from host memory, by function name and place.
_HOST_ARGUMENTS = {
    torch._pack_padded_sequence: (1,),
    torch._pad_packed_sequence: (1,),
    torch.tensor_split: (1,),
    Tensor.tensor_split: (1,),
    torch.ctc_loss: (2, 3),
    torch.nn.functional.ctc_loss: (2, 3),
}


class OnMeta(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        groups: list[tuple[Callable[..., Any], list[Any]]] = [
            (self._to, [Tensor.to]),
            (self._stay, [Tensor.cpu, Tensor.cuda, Tensor.xpu, Tensor.pin_memory]),
            (self._type, [Tensor.type]),
            (self._constant, [torch.tensor, torch.as_tensor, torch.asarray]),
            (self._new_constant, [Tensor.new_tensor]),
            (self._index, [Tensor.__getitem__, Tensor.__setitem__]),
            (self._read, [Tensor.tolist, Tensor.numpy, Tensor.__array__]),
            (self._format, [Tensor.__format__]),
            (self._data_pointer, [Tensor.data_ptr]),
            (self._set_data, [Tensor.data.__set__]),  # type: ignore[attr-defined]
            (self._host_arguments, list(_HOST_ARGUMENTS)),
            (self._recurrent, [torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu]),
        ]
        self.handlers = {function: handler for handler, functions in groups for function in functions}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = self.handlers.get(func)
        if not kwargs:
            return func(*args) if handler is None else handler(func, *args)
        if kwargs.get("device") is not None:
            kwargs["device"] = META
        return func(*args, **kwargs) if handler is None else handler(func, *args, **kwargs)

    def _own(self, tensor: Tensor) -> Tensor:
        """A tensor that is on meta, if it is not so already."""
        return tensor if tensor.is_meta else tensor.view_as(tensor)

    def _to(self, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args and isinstance(args[0], str | int | torch.device):
            args = (META, *args[1:])
        return func(self._own(tensor), *args, **kwargs)

    def _stay(self, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._own(tensor)

    def _type(self, func: Any, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return func(tensor)
        if isinstance(dtype, str):  # "torch.cuda.FloatTensor"
            dtype = getattr(torch, dtype.rpartition(".")[2])
        return tensor.to(getattr(dtype, "dtype", dtype))

    def _constant(self, func: Any, data: Any, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(data, Tensor):
            return func(self._own(data), *args, **kwargs)
        data = replace_leaves(data, Tensor, self._recorder.read)
        requires_grad = kwargs.pop("requires_grad", False)
        with private.unrecorded():  # made on meta it would lose its values
            real = func(data, *args, **kwargs | {"device": "cpu"})
        return torch.ops.aten.lift_fresh.default(real).requires_grad_(bool(requires_grad))

    def _new_constant(self, func: Any, like: Tensor, data: Any, dtype: Any = None, **kwargs: Any) -> Tensor:
        return self._constant(torch.tensor, data, dtype=dtype or like.dtype, **kwargs)

    def _index(self, func: Any, tensor: Tensor, index: Any, *value: Any) -> Any:
        if type(index) is tuple:
            for part in index:
                if isinstance(part, list | np.ndarray):
                    return func(tensor, tuple(map(self._index_tensor, index)), *value)
        elif isinstance(index, list | np.ndarray):
            index = self._index_tensor(index)
        return func(tensor, index, *value)

    def _index_tensor(self, part: Any) -> Any:
        if isinstance(part, np.ndarray) or (isinstance(part, list) and part and isinstance(part[0], int | np.integer)):
            return self._constant(torch.tensor, part)
        return part

    def _read(self, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        real = self._recorder.read(tensor)
        with private.unrecorded():
            return func(real, *args, **kwargs)

    def _format(self, func: Any, tensor: Tensor, form: str) -> str:
        return format(tensor.item(), form) if tensor.dim() == 0 else func(tensor, form)

    def _data_pointer(self, func: Any, tensor: Tensor) -> int:
        recorder = self._recorder
        storage = recorder.value_of(tensor).storage
        if storage.leaf is None or storage.leaf.role != "parameter":
            raise recorder.refuse(raw_kernel_message(f"{recorder.locator.here()} takes the address of a tensor"))
        return 0  # weights' addresses are compared to find ties and check alignment

    def _set_data(self, func: Any, tensor: Tensor, data: Tensor) -> None:
        if self._recorder.tensors.find(tensor):  # else it is the user's own, which must not change
            func(tensor, data)
            self._recorder.tensors.bind(tensor, self._recorder.value_of(data))

    def _host_arguments(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        return self._with_values_at(_HOST_ARGUMENTS[func], func, args, kwargs)

    def _recurrent(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        is_packed = isinstance(args[1], Tensor) and not args[1].is_floating_point()
        return self._with_values_at((1,) if is_packed else (), func, args, kwargs)

    def _with_values_at(self, places: tuple[int, ...], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        read = self._recorder.read
        args = [read(each) if place in places and isinstance(each, Tensor) else each for place, each in enumerate(args)]
        return func(*args, **kwargs)
