"""How a model is spread over devices."""

from dataclasses import dataclass

from tracer.errors import TraceError
from tracer.limits import MAX_DEVICES, checked_count


@dataclass(frozen=True)
class Parallel:
    """A layout of `dp * fsdp * tp` devices.

    `dp` replicates the model, `fsdp` shards its state by ZeRO stage `zero`, and `tp` splits each layer. Each of the
    `dp * fsdp` replicas takes its own batch.
    """

    dp: int = 1
    fsdp: int = 1
    tp: int = 1
    zero: int = 3

    def __post_init__(self) -> None:
        for name in ("dp", "fsdp", "tp"):
            object.__setattr__(self, name, checked_count(name, getattr(self, name), MAX_DEVICES))
        checked_count("dp * fsdp * tp", self.devices, MAX_DEVICES)
        if self.zero not in (1, 2, 3):
            raise TraceError(f"zero is {self.zero!r}, but the ZeRO stages are 1, 2 and 3. For none, use dp for fsdp.")

    @property
    def devices(self) -> int:
        return self.dp * self.fsdp * self.tp

    @property
    def replicas(self) -> int:
        return self.dp * self.fsdp
