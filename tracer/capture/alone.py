"""A model on one device: its weights are whole, and it exchanges nothing. `sharding.rank.Rank` builds on this."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from tracer.capture.borrow import Loan
from tracer.capture.layout import Parallel
from tracer.capture.recorder import Recorder
from tracer.capture.records import Leaf
from tracer.capture.run import Parameter, Run


@dataclass(kw_only=True)
class Alone:
    modules: dict[str, nn.Module]
    recorder: Recorder
    run: Run
    dtype: torch.dtype | None = None
    autocast: torch.dtype | None = None
    stored_bytes: Mapping[str, int] = field(default_factory=dict)
    is_training: bool = False
    parallel: Parallel | None = None
    weights: dict[Tensor, Parameter] = field(default_factory=dict)  # the stand-ins

    @property
    def model(self) -> nn.Module:
        return self.modules[""]

    def stand_in(self, tensor: Tensor, leaf: Leaf) -> Tensor:
        double, value = self.recorder.stand_in(tensor, leaf, self.dtype)
        name, numel = leaf.name, tensor.numel()
        stored = self.stored_bytes.get(name, value.storage.nbytes)
        parameter = Parameter(name, name.rpartition(".")[0], numel, leaf.trainable, value, stored, numel)
        self.run.parameters[value.storage] = self.weights[double] = parameter
        return double

    @contextmanager
    def arranged(self, loan: Loan) -> Iterator[None]:
        """The borrowed model, laid out as the step needs it."""
        yield

    def gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.weights if weight.grad is not None]

    def exchange_gradients(self) -> list[Tensor]:
        """After the last micro-batch. Returns the weights that this device updates."""
        return [weight for weight in self.weights if weight.grad is not None]

    def exchange_weights(self) -> None:
        """After the update."""

    def finish(self) -> None:
        """After the step, while its tensors are still known."""
