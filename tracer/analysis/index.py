"""Quick ways into a recorded step."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from operator import attrgetter

from tracer.capture.records import FORWARD, INPUT, RECOMPUTE, WEIGHT, Call, Op, Value
from tracer.capture.run import Run

_time = attrgetter("index")


class Index:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.by_call: dict[Call, list[Op]] = defaultdict(list)
        for op in run.ops:
            self.by_call[op.call].append(op)

    def forward(self, wanted: Callable[[Call], object]) -> list[Op]:
        """The operators of the forward pass, run first or again, whose call is wanted; in order."""
        ops = chain.from_iterable(ops for call, ops in self.by_call.items() if wanted(call))
        return sorted([op for op in ops if op.site.phase in (FORWARD, RECOMPUTE)], key=_time)

    def after(self, op: Op) -> Iterator[Op]:
        """The operators that follow `op`, views left out."""
        ops = self.run.ops
        for place in range(bisect_right(ops, op.index, key=_time), len(ops)):
            if not ops[place].call.is_view:
                yield ops[place]


def is_weights_alone(value: Value) -> bool:
    return value.storage.origin & (WEIGHT | INPUT) == WEIGHT
