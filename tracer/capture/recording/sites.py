"""Which module, phase and source line each operator belongs to."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from itertools import takewhile
from pathlib import Path
from threading import get_ident
from traceback import walk_stack, walk_tb
from types import CodeType, FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

from tracer.capture.isolation import private
from tracer.capture.isolation.interrupts import is_standard_library, pending, raise_pending
from tracer.capture.isolation.private import (
    autograd_number,
    current_autograd_node,
    current_backward_pass,
    next_autograd_number,
)
from tracer.graph.nodes import BACKWARD, FORWARD, INLINED, RECOMPUTE, SETUP, Op, Site

_TORCH = os.path.dirname(torch.__file__) + os.sep
_TRACER = str(Path(__file__).parents[2]) + os.sep
_CHECKPOINT = torch.utils.checkpoint.__file__
SCOPES = ("forward", "_compiled_call_impl")  # the attributes that `add_scopes` sets
_FAILED_IN = "_tracer_module"
_PRODUCTS = frozenset(
    """mm bmm addmm baddbmm convolution _int_mm _scaled_mm _scaled_mm_v2 _grouped_mm _scaled_grouped_mm gemm_4bit
    int8_linear_matmul int8_scaled_mm int8_mixed_scaled_mm""".split()
)
_LAYERS = (f"{_TORCH}nn{os.sep}", f"{_TORCH}optim{os.sep}")
_ENGINE = private.run_backward.__code__
_new_site = partial(tuple.__new__, Site)  # Site(...) takes three times as long


class _IsLibrary(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        self[file] = file.startswith((_TORCH, _TRACER))
        return self[file]


_is_library = _IsLibrary()


class _GradientSites(dict[Site, Site]):
    def __missing__(self, site: Site) -> Site:
        self[site] = site if site.phase == INLINED else _new_site((site.module, BACKWARD, site.file, site.line))
        return self[site]


class Locator:
    """Follows the run: the module being called, the phase, and the forward operator behind each autograd node."""

    def __init__(self) -> None:
        self.module = ""
        self.phase = SETUP
        self.differentiating = False  # whether autograd may run
        self.may_differentiate = False  # `differentiating` begins with the first autograd node
        self.boundary: FrameType | None = None  # the frame that started the run; source lines lie below it
        self.owner_of: Callable[[torch.Tensor], str] = lambda _: ""
        self.thread = get_ident()
        self.on_other_thread: Callable[[str], None] = lambda _: None  # told the path of a module that runs there
        self._sites: dict[Site, Site] = {}  # one object for each
        self._lines: dict[tuple[int, int], tuple[int, CodeType]] = {}  # by the code's id and the instruction
        self._gradient_sites = _GradientSites()
        self._causes: dict[int, Op] = {}
        self._numbered = 0
        self._in_function: str | None = None  # the module whose autograd.Function has yet to run its first product
        self._function_node = 0  # its number

    @property
    def is_constructing(self) -> bool:
        """A model is being built, and no step runs."""
        return self.phase == SETUP and self.boundary is None

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        outer, self.phase = self.phase, phase
        try:
            yield
        finally:
            self.phase = outer

    @contextmanager
    def following_autograd(self, *, on_demand: bool = False) -> Iterator[None]:
        self.differentiating, self.may_differentiate = not on_demand, on_demand
        self._numbered = next_autograd_number()
        try:
            with torch.autograd.set_multithreading_enabled(False):  # autograd numbers its nodes by thread
                yield
        finally:
            self.differentiating = self.may_differentiate = False

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For operators that run between the making of an autograd node and its own operator, as a hook's do."""
        outer, self._numbered = self._numbered, sys.maxsize
        try:
            yield
        finally:
            self._numbered = outer

    def place(self, op: Op) -> None:
        """Fill in the site of an operator that is running now, and its cause."""
        if self.may_differentiate and next_autograd_number() != self._numbered:
            self.differentiating, self.may_differentiate = True, False
        phase = self.phase
        if self.differentiating and phase == FORWARD:
            node = current_autograd_node()
            if node is None:
                phase = BACKWARD if current_backward_pass() >= 0 else FORWARD  # a callback may run at its end
            elif (frame := sys._getframe(3)).f_code is not _ENGINE and _is_recomputing(frame):
                phase = RECOMPUTE
            else:
                if pending:
                    raise_pending()
                op.cause = cause = self._causes.get(autograd_number(node))
                op.site = self._gradient_sites[cause.site] if cause else self._storing_site(node)
                return
        if self.differentiating:
            self._note_cause(op)
        op.site = self.here(phase, 4)

    def needs_causes(self) -> bool:
        """With gradients off: whether the next operators may have a cause, or be one.

        An `autograd.Function` takes a node's number even so, and most that do are never differentiated.
        """
        has_new_node = next_autograd_number() != self._numbered
        return has_new_node or self._in_function == self.module or current_backward_pass() >= 0

    def await_product(self) -> None:
        """The autograd node that was just made belongs to the next product, whatever operators come first."""
        if self._numbered < (number := next_autograd_number()):
            self._in_function, self._function_node = self.module, number - 1

    def _note_cause(self, op: Op) -> None:
        number = next_autograd_number()
        if self._numbered < number:
            if torch.is_grad_enabled():
                self._in_function = self._in_function if self._function_node == number - 1 else None
            elif (outermost := number - max(_function_depth(), 1)) >= self._numbered:  # inner ones have no backward
                self._in_function, self._function_node = self.module, outermost
        while self._numbered < number:  # autograd makes an operator's node just before the operator runs
            self._causes[self._numbered] = op
            self._numbered += 1
        if self._in_function == self.module and op.call.name in _PRODUCTS:
            self._causes[self._function_node], self._in_function = op, None

    def here(self, phase: str | None = None, own_frames: int = 2) -> Site:
        """The site of whatever is running now. The innermost `own_frames` are known to be tracer's."""
        if pending:
            raise_pending()
        frame: Any = sys._getframe(own_frames)
        boundary = self.boundary
        while _is_library[frame.f_code.co_filename]:
            frame = frame.f_back
            if frame is boundary or frame is None:
                frame = _first_in_torch(sys._getframe(2), boundary)
                break
        code = frame.f_code
        instruction = id(code), frame.f_lasti
        known = self._lines.get(instruction)
        if known is None:  # `f_lineno` reads the function's table of lines from its start
            known = self._lines[instruction] = frame.f_lineno, code
        site = _new_site((self.module, phase or self.phase, code.co_filename, known[0]))
        return self._sites.setdefault(site, site)

    def refused_site(self) -> Site:
        """As `failing_site`, for an error that is about to be raised."""
        in_run = takewhile(lambda each: each[0] is not self.boundary, walk_stack(sys._getframe()))
        return Site(self.module, self.phase, *_line_to_blame(reversed(list(in_run))))

    def _storing_site(self, node: Any) -> Site:
        """For a gradient that is being stored on its parameter."""
        return Site(self.owner_of(node.variable) if hasattr(node, "variable") else "", BACKWARD, "autograd", 0)


def _function_depth() -> int:
    """How many `autograd.Function`s are running, one within another, in the innermost module."""
    depth, frame = 0, sys._getframe(1)
    while frame.f_back is not None and frame.f_code is not Scoped.__call__.__code__:
        depth += frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",)
        frame = frame.f_back
    return depth


class Scoped:
    """A module's method that tells the locator when it runs."""

    __slots__ = ("__wrapped__", "_locator", "_path")

    def __init__(self, method: Callable[..., Any], path: str, locator: Locator) -> None:
        self.__wrapped__, self._path, self._locator = method, path, locator

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        locator = self._locator
        if get_ident() != locator.thread:
            locator.on_other_thread(self._path)
            return self.__wrapped__(*args, **kwargs)
        outer, locator.module = locator.module, self._path
        try:
            return self.__wrapped__(*args, **kwargs)
        except Exception as error:
            vars(error).setdefault(_FAILED_IN, self._path)
            raise
        finally:
            locator.module = outer

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A module that is copied during a run gets its plain method."""
        method = self.__wrapped__
        return deepcopy(getattr(method, "__wrapped__", method) if isinstance(method, partial) else method, memo)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


def failing_site(error: BaseException) -> Site:
    """The innermost module, and line of the model's own code, that an exception passed through."""
    return Site(vars(error).get(_FAILED_IN, ""), FORWARD, *_line_to_blame(walk_tb(error.__traceback__)))


def _line_to_blame(outermost_first: Iterable[tuple[FrameType, int]]) -> tuple[str, int]:
    lines = [(frame.f_code.co_filename, line) for frame, line in outermost_first if not is_generated(frame)]
    own = [each for each in lines if not _is_library[each[0]] and not is_standard_library(each[0])]
    users = [each for each in own if "-packages" not in each[0]]  # rather than those of an installed library
    return (users or own or [each for each in lines if each[0].startswith(_TORCH)] or lines)[-1]


def is_generated(frame: FrameType) -> bool:
    """Whether its code is a string that was run outside any module, as Triton's binder of a kernel's arguments is."""
    return frame.f_code.co_filename == "<string>" and "__name__" not in frame.f_globals


def own_fault(error: BaseException) -> str | None:
    """The line of tracer's that is to blame, if the error is a slip of its own and no complaint of torch's."""
    frames = list(walk_tb(error.__traceback__))
    frame, line = frames[-1]
    file = frame.f_code.co_filename
    is_slip = isinstance(error, AttributeError | KeyError | NameError | AssertionError | ImportError | StopIteration)
    is_relayed = _FAILED_IN in vars(error) or any(each.f_code.co_name.startswith("__torch_") for each, _ in frames)
    is_ours = file.startswith(_TRACER) and frame.f_code.co_name != "__getattr__" and (is_slip or not is_relayed)
    return f"{file.removeprefix(_TRACER)}:{line}" if is_ours else None


def inside_checkpoint() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename != _CHECKPOINT:
        frame = frame.f_back
    return frame is not None


def _is_recomputing(frame: FrameType | None) -> bool:
    """Whether forward code stands between `frame` and the autograd engine."""
    while frame is not None and (code := frame.f_code) is not _ENGINE:
        if code is _SCOPED or code.co_filename == _CHECKPOINT:
            return True
        frame = frame.f_back
    return False


def _first_in_torch(innermost: FrameType, boundary: FrameType | None) -> FrameType:
    """For a model made of torch's own layers alone, the line inside torch."""
    frame = innermost
    while not frame.f_code.co_filename.startswith(_LAYERS) and frame.f_back not in (None, boundary):
        frame = frame.f_back
    return frame


_SCOPED = Scoped.__call__.__code__


def add_scopes(modules: dict[str, nn.Module], locator: Locator) -> None:
    """Make each module announce itself, whether it is called (which runs its hooks) or its `forward` is."""
    for path, module in modules.items():
        state = module.__dict__
        if not isinstance(module, torch.jit.ScriptModule):
            state["forward"] = Scoped(module.forward, path, locator)
        if module._forward_hooks or module._forward_pre_hooks or module._compiled_call_impl or "forward" not in state:
            state["_compiled_call_impl"] = Scoped(module._call_impl, path, locator)
        else:
            state["_compiled_call_impl"] = None  # its calls need not be announced
