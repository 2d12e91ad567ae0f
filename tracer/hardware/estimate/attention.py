"""Where the time of a step hangs on the choice of its fused attention kernel."""

from collections.abc import Callable

from tracer.analysis.ledger import Ledger
from tracer.graph.kernels import Heads, Kernel, Transfer
from tracer.hardware.kernel_times import KernelTimer

_NOTABLE = 0.1  # of the kernels' time
DENSE_MASK = (
    "Attention reads a mask tensor, so it computes the masked pairs too. A kernel that takes the mask as a rule skips "
    "them, and a step under cp is given one. For a transformers model, try --set attn_implementation=flex_attention."
)
_BETWEEN_KERNELS = (
    "Attention is timed between its usual kernels: torch's default, cuDNN, takes about 0.7 of that time, and "
    "flash-attn 2 about 1.2. Give yours with --attention-slowdown, or as a Device's attention_slowdown."
)


def attention_assumptions(ledger: Ledger, timer: KernelTimer) -> list[str]:
    device, calls = timer.peaks.device, timer.peaks.calls
    attention = [kernel for kernel in calls if isinstance(kernel.geometry, Heads) and kernel.cost.hardware_flops]

    def is_notable(part: Callable[[Kernel], float]) -> bool:
        """`part` gives the share of an attention kernel's time that counts."""
        if not any(map(part, attention)):
            return False
        each = timer.seconds([kernel for kernel in calls if not isinstance(kernel.geometry, Transfer)])
        seconds = sum(each[kernel] * calls[kernel] * part(kernel) for kernel in attention)
        return seconds > _NOTABLE * sum(each[kernel] * calls[kernel] for kernel in each)

    said = []
    if ledger.setup.mode in ("train", "forward", "prefill") and is_notable(_masked_share):
        said.append(DENSE_MASK)
    if (slowdown := device.attention_slowdown) != 1:
        given = f"Fused attention's arithmetic takes {slowdown:g} times its usual time, as given"
        said.append(f"{given}{', but no less than at the peak' * (slowdown < 1)}." if attention else _unused(slowdown))
    elif not said and timer.throttling and device.architecture == "sm90" and is_notable(lambda _: 1):
        said.append(_BETWEEN_KERNELS)  # they were compared on Hopper at its power limit, with no mask tensor
    return said


def _masked_share(kernel: Kernel) -> float:
    return kernel.cost.masked_run_flops / kernel.cost.hardware_flops


def _unused(slowdown: float) -> str:
    return f"The step has no fused attention, so the attention_slowdown of {slowdown:g} has no effect."
