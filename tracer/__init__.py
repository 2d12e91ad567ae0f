"""Exact FLOPs, bytes and memory of any PyTorch model, without weights or a GPU.

>>> import tracer
>>> tracer.trace("gpt2", 1024).params
124439808
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tracer.api import trace as trace
    from tracer.capture.layout import Parallel as Parallel
    from tracer.comparison import compare as compare
    from tracer.costs.cost import Cost as Cost
    from tracer.costs.custom import register_cost as register_cost
    from tracer.errors import TraceError as TraceError
    from tracer.hardware.devices import Device as Device
    from tracer.length_scaling import scaling as scaling
    from tracer.planning import plan as plan
    from tracer.recording import record as record
    from tracer.result import Trace as Trace
    from tracer.saving import load as load

# Each name is imported on first use, so that `tracer --help` and `tracer.load` never wait for torch.
_HOMES = {
    "Cost": "costs.cost",
    "Device": "hardware.devices",
    "Parallel": "capture.layout",
    "Trace": "result",
    "TraceError": "errors",
    "compare": "comparison",
    "load": "saving",
    "plan": "planning",
    "record": "recording",
    "register_cost": "costs.custom",
    "scaling": "length_scaling",
    "trace": "api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tracer' has no attribute {name!r}")
    return getattr(import_module(f"tracer.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
