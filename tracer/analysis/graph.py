"""The recorded step as a `torch.fx.Graph`."""

import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from tracer.analysis.ledger import Transfer
from tracer.analysis.step import PricedStep
from tracer.capture.calls import blank, returns_several
from tracer.capture.meta_kernels import depends_on_values
from tracer.capture.records import Call, Op, Storage, Value
from tracer.capture.tensors import META
from tracer.costs.cost import Cost

_PLUMBING = {"cost": Cost(), "kind": "movement", "phase": "forward", "module": "", "source": ""}


def make_graph(step: PricedStep) -> fx.Graph:
    """Inputs are placeholders and weights are attributes, which `graph.owning_module` has on the meta device."""
    builder = _Builder(step.run.inputs)
    for op, kernel in zip(step.run.ops, step.kernels, strict=True):
        builder.meta = {
            **_PLUMBING,
            "phase": kernel.phase,
            "module": op.site.module,
            "source": f"{op.site.file}:{op.site.line}",
            "stack_trace": f'File "{op.site.file}", line {op.site.line}',
        }
        meta = builder.add(op).meta
        meta.update(cost=kernel.cost * step.times(op), kind=kernel.kind)
        if isinstance(transfer := kernel.geometry, Transfer):
            meta.update(collective=transfer.name, size=transfer.nbytes, group=transfer.group, group_size=transfer.size)
    outputs = [builder.node_of(value) for value in step.run.outputs]
    builder.graph.output(outputs[0] if len(outputs) == 1 else tuple(outputs))
    return builder.graph


class _Builder:
    def __init__(self, inputs: list[Value]) -> None:
        self._root = nn.Module()
        self.graph = fx.Graph(owning_module=self._root)  # type: ignore[arg-type]
        self.meta: dict[str, Any] = _PLUMBING  # for the nodes to come
        self._ops: dict[Op, fx.Node] = {}
        self._values: dict[Value, fx.Node] = {}
        self._storages: dict[Storage, fx.Node] = {}
        for place, storage in enumerate(value.storage for value in inputs):
            name = re.sub(r"\W", "_", storage.leaf.name if storage.leaf else "") or f"input_{place}"
            self._storages[storage] = self.graph.placeholder(name)
            self._storages[storage].meta["val"] = blank(storage.spec)
        first = next(iter(self._storages.values()), None)  # new tensors are made where the inputs are
        self._device = META if first is None else self._call(torch.ops.prim.device.default, first)

    def add(self, op: Op) -> fx.Node:
        call = op.call
        args, kwargs = call.bind([self.node_of(value) for value in op.inputs])
        if "pin_memory" in call.arguments:
            kwargs |= {"device": self._device}
        target = _replayable(call) if call.declared is None and depends_on_values(call) else call.target
        self._ops[op] = self._call(target, *args, **kwargs)
        return self._ops[op]

    def node_of(self, value: Value) -> fx.Node:
        if value not in self._values:
            self._values[value] = self._result(value.op, value.place) if value.op in self._ops else self._window(value)
        return self._values[value]

    def _call(self, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.graph.call_function(target, args, kwargs)
        node.meta.update(self.meta)
        return node

    def _result(self, op: Op, place: int) -> fx.Node:
        return self._call(operator.getitem, self._ops[op], place) if returns_several(op.call) else self._ops[op]

    def _window(self, value: Value) -> fx.Node:
        """A tensor that no operator of the step returned."""
        storage, spec = value.storage, value.spec
        if storage not in self._storages:
            op = storage.op
            self._storages[storage] = self._result(op, storage.place) if op in self._ops else self._outside(storage)
        whole = self._storages[storage]
        if spec is storage.spec and not value.offset:
            return whole
        return self._call(torch.ops.aten.as_strided.default, whole, spec.shape, spec.stride, value.offset)

    def _outside(self, storage: Storage) -> fx.Node:
        if storage.leaf is None or not storage.leaf.name:
            return self._call(_constant(storage), self._device)
        *path, name = storage.leaf.name.split(".")
        owner: Any = self._root
        for part in path:
            owner = owner._modules.setdefault(part, nn.Module())
        owner._buffers[name] = blank(storage.spec)
        return self.graph.create_node("get_attr", storage.leaf.name)


def _constant(storage: Storage) -> Callable[[torch.device], Tensor]:
    """A literal, or what earlier work left behind, such as a cache; zeros where its values are not known."""
    spec, content = storage.spec, storage.leaf.content if storage.leaf else None

    def constant(device: torch.device) -> Tensor:
        return torch.zeros_like(blank(spec), device=device) if content is None else content.to(device, copy=True)

    return constant


def _replayable(call: Call) -> Callable[..., Any]:
    """An operator whose result depends on values cannot run on meta; there it gives what the trace saw."""

    def replay(*args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(each, Tensor) and each.is_meta for each in args):
            return call.target(*args, **kwargs)
        blanks = [blank(spec) for spec in call.outputs]
        return blanks if returns_several(call) else blanks[0] if blanks else None

    replay.__name__ = replay.__qualname__ = call.name
    return replay
