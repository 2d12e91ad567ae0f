"""The dispatch mode that records every operator.

Meta kernels are slow, and a model makes the same few calls again and again. So each distinct call is run once, and
from then on its outputs are made straight from their specs. The model's own Python always runs in full.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import ref

import torch
from torch import Tensor, empty_strided

from tracer.capture import calls, private
from tracer.capture.calls import ALLOCATE, IN_PLACE, REBUILD, VIEW, Plan
from tracer.capture.guesses import Guesses
from tracer.capture.meta_kernels import depends_on_values, run_on_meta
from tracer.capture.records import SETUP, UNWRITTEN, Call, Leaf, Op, TensorSpec, Value, replace_leaves
from tracer.capture.run import Run
from tracer.capture.sites import Locator
from tracer.capture.tensors import META, Tensors, has_values
from tracer.capture.values import Evaluator
from tracer.errors import TraceError
from tracer.limits import MAX_OPERATORS

KindOf = Callable[[str], str | None]  # an operator's kind, if it has a cost rule
_LIFT = torch.ops.aten.lift_fresh.default
_COPIES = frozenset({"_to_copy", "clone", "copy", "cat", "stack", "constant_pad_nd", "repeat"})
_PLAIN = frozenset({int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format})


class Recorder(private.DispatchMode):
    """Runs everything on the meta device, whatever device the code asks for."""

    def __init__(self, kind_of: KindOf, start: int = 0) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.start = start  # the index of ops[0]
        self.tensors = Tensors(self.clock)
        self.locator = Locator()
        self.evaluator = Evaluator()
        self.guesses = Guesses()
        self.refusal: TraceError | None = None  # kept in case the model catches it
        self.custom_operators: dict[str, Callable[..., Any]] = {}  # each stands in for an operator, by name
        self.foreign: dict[int, tuple[Tensor, Tensor]] = {}  # by id: a real tensor and its stand-in
        self.memoise = True
        self._kind_of = kind_of
        self._plans: dict[tuple[Any, ...], Plan] = {}  # by call
        self._outcomes: dict[tuple[Any, ...], Plan] = {}  # by call and result, for calls that must run each time

    def clock(self) -> int:
        return self.start + len(self.ops)

    def begin(self) -> None:
        """The step starts here: what ran before only prepared it."""
        self.start, self.ops = self.clock(), []
        self.tensors.storages = [storage for storage in self.tensors.storages if storage.freed is None]

    def freeze(self) -> None:
        """The step ends here: what is still alive counts as alive to its end."""
        self.tensors.close()

    def finish(self, run: Run) -> Run:
        run.ops = [op for op in self.ops if op.site.phase != SETUP]
        run.storages = self.tensors.storages
        run.assumptions += self.guesses.assumptions
        run.followed_routing = self.guesses.followed_routing
        return run

    def close(self) -> None:
        self.tensors.close()
        self.foreign.clear()
        self.locator.boundary = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(private.dispatches_itself, types)):
            return NotImplemented  # a subclass such as DTensor turns the call into plain ones first
        parts: list[Any] = [id(func)]
        inputs: list[Value] = []
        all_known = self._flatten(args, parts, inputs)
        if kwargs:
            parts += kwargs
            all_known &= self._flatten(kwargs.values(), parts, inputs)
        if not all_known:
            return self._with_strangers(func, args, kwargs or {})
        key = tuple(parts)
        plan = self._plans.get(key)
        if plan is None:
            return self._study(func, args, kwargs or {}, key, inputs)

        call, how = plan.call, plan.how
        if how == VIEW:
            result = plan.recipe(*args, **kwargs) if kwargs else plan.recipe(*args)
            view = Value(self.append(call, inputs), 0, call.outputs[0], inputs[0].storage, result.storage_offset())
            self.tensors.values[id(result)] = (ref(result), view)
        elif how == ALLOCATE:
            spec = call.outputs[0]
            result = empty_strided(spec.shape, spec.stride, dtype=plan.recipe, device=META)
            private.forbid_data_pointer(result)
            op = self.append(call, inputs)
            self.tensors.allocated(result, op, 0, spec, self._origin(plan, op))
        else:
            if how == IN_PLACE:
                result = args[0]
            elif how == REBUILD:
                result = replace_leaves(plan.recipe, TensorSpec, calls.blank)
            else:
                result = func(*args, **kwargs or {})
            self.commit(plan, inputs, result)
        return result

    def append(self, call: Call, inputs: Iterable[Value]) -> Op:
        ops = self.ops
        count = len(ops)
        if count >= MAX_OPERATORS:
            raise self.refuse(f"The model ran more than {MAX_OPERATORS:,} operators. Trace a shorter sequence.")
        op = Op(call, tuple(inputs), None, self.start + count, None)  # type: ignore[arg-type]
        self.locator.place(op)
        ops.append(op)
        return op

    def commit(self, plan: Plan, inputs: Sequence[Value], result: Any) -> Op:
        """Record an operator, what it wrote and what it returned."""
        call = plan.call
        op = self.append(call, inputs)
        origin = 0 if call.is_view else self._origin(plan, op)
        for storage in {inputs[place].storage for place in call.mutated}:
            if storage.leaf is None or storage.leaf.role != "parameter":  # an updated weight is still a weight alone
                storage.origin = storage.origin & ~UNWRITTEN | origin
            storage.writes = storage.writes or []
            storage.writes.append(op)
        for place, (tensor, alias) in enumerate(zip(calls.tensors_in(result), plan.aliases, strict=True)):
            spec = call.outputs[place]
            if alias is None:
                self.tensors.allocated(tensor, op, place, spec, origin)
                if tensor.is_meta:
                    private.forbid_data_pointer(tensor)
            else:
                storage = inputs[alias].storage
                self.tensors.bind(tensor, Value(op, place, spec, storage, int(tensor.storage_offset())))
                if not storage.nbytes:  # an empty out= tensor has been resized
                    storage.spec, storage.nbytes = spec, tensor.untyped_storage().nbytes()
        return op

    def counterpart(self, tensor: Tensor) -> Tensor:
        """The tensor itself if it belongs to this recording, else what stands in for it."""
        return tensor if self.tensors.find(tensor) else self._introduce(tensor)

    def value_of(self, tensor: Tensor) -> Value:
        value = self.tensors.find(tensor) or self.tensors.find(self._introduce(tensor))
        assert value is not None
        return value

    def read(self, tensor: Tensor) -> Tensor:
        """The real values of a tensor, because the model's Python looks at them."""
        with private.unrecorded():
            value = self.value_of(tensor)
            try:
                self.guesses.note(value.storage.origin, self.locator.here)
                return self.evaluator.value(value).clone()
            except TraceError as error:
                raise self.refuse(f"{self.locator.here()} reads a tensor's values. {error}") from None

    def stand_in(
        self, tensor: Tensor, leaf: Leaf, dtype: torch.dtype | None = None, contiguous: bool = False
    ) -> Tensor:
        """A meta tensor that takes the place of `tensor`. Call it under `private.unrecorded()`."""
        if tensor.layout != torch.strided or tensor.is_nested:
            raise self.refuse(f"{leaf.name} is a sparse or nested tensor, which has no cost rules. Make it dense.")
        dtype = dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype
        if contiguous:
            double = torch.empty(tensor.shape, dtype=dtype, device=META)
        else:
            double = empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=META)
        if leaf.role == "parameter":
            double = private.make_subclass(torch.nn.Parameter, double, tensor.requires_grad)
        elif tensor.requires_grad:
            double.requires_grad_()
        if has_values(tensor) and not leaf.trainable:
            leaf.content = tensor
        self.tensors.adopt(double, leaf)
        self.foreign[id(tensor)] = (tensor, double)
        return double

    def refuse(self, message: str) -> TraceError:
        self.refusal = self.refusal or TraceError(message)
        return self.refusal

    def _flatten(self, items: Iterable[Any], key: list[Any], inputs: list[Value]) -> bool:
        """Extend the memo key and the inputs. False if some tensor is a stranger."""
        all_known = True
        for item in items:
            kind = type(item)
            if kind in _PLAIN:
                key.append(item)
            elif kind is list:
                if item and type(item[0]) is int and type(item[-1]) is int:
                    key.append(tuple(item))
                else:
                    key.append((kind, len(item)))
                    all_known &= self._flatten(item, key, inputs)
            elif isinstance(item, Tensor):
                entry = self.tensors.values.get(id(item))
                if entry is None or entry[0]() is not item:
                    all_known = False
                else:
                    inputs.append(entry[1])
                    key.append(entry[1].spec)
            else:  # 1, 1.0 and True are equal, but promote differently
                key.append((kind, item if kind is float or kind is bool or kind is complex else id(item)))
        return all_known

    def _origin(self, plan: Plan, op: Op) -> int:
        origin = 0
        for value in op.inputs:
            origin |= value.storage.origin
        if origin & UNWRITTEN:
            origin = self._check_written(op, origin)
        return origin if plan.derive is None else plan.derive(origin)

    def _check_written(self, op: Op, origin: int) -> int:
        call = op.call
        ignored = {*call.mutated, *([0] if call.arguments.get("beta") == 0 else [])}
        for place, value in enumerate(op.inputs):
            if value.storage.origin & UNWRITTEN and place not in ignored and op.site.phase != SETUP:
                if call.name in ("_to_copy", "clone"):
                    return origin
                if not (calls.reads_only_shapes(call) or call.name in _COPIES or call.declared):
                    raise self.refuse(unwritten_message(value))
        return origin & ~UNWRITTEN

    def _with_strangers(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is _LIFT:  # torch.tensor(...): a constant
            return self._introduce(args[0], keep=False)
        with private.without_function_modes():
            args, kwargs = replace_leaves((args, kwargs), Tensor, self.counterpart)
        return self.__torch_dispatch__(func, (), args, kwargs)

    def _introduce(self, tensor: Tensor, keep: bool = True) -> Tensor:
        """The tensor to run with in place of one that was not made in this recording."""
        if id(tensor) in self.foreign:
            return self.foreign[id(tensor)][1]
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        leaf = Leaf("parameter" if is_parameter else "constant", "", trainable=is_parameter and tensor.requires_grad)
        with private.unrecorded():
            double = self.stand_in(tensor, leaf)
        if not keep:
            del self.foreign[id(tensor)]
        return double

    def _study(self, func: Any, args: Any, kwargs: dict[str, Any], key: tuple[Any, ...], inputs: list[Value]) -> Any:
        """Run a call for which there is no plan."""
        call = calls.describe(func, args, kwargs, [value.spec for value in inputs])
        if call.arguments.get("sparse") and self.locator.differentiating:
            raise self.refuse("Sparse gradients have no cost rules. Build the embedding with sparse=False.")
        if call.op in self.custom_operators:
            with self:
                return self.custom_operators[call.op](func, *args, **kwargs)
        kind = self._kind_of(call.op)
        is_free = func.is_view or torch.Tag.inplace_view in func.tags or call.name == "_unsafe_view"
        if private.is_composite(func) or (kind is None and not is_free):
            return self._decompose(call, args, kwargs)
        with private.without_function_modes():
            result = self._execute(call, args, kwargs)
            plan = calls.make_plan(call, calls.tensors_in((args, kwargs)), result, self.tensors, kind)
        if self.memoise and not depends_on_values(call):
            self._plans[key] = plan
        else:
            plan = self._outcomes.setdefault((key, call.outputs, plan.aliases), plan)
        self.commit(plan, inputs, result)
        return result

    def _execute(self, call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
        return run_on_meta(call, args, kwargs, self.read)

    def _decompose(self, call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
        func = call.target
        decomposition = func.decompose if private.is_composite(func) else private.decomposition_of(func)
        with self:
            result = NotImplemented if decomposition is None else decomposition(*args, **kwargs)
        if result is NotImplemented:
            raise self.refuse(
                f"{self.locator.here()} calls {call.op}, which has no cost rule. Add one:\n"
                + rule_example(f"torch.ops.{call.op}")
            )
        return result


def rule_example(target: str) -> str:
    return (
        f'\n    @tracer.register_cost({target}, kind="elementwise", output=lambda x, *rest: torch.empty_like(x))\n'
        "    def cost(x, *rest):  # the kernel's arguments, as meta tensors\n"
        "        return tracer.Cost(vector_flops=x.numel(), bytes_read=x.nbytes, bytes_written=x.nbytes)\n"
    )


def raw_kernel_message(finding: str) -> str:
    return (
        f"{finding}, so a raw kernel (Triton, a C extension) must have run unseen. Give the function, module class "
        "or autograd.Function that launches it a cost rule:\n" + rule_example("my_kernel")
    )


def unwritten_message(value: Value) -> str:
    maker = value.storage.op
    where = f"{maker.site} allocates" if maker else "The model holds"
    return raw_kernel_message(f"{where} a {value.spec} tensor that is read although no operator wrote it")
