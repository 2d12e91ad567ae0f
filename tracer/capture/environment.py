"""Everything that is switched on for the length of a trace, and switched off after it."""

import gc
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from threading import RLock
from typing import Any

import torch

from tracer.capture import private, refusals
from tracer.capture.autocast import cuda_autocast_rules
from tracer.capture.declared import Declaration, declared_kernels
from tracer.capture.functions import OnMeta
from tracer.capture.packages import attention_packages
from tracer.capture.recorder import Recorder
from tracer.capture.redirect import redirected
from tracer.capture.sites import failing_site
from tracer.errors import TraceError

ONE_AT_A_TIME = RLock()  # a trace borrows the user's module and redirects functions


@contextmanager
def on_meta(recorder: Recorder, declarations: Iterable[Declaration]) -> Iterator[None]:
    """Inside, torch code runs on the meta device as it would run eagerly on CUDA, and is recorded."""
    functions = OnMeta(recorder)
    with ExitStack() as stack:
        stack.enter_context(ONE_AT_A_TIME)
        stack.enter_context(eagerly())
        stack.enter_context(cuda_autocast_rules())
        stack.enter_context(_meta_as_accelerator())
        stack.enter_context(attention_packages(recorder.locator))
        stack.enter_context(declared_kernels(recorder, declarations, functions.handlers))
        stack.callback(private.FUSED.switch, False)
        private.FUSED.switch(True)
        with recorder, functions:
            yield


@contextmanager
def eagerly() -> Iterator[None]:
    """Compiled code runs as the Python that it was compiled from, and torch's transformer layers part by part."""
    with torch.compiler.set_stance("force_eager"), redirected(torch.backends.mha.get_fastpath_enabled, lambda _: False):
        yield


@contextmanager
def undisturbed() -> Iterator[None]:
    """No warnings, none of the caller's modes, and no garbage collection, which would free tensors at odd times."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"), private.suspend_dispatch_modes():
            yield
    finally:
        if collecting:
            gc.collect(1)  # one scan makes the new graph old; left alone, it would be scanned twice
            gc.enable()


@contextmanager
def explained(recorder: Recorder, advice: str) -> Iterator[None]:
    """Whatever goes wrong inside comes out as a `TraceError` that says where."""
    try:
        yield
    except Exception as error:
        if recorder.refusal is not None:
            raise recorder.refusal from None
        if isinstance(error, TraceError):
            raise
        where = str(failing_site(error))
        if "data pointer" in str(error) or "triton" in type(error).__module__ or _passes_through(error, "triton"):
            raise TraceError(refusals.raw_kernel(f"{where} needs a tensor's memory")) from error
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise TraceError(f"{where} fails with {type(error).__name__}: {cause}. {advice}") from error
    if recorder.refusal is not None:  # the model caught it, and took a path that a real run would not
        raise recorder.refusal


def _passes_through(error: Exception, package: str) -> bool:
    entry: Any = error.__traceback__
    while entry is not None and not entry.tb_frame.f_globals.get("__name__", "").startswith(package):
        entry = entry.tb_next
    return entry is not None


@contextmanager
def _meta_as_accelerator() -> Iterator[None]:
    """Optimizers and gradient clipping take their multi-tensor and fused paths, as on CUDA."""
    with ExitStack() as stack:
        for supported_devices in private.SUPPORTED_DEVICE_LISTS:
            stack.enter_context(redirected(supported_devices, _with_meta))
        yield


def _with_meta(supported_devices: Any) -> list[str]:
    return [*supported_devices(), "meta"]
