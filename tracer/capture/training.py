"""The parts of a training step that the model does not bring: loss, recomputation and optimizer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tracer.capture import fused
from tracer.capture.caches import held_tensors
from tracer.capture.sites import inside_checkpoint
from tracer.errors import TraceError, near_names

OptimizerChoice = str | Callable[..., torch.optim.Optimizer] | None


def loss_of(output: Any, given: Callable[[Any], Tensor] | None, tokens: Tensor | None) -> tuple[Tensor, str]:
    """The scalar to differentiate, and what it is in words. `tokens` are the model's input ids, if it takes any."""
    if given is not None:
        loss, words = given(output), "the given function"
    elif (own := _own_loss(output)) is not None:
        loss, words = own.mean() if own.dim() else own, "the model's own"
    else:
        outputs = [tensor for tensor in held_tensors(_logits(output)) if tensor.requires_grad]
        if outputs and tokens is not None and outputs[0].shape[:-1] == tokens.shape:
            logits = outputs[0].flatten(0, -2)  # [tokens, vocabulary]
            loss = nn.functional.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.int64))
            words = "cross-entropy at every position, as the model returns no loss"
        else:
            means = [tensor.mean() for tensor in outputs] or [torch.zeros(())]
            loss, words = sum(means[1:], means[0]), "the mean of the outputs, as the model returns no loss"
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise TraceError(f"loss= returned {found}. Return one number as a tensor, for example with .mean().")
    if not loss.requires_grad:
        raise TraceError(
            "The loss depends on nothing that needs a gradient, so there is no training step. Unfreeze some "
            "weights with requires_grad_(), or use mode='forward'."
        )
    return loss, words


def _own_loss(output: Any) -> Tensor | None:
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(named, Tensor):
        return named
    parts = output if isinstance(output, tuple | list) else [output]
    return next((part for part in parts if isinstance(part, Tensor) and not part.dim() and part.requires_grad), None)


def _logits(output: Any) -> Any:
    return output["logits"] if isinstance(output, Mapping) and "logits" in output else output


def checkpoint_blocks(blocks: list[nn.Module]) -> None:
    """Recompute each block in backward, unless the model does so itself. Only for borrowed modules."""
    for block in blocks:
        if isinstance(block, nn.ModuleList):  # a layer kept as a list of its parts
            checkpoint_blocks(list(block))
        else:
            block.__dict__["forward"] = partial(_checkpointed, block.forward)


def _checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled() or inside_checkpoint():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


class MixedPrecisionAdamW:
    """One fused kernel over float32 moments, and a float32 master copy of each 16-bit weight."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self.state: dict[Tensor, list[Tensor]] = {}

    def step(self) -> None:
        updated = [parameter for parameter in self._parameters if parameter.grad is not None]
        for parameter in updated:
            if parameter not in self.state:
                dtype = torch.promote_types(parameter.dtype, torch.float32)
                copies = 2 if dtype == parameter.dtype else 3
                self.state[parameter] = [torch.zeros(copies * parameter.numel(), dtype=dtype)]
        if updated:
            state = [tensor for parameter in updated for tensor in self.state[parameter]]
            with torch.no_grad():
                fused.adamw(updated, [parameter.grad for parameter in updated], state)


_NAMED: dict[str, Callable[..., Any]] = {
    "adamw": MixedPrecisionAdamW,
    "adam": MixedPrecisionAdamW,
    "sgd": partial(torch.optim.SGD, lr=0.1),
}


def optimizer_factory(choice: OptimizerChoice) -> Callable[..., Any] | None:
    if isinstance(choice, str):
        if choice.lower() not in (*_NAMED, "none"):
            raise TraceError(
                f"There is no optimizer named {choice!r}.{near_names(choice.lower(), _NAMED)} Use 'adamw', 'sgd', "
                "None, or a function from parameters to a torch.optim optimizer."
            )
        return _NAMED.get(choice.lower())
    if choice is not None and not callable(choice):
        raise TraceError(
            f"optimizer= got a {type(choice).__name__}, which is bound to real weights. Pass a function that makes "
            "one: optimizer=lambda parameters: torch.optim.AdamW(parameters, fused=True)."
        )
    return choice


def recipe(optimizer: Any, parameters: list[Tensor]) -> str:
    if isinstance(optimizer, MixedPrecisionAdamW):
        has_master = any(parameter.dtype.itemsize < 4 for parameter in parameters)
        return "AdamW with float32 moments" + (" and a float32 master copy" if has_master else "")
    return type(optimizer).__name__ + (" (fused)" if getattr(optimizer, "defaults", {}).get("fused") else "")
