"""Messages for kernels that have no cost rule. Each shows the lines that add one."""

import gc
import inspect
import sys
from collections.abc import Iterable, Iterator
from traceback import walk_stack, walk_tb
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.autograd.function import FunctionCtx

from tracer.capture.recording.sites import Scoped, is_generated
from tracer.graph.calls import Call
from tracer.graph.nodes import Site, Value

_LAUNCH_MACHINERY = ("torch", "tracer", "triton", "contextlib")


def _example(target: str) -> str:
    """Each `...` is what a trace cannot know. A rule that still has one is refused."""
    return (
        f"\n    tracer.register_cost({target}, like=...)\n"
        "like is a function or module that computes the same from the same arguments in plain PyTorch. It gives the "
        "FLOPs, the result and the backward. If there is none, give a formula:"
        f"\n\n    @tracer.register_cost({target}, kind=..., output=...)\n"
        "    def cost(*args, **kwargs):  # the kernel's arguments, as meta tensors\n"
        "        return tracer.Cost(matmul_flops=..., vector_flops=...)\n\n"
        'Fill in each "...". kind is such as "matmul", "conv" or "elementwise". output is a function from the same '
        "arguments to empty tensors like the result. A multiply-add is 2 matmul_flops.\n"
    )


def no_rule(site: Site, call: Call) -> str:
    return f"{site} calls {call.op}, which has no cost rule. Add one:" + _example(f"torch.ops.{call.op}")


def raw_kernel(finding: str, error: BaseException | None = None) -> str:
    """For a launch that is under way, or that has ended in `error`."""
    frames = reversed(list(walk_tb(error.__traceback__))) if error else walk_stack(sys._getframe())
    launchers = list(_launchers(frames))
    functions = [name for name, is_function in launchers if is_function]  # one of these also covers the backward
    return _unseen(finding, functions[-1] if functions else next((name for name, _ in launchers), None))


def _launchers(frames: Iterable[tuple[FrameType, int]]) -> Iterator[tuple[str, bool]]:
    """From the launch out to its module, what was given tensors; and whether that is an `autograd.Function`."""
    for frame, line in frames:
        code = frame.f_code
        if code is Scoped.__call__.__code__:
            return
        is_machinery = str(frame.f_globals.get("__name__")).partition(".")[0] in _LAUNCH_MACHINERY
        if is_machinery or is_generated(frame) or not any(isinstance(each, torch.Tensor) for each in _held(frame)):
            continue
        name = _launcher(code.co_filename, line, or_caller=False) or _local_launcher(code.co_filename, line)
        if name:
            first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            yield name, isinstance(first, FunctionCtx) and code.co_name in ("forward", "backward")


def _held(frame: FrameType) -> Iterator[Any]:
    for each in frame.f_locals.values():
        yield from each if type(each) is tuple else [each]


def unwritten(value: Value) -> str:
    maker = value.storage.op
    where = f"{maker.site} allocates" if maker else "The model holds"
    finding = f"{where} a {value.spec} tensor that is read although no operator wrote it"
    file, line = (maker.site.file, maker.site.line) if maker else ("", 0)
    return _unseen(finding, _launcher(file, line, or_caller=True) or _local_launcher(file, line))


def _unseen(finding: str, launcher: str | None) -> str:
    named = launcher or "the function, module class or autograd.Function that launches it"
    return f"{finding}, so a raw kernel (Triton, a C extension) must have run unseen. Give {named} a cost rule:" + (
        _example(launcher or "...")
    )


def _launcher(file: str, line: int, *, or_caller: bool) -> str | None:
    """What to register for a launch at this line, as its user would write it."""
    for module in sorted(sys.modules.values(), key=lambda each: each is sys.modules.get("__main__")):  # aliases last
        names = getattr(module, "__dict__", {})
        if names.get("__file__") == file or names.get("__name__") == "__main__":  # a notebook's cells have no one file
            defined = [each for each in _definitions(names) if each[2].co_filename == file]
            for name, owner, code in defined:
                if _has_line(code, line):
                    # An autograd.Function that calls it also covers the backward.
                    callers = (each for each, kind, other in defined if _is_function(kind) and name in other.co_names)
                    name = next(callers, name) if or_caller and not isinstance(owner, type) else name
                    return name if names["__name__"] == "__main__" else f"{names['__name__']}.{name}"
    return None


def _local_launcher(file: str, line: int) -> str | None:
    """One that is defined inside a function, by the name that it has there."""
    functions = (each for each in gc.get_objects() if type(each) is FunctionType)
    codes = (each.__code__ for each in functions if each.__code__.co_filename == file)
    names = (code.co_qualname.rpartition("<locals>.")[2] for code in codes if _has_line(code, line))
    return next((name.removesuffix(".forward").removesuffix(".backward") for name in names if "<" not in name), None)


def _has_line(code: CodeType, line: int) -> bool:
    return any(number == line for *_, number in code.co_lines())


def _is_function(held: Any) -> bool:
    return isinstance(held, type) and issubclass(held, torch.autograd.Function)


def _definitions(names: dict[str, Any]) -> Iterator[tuple[str, Any, CodeType]]:
    """Each name that can be registered, with what it stands for and its code."""
    for name, held in list(names.items()):
        if inspect.isfunction(held):
            yield name, held, _code(held)
        elif isinstance(held, type):
            whole = ("forward", "backward") if _is_function(held) else ("forward",) * issubclass(held, nn.Module)
            for method in vars(held):
                function = getattr(held, method, None)
                if inspect.isfunction(function):
                    called, owner = (name, held) if method in whole else (f"{name}.{method}", function)
                    yield called, owner, _code(function)


def _code(function: Any) -> CodeType:
    return getattr(inspect.unwrap(function), "__code__", function.__code__)
