"""The bytes of weights that are stored in fewer bits than they are computed in."""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Quantization:
    name: str

    def stored_bytes(self, module: nn.Module) -> dict[str, int]:
        raise NotImplementedError
