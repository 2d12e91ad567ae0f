"""`record`: the user's own step, on the same rules as a trace."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from tracer import limits
from tracer.analysis.accounts import draw_up
from tracer.analysis.graph import make_graph
from tracer.analysis.ledger import Setup
from tracer.analysis.pricing import kind_of
from tracer.analysis.step import PricedStep
from tracer.capture.watching import Watch
from tracer.costs.custom import CUSTOM_RULES
from tracer.describe import describe_inputs, weights_dtype
from tracer.errors import TraceError
from tracer.result import Trace

Models = nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module]


@contextmanager
def record(model: Models, *others: nn.Module, tokens: int | None = None) -> Iterator[Trace]:
    """Record whatever runs in the block. It really runs, with all its effects; on meta models it runs as in `trace`.

    >>> import torch
    >>> layer = nn.Linear(8, 4, bias=False)
    >>> with record(layer) as t:
    ...     layer(torch.ones(2, 8)).sum().backward()
    >>> t.matmul_flops  # the product, and the gradient of its weight
    256

    Several models may be given, or a dict that names them. `tokens` is what the audit's rule is multiplied by; by
    default, those fed to the first model.
    """
    if tokens is not None:
        limits.checked_count("tokens", tokens, limits.MAX_SEQ_LEN * limits.MAX_BATCH_SIZE)
    models = _named(model, others)
    watch = Watch(models, kind_of, CUSTOM_RULES.values())
    result = Trace(None)
    with watch.running():
        yield result
    run, first = watch.run, next(iter(models.values()))
    tokens = tokens or watch.tokens or 1
    batch_size = watch.batch_size if tokens % watch.batch_size == 0 else 1
    setup = Setup(
        name=" + ".join(name or type(each).__name__ for name, each in models.items()),
        mode="train" if watch.has_backward else "forward",
        seq_len=tokens // batch_size,
        batch_size=batch_size,
        grad_accum=1,
        tokens=tokens,
        dtype=str(weights_dtype(first)).removeprefix("torch."),
        autocast=watch.autocast,
        inputs=describe_inputs(run.inputs),
        loss="your own" if watch.has_backward else None,
        optimizer=watch.optimizer,
        parallel=watch.parallel,
    )
    priced = PricedStep(run, setup)
    result._finish(draw_up(priced, [], has_window=True), partial(make_graph, priced))


def _named(model: Models, others: Sequence[nn.Module]) -> dict[str, nn.Module]:
    """One model keeps its own paths; several are told apart by their keys, or by their class names."""
    if isinstance(model, Mapping):
        named = {str(name): each for name, each in model.items()}
    else:
        listed: list[Any] = [*model, *others] if isinstance(model, list | tuple) else [model, *others]
        classes = [type(each).__name__ for each in listed]
        names = [f"{name}_{place}" if classes.count(name) > 1 else name for place, name in enumerate(classes)]
        named = dict(zip(names if len(listed) > 1 else [""], listed, strict=False))
    if not named or not all(isinstance(each, nn.Module) for each in named.values()):
        raise TraceError("record takes the nn.Modules that your block runs. For a config or a name, use trace.")
    return named
