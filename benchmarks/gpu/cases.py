"""The steps that are run on a GPU, each as the arguments of its trace."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch

import tracer
from tracer import Parallel

FUSED_ADAMW = partial(torch.optim.AdamW, lr=1e-5, fused=True)
MIXED = {"dtype": "float32", "autocast": "bfloat16"}


@dataclass(frozen=True)
class Case:
    model: str
    seq_len: int | None
    batch_size: int
    layers: int | None = None  # that the model is cut to
    changes: dict[str, Any] = field(default_factory=dict)  # to the options of a bfloat16 training step
    compiled: Literal["blocks", "whole"] | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {"mode": "train", "dtype": "bfloat16", "optimizer": FUSED_ADAMW} | self.changes

    @property
    def overrides(self) -> dict[str, int]:
        return {"num_hidden_layers": self.layers} if self.layers else {}

    @property
    def name(self) -> str:
        model = f"{self.model} ({self.layers} layers)" if self.layers else self.model
        shape = f"{self.batch_size} x {self.seq_len}" if self.seq_len else f"batch {self.batch_size}"
        changes = [_in_words(*change) for change in self.changes.items() if change[0] != "dtype"]
        return ", ".join([model, shape, *changes, *[f"compiled {self.compiled}"] * bool(self.compiled)])

    def trace(self) -> tracer.Trace:
        t = tracer.trace(self.model, self.seq_len, batch_size=self.batch_size, overrides=self.overrides, **self.options)
        return t.tuned if self.compiled else t


def _in_words(option: str, value: Any) -> str:
    if isinstance(value, Parallel):
        sizes = {axis: getattr(value, axis) for axis in ("fsdp", "tp", "cp", "ep")}
        return " ".join(f"{axis} {size}" for axis, size in sizes.items() if size > 1)
    words = {"mode": value, "optimizer": "foreach AdamW", "grad_accum": f"{value} micro-batches"}
    return words.get(option) or ("selective" if value == "selective" else option)


def rank(recompute: bool | str = False, **sizes: int) -> dict[str, Any]:
    recipe = {"recompute": recompute} if recompute else {}
    return MIXED | recipe | {"parallel": Parallel(**sizes)}


ONE_DEVICE = [
    Case("gpt2", 1024, 16, changes=MIXED),
    Case("llama-3.2-1b", 2048, 4),
    Case("llama-3.2-1b", 2048, 8, changes={"recompute": True}),
    Case("llama-3.2-1b", 2048, 4, changes={"recompute": "selective"}),
    Case("llama-3.2-1b", 2048, 4, changes=MIXED),
    Case("llama-3.2-1b", 512, 1, changes={"optimizer": torch.optim.AdamW}),
    Case("llama-3.2-1b", 2048, 2, changes={"grad_accum": 3}),
    Case("llama-3.2-1b", 8192, 2, changes={"mode": "forward"}),
    Case("llama-3.2-1b", 8192, 16, changes={"mode": "decode"}),
    Case("qwen3-8b", 4096, 2, layers=8),
    Case("mistral-7b-v0.1", 8192, 1, layers=8),
    Case("gemma-2-9b", 2048, 2, layers=4),
    Case("qwen3-30b-a3b", 4096, 2, layers=4),
    Case("llama-3.3-70b", 4096, 2, layers=3),
    Case("llama-3.1-8b", 32768, 1, layers=4, changes={"recompute": True}),
    Case("bert-base", 512, 64),
    Case("t5-small", 512, 32),
    Case("vit-base", None, 256),
    Case("resnet-50", None, 256),
    Case("whisper-tiny", 128, 64),
]
RANKS = [
    Case("llama-3.1-8b", 8192, 1, changes=rank("selective", fsdp=8)),
    Case("llama-3.1-8b", 4096, 1, changes=rank(fsdp=64)),
    Case("llama-3.1-8b", 8192, 4, changes=rank(fsdp=8, tp=8)),
    Case("llama-3.3-70b", 8192, 4, layers=20, changes=rank(True, fsdp=32, tp=8)),
    Case("llama-3.1-8b", 65536, 1, layers=8, changes=rank(True, fsdp=2, cp=4)),
    Case("llama-3.2-1b", 32768, 1, changes=rank(cp=8)),
    Case("qwen3-30b-a3b", 4096, 1, layers=24, changes=rank(fsdp=16, ep=8)),
    Case("mixtral-8x7b", 4096, 2, layers=8, changes=rank(fsdp=8, tp=2, ep=8)),
]
COMPILED = [
    Case("llama-3.2-1b", 4096, 4, compiled="blocks"),
    Case("llama-3.1-8b", 8192, 2, layers=8, compiled="blocks"),
    Case("llama-3.3-70b", 4096, 2, layers=3, compiled="blocks"),
    Case("llama-3.1-8b", 32768, 1, layers=4, changes={"recompute": True}, compiled="blocks"),
    Case("qwen3-0.6b", 4096, 4, compiled="blocks"),
    Case("qwen3-30b-a3b", 4096, 2, layers=4, compiled="blocks"),
    Case("llama-3.1-8b", 8192, 1, changes=rank(fsdp=64), compiled="blocks"),
    Case("llama-2-7b", 4096, 4, layers=4, compiled="whole"),
    Case("gpt2-large", 1024, 32, layers=4, changes=MIXED, compiled="whole"),
]
GROUPS = {"one_device": ONE_DEVICE, "ranks": RANKS, "compiled": COMPILED}
