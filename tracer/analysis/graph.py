"""The recorded step as a `torch.fx.Graph`."""

import operator
import re
from typing import Any

import torch
from torch import fx, nn

from tracer.analysis.step import PricedStep
from tracer.capture.calls import blank, returns_several
from tracer.capture.meta_kernels import depends_on_values
from tracer.capture.records import Op, Storage, Value


def make_graph(step: PricedStep) -> fx.Graph:
    """Inputs are placeholders. Weights and constants are attributes of `graph.owning_module`, on the meta device."""
    builder = _Builder(step)
    for value in step.run.inputs:
        builder.node_of(value)
    for op, kernel in zip(step.run.ops, step.kernels, strict=True):
        builder.add(op).meta |= {
            "cost": kernel.cost * step.times(op),
            "kind": kernel.kind,
            "phase": kernel.phase,
            "module": op.site.module,
            "source": f"{op.site.file}:{op.site.line}",
            "stack_trace": f'File "{op.site.file}", line {op.site.line}',
        }
    outputs = [builder.node_of(value) for value in step.run.outputs]
    builder.graph.output(outputs[0] if len(outputs) == 1 else tuple(outputs))
    return builder.graph


class _Builder:
    def __init__(self, step: PricedStep) -> None:
        self._root = nn.Module()
        self.graph = fx.Graph(owning_module=self._root)  # type: ignore[arg-type]
        self._inputs = {value.storage for value in step.run.inputs}
        self._ops: dict[Op, fx.Node] = {}
        self._values: dict[Value, fx.Node] = {}
        self._storages: dict[Storage, fx.Node] = {}

    def add(self, op: Op) -> fx.Node:
        call = op.call
        args, kwargs = call.bind([self.node_of(value) for value in op.inputs])
        target = call.target
        if call.declared is None and depends_on_values(call):
            target = _replayable(call)
        elif "pin_memory" in call.arguments:
            kwargs |= {"device": torch.device("meta")}
        node = self._ops[op] = self.graph.call_function(target, args, kwargs)
        return node

    def node_of(self, value: Value) -> fx.Node:
        if value not in self._values:
            self._values[value] = node = self._make(value)
            node.meta.setdefault("spec", value.spec)
        return self._values[value]

    def _make(self, value: Value) -> fx.Node:
        if value.op in self._ops:
            return self._result(value.op, value.place)
        storage = value.storage
        if storage not in self._storages:
            made_here = storage.op in self._ops
            self._storages[storage] = self._result(storage.op, storage.place) if made_here else self._outside(storage)  # type: ignore
        whole = self._storages[storage]
        if value.spec is storage.spec and not value.offset:
            return whole
        return self.graph.call_function(
            torch.ops.aten.as_strided.default, (whole, value.spec.shape, value.spec.stride, value.offset)
        )

    def _result(self, op: Op, place: int) -> fx.Node:
        node = self._ops[op]
        return self.graph.call_function(operator.getitem, (node, place)) if returns_several(op.call) else node

    def _outside(self, storage: Storage) -> fx.Node:
        name = storage.leaf.name if storage.leaf else ""
        if storage in self._inputs:
            node = self.graph.placeholder(re.sub(r"\W", "_", name) or f"input_{len(self._storages)}")
            node.meta["val"] = blank(storage.spec)
            return node
        parts = name.split(".") if name else [f"constant_{len(self._storages)}"]
        owner: Any = self._root
        for part in parts[:-1]:
            owner = owner._modules.setdefault(part, nn.Module())
        owner._buffers[parts[-1]] = blank(storage.spec)
        return self.graph.create_node("get_attr", ".".join(parts))


def _replayable(call: Any) -> Any:
    """An operator whose result depends on values cannot run on meta; there it gives what the trace saw."""

    def replay(*args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(each, torch.Tensor) and each.is_meta for each in args):
            return call.target(*args, **kwargs)
        blanks = [blank(spec) for spec in call.outputs]
        return blanks if returns_several(call) else blanks[0] if blanks else None

    replay.__name__ = replay.__qualname__ = call.name
    return replay
