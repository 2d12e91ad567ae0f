"""Runs one forward, decode or training step of a module on the meta device."""

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import CausalBias

from tracer.capture import caches, private, refusals, training
from tracer.capture.alone import Alone
from tracer.capture.borrow import Loan, add_scopes, kept_random_state, modules_of
from tracer.capture.declared import Declaration
from tracer.capture.environment import ONE_AT_A_TIME, explained, on_meta
from tracer.capture.escapes import make_real
from tracer.capture.layout import Parallel
from tracer.capture.prefill import prefill
from tracer.capture.recorder import KindOf, Recorder
from tracer.capture.records import FORWARD, INPUT, OPTIMIZER, UNWRITTEN, Leaf, Value
from tracer.capture.run import Run
from tracer.capture.structure import containers_of, find_layers, is_distributed

_ADVICE = (
    "Check the inputs and the length. If they work in a real run, that line cannot run on the meta device: give its "
    "module a rule with tracer.register_cost, or use tracer.record."
)


@dataclass(frozen=True)
class Built:
    """A module, and how the tensors that it made for itself on the meta device were computed."""

    module: nn.Module
    recipes: dict[int, tuple[Tensor, Value]] = field(default_factory=dict)  # by id
    clock: int = 0


@dataclass(frozen=True, kw_only=True)
class Step:
    mode: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs_given: bool
    dtype: torch.dtype | None = None
    autocast: torch.dtype | None = None
    loss: Callable[[Any], Tensor] | None = None
    recompute: bool = False
    optimizer: Callable[..., Any] | None = None
    grad_accum: int = 1
    parallel: Parallel | None = None
    stored_bytes: Mapping[str, int] = field(default_factory=dict)


def build(make: Callable[[], nn.Module], kind_of: KindOf) -> Built:
    """Construct a module with no weights. Its buffers' values stay at hand, to be computed if they are needed."""
    recorder = Recorder(kind_of)
    with explained(recorder, "Check the config or the factory."), on_meta(recorder, ()):
        module = make()
    known = [(reference(), value) for reference, value in recorder.tensors.values.values()]
    recipes = {id(t): (t, value) for t, value in known if t is not None and not isinstance(t, nn.Parameter)}
    recorder.tensors.close()
    return Built(module, recipes, recorder.clock())


class Capture:
    """One step of one module. After `run`, `loss` and `optimizer` say in words what was used."""

    def __init__(self, built: Built, step: Step, recorder: Recorder, declarations: Iterable[Declaration]) -> None:
        self.loss: str | None = None
        self.optimizer: str | None = None
        self._built, self._step, self._recorder, self._declarations = built, step, recorder, declarations
        self._model = built.module
        self._modules = modules_of(built.module)
        self._home = torch.device("cpu")  # where the model would really run
        self._run = Run(
            ops=[],
            storages=[],
            evaluator=recorder.evaluator,
            modules=list(self._modules),
            containers=containers_of(self._modules),
            layers=find_layers(self._modules),
            parameters={},
            assumptions=[],
        )
        self._device = _device_class(self._modules, step.parallel)(
            modules=self._modules,
            recorder=recorder,
            run=self._run,
            dtype=step.dtype,
            autocast=step.autocast,
            stored_bytes=step.stored_bytes,
            is_training=step.mode == "train",
            parallel=step.parallel,
        )

    @property
    def parallel(self) -> Parallel | None:
        """The layout that was asked for, or that the model came with."""
        return self._device.parallel

    def run(self) -> Run:
        recorder, step = self._recorder, self._step
        recorder.start = self._built.clock
        recorder.locator.boundary = sys._getframe()
        loan = Loan(self._substitute)
        with ExitStack() as stack:
            stack.enter_context(ONE_AT_A_TIME)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(kept_random_state(self._note_randomness))
            stack.callback(lambda: make_real(recorder.constants, recorder.evaluator, self._home))
            stack.callback(recorder.close)
            stack.callback(loan.give_back)
            stack.enter_context(explained(recorder, _ADVICE))
            loan.take_modules(self._modules)
            args = tuple(loan.take(held, "input", f"input_{place}") for place, held in enumerate(step.args))
            kwargs = {name: loan.take(held, "input", name) for name, held in step.kwargs.items()}
            stack.enter_context(self._device.arranged(loan))
            add_scopes(self._modules, recorder.locator)
            with on_meta(recorder, self._declarations), torch.set_grad_enabled(step.mode == "train"):
                self._set_mode(step.mode == "train")
                {"forward": self._forward, "decode": self._decode, "train": self._train}[step.mode](args, kwargs)
                return recorder.finish(self._run)

    def _substitute(self, tensor: Tensor, leaf: Leaf) -> Tensor:
        recorder, step = self._recorder, self._step
        if id(tensor) in recorder.foreign:
            return recorder.foreign[id(tensor)][1]
        if not tensor.is_meta and self._home.type == "cpu":
            self._home = tensor.device
        if leaf.role == "parameter":
            return self._device.stand_in(tensor, leaf)
        if isinstance(tensor, CausalBias):  # a description of a mask, with no elements
            return tensor
        if private.local(tensor).shape != tensor.shape:
            raise recorder.refuse(
                f"{leaf.name} is a sharded DTensor, and only weights may be in a trace. Pass this rank's part as a "
                "plain tensor, or run the step under tracer.record."
            )
        is_default = leaf.role == "input" and not step.inputs_given
        double, value = recorder.stand_in(tensor, leaf, step.dtype, contiguous=is_default)
        if leaf.role == "input":
            self._run.inputs.append(value)
        elif (recipe := self._built.recipes.get(id(tensor))) and not recipe[1].offset:
            leaf.recipe, value.storage.origin = recipe[1].storage, recipe[1].storage.origin & ~UNWRITTEN
        return double

    def _end(self) -> None:
        self._device.finish()
        self._recorder.freeze()

    def _set_mode(self, is_training: bool) -> None:
        if any(module.training != is_training for module in self._modules.values()):
            for module in self._modules.values():
                module.__dict__.pop("train", None)  # an exported module refuses; its graph is fixed anyway
            with torch.no_grad():
                self._model.train(is_training)

    def _note_randomness(self) -> None:
        self._run.assumptions.append("The model draws from Python's or NumPy's generator. The trace shows one draw.")

    def _autocast(self) -> AbstractContextManager[Any]:
        dtype = self._step.autocast
        return nullcontext() if dtype is None else torch.autocast("cuda", dtype=dtype)

    def _values(self, tensors: Iterable[Tensor]) -> list[Value]:
        return [self._recorder.value_of(tensor) for tensor in tensors]

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        run, recorder = self._run, self._recorder
        recorder.begin()
        with recorder.locator.during(FORWARD), self._autocast():
            output = self._model(*args, **kwargs)
        run.outputs = self._values(caches.held_tensors(output))
        run.cache_after = self._values(caches.cache_tensors(output))
        run.encoder_cache = self._values(caches.encoder_cache_tensors(output))
        for value in run.outputs:
            if value.storage.origin & UNWRITTEN and value.storage.op and value not in run.cache_after:
                raise recorder.refuse(refusals.unwritten(value))
        self._end()

    def _decode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        run = self._run
        if not self._step.inputs_given:
            prompt, kwargs = caches.split_prompt(self._model, kwargs)
            name = caches.token_argument(kwargs)
            if prompt[name].numel():
                with self._autocast():
                    filled = prefill(self._modules, run.layers, prompt, self._recorder.value_of)
                kwargs = caches.continuation(self._model, *filled, kwargs)
                del filled  # the prompt's logits are no part of the step
            kwargs[name] = kwargs[name].clone(memory_format=torch.contiguous_format)
            run.inputs = self._values([kwargs[name]])
            run.inputs[0].storage.leaf = Leaf("input", name)
        run.cache_before = self._values(caches.cache_tensors(kwargs))
        for value in run.cache_before:
            value.storage.origin |= INPUT
        self._forward(args, kwargs)

    def _train(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        run, recorder, step = self._run, self._recorder, self._step
        device, locator = self._device, recorder.locator
        if caches.caches_by_default(self._model):
            kwargs = {"use_cache": False} | kwargs
        if step.recompute:
            training.checkpoint_blocks([self._modules[path] for path in run.layers] or [self._model])
        owners = {id(weight): parameter.module for weight, parameter in device.weights.items()}
        locator.owner_of = lambda weight: owners.get(id(weight), "")
        recorder.begin()
        with locator.during(FORWARD), locator.following_autograd():
            self._micro_batch(args, kwargs)
            if step.grad_accum > 1:  # from the second on, micro-batches are alike: they add to the gradients
                start = recorder.clock()
                self._micro_batch(args, kwargs)
                run.repeated, run.repeats = range(start, recorder.clock()), step.grad_accum - 1
        updated = device.exchange_gradients()
        run.gradients = {value.storage for value in self._values(device.gradients())}
        if step.optimizer and updated:
            optimizer = step.optimizer(updated)
            optimizer.step()  # unrecorded: the first step allocates the state, and later ones are what a run is made of
            with locator.during(OPTIMIZER):
                optimizer.step()
                device.exchange_weights()
            state = caches.held_tensors(list(optimizer.state.values()))
            run.optimizer_state = {value.storage for value in self._values(state)}
            self.optimizer = training.recipe(optimizer, updated)
        self._end()

    def _micro_batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        first = next(caches.held_tensors((args, kwargs)), None)
        tokens = first if first is not None and not first.is_floating_point() else None
        with self._autocast():
            loss, self.loss = training.loss_of(self._model(*args, **kwargs), self._step.loss, tokens)
        seed = torch.ones_like(loss)
        private.run_backward((loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True)


def _device_class(modules: dict[str, nn.Module], parallel: Parallel | None) -> type[Alone]:
    if parallel is None and not is_distributed(modules):
        return Alone
    from tracer.capture.sharding.rank import Rank

    return Rank
