"""Which record each live tensor and storage stands for."""

from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from tracer.capture import private
from tracer.capture.records import INPUT, UNKNOWN, WEIGHT, Leaf, Op, Storage, TensorSpec, Value

META = torch.device("meta")
_ORIGINS = {"parameter": WEIGHT, "input": INPUT}


def has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and not isinstance(tensor, private.FakeTensor)


class Tensors:
    """Holds tensors weakly and leaves no mark on them, so they are freed just when a real run would free them."""

    def __init__(self, clock: Callable[[], int]) -> None:
        self.values: dict[int, tuple[ref[Tensor], Value]] = {}  # by id; the reference tells a reused id
        self.storages: list[Storage] = []
        self._alive: dict[Any, Storage] = {}  # by weak reference to torch's storage
        self._specs: dict[tuple[Any, ...], TensorSpec] = {}
        self._clock = clock

    def spec(self, tensor: Tensor) -> TensorSpec:
        key = (tensor.shape, tensor.stride(), tensor.dtype)
        if key not in self._specs:
            dtype = str(tensor.dtype).removeprefix("torch.")
            self._specs[key] = TensorSpec(tuple(tensor.shape), key[1], dtype, tensor.dtype.itemsize)
        return self._specs[key]

    def find(self, tensor: Tensor) -> Value | None:
        entry = self.values.get(id(tensor))
        if entry is not None and entry[0]() is tensor:
            return entry[1]
        storage = self.storage_of(tensor)  # an alias made behind the dispatcher's back, as by nn.Parameter(x)
        return storage and self.bind(tensor, Value(None, 0, self.spec(tensor), storage, int(tensor.storage_offset())))

    def storage_of(self, tensor: Tensor) -> Storage | None:
        return self._alive.get(ref(tensor.untyped_storage()))

    def bind(self, tensor: Tensor, value: Value) -> Value:
        self.values[id(tensor)] = (ref(tensor), value)
        return value

    def forget(self, tensor: Tensor) -> None:
        self.values.pop(id(tensor), None)

    def allocated(self, tensor: Tensor, op: Op | None, place: int, spec: TensorSpec, origin: int) -> Value:
        """Record a tensor that has a storage of its own."""
        memory = tensor.untyped_storage()
        storage = self._alive[ref(memory, self._freed)] = Storage(op, place, spec, memory.nbytes(), origin)
        self.storages.append(storage)
        value = Value(op, place, spec, storage, 0)
        self.values[id(tensor)] = (ref(tensor), value)
        return value

    def adopt(self, tensor: Tensor, leaf: Leaf) -> Value:
        """Record a tensor that came from outside."""
        origin = _ORIGINS.get(leaf.role, 0) | (UNKNOWN if leaf.content is None else 0)
        value = self.allocated(tensor, None, 0, self.spec(tensor), origin)
        value.storage.leaf, value.offset = leaf, int(tensor.storage_offset())
        return value

    def close(self) -> None:
        self.values.clear()
        self._alive.clear()

    def _freed(self, reference: Any) -> None:
        self._alive.pop(reference).freed = self._clock()
