"""A graph is many objects and no garbage. Left alone, Python's collector scans it over and over, and then the heap.

Python collects in full once the objects that it has ever moved to the oldest generation come to a quarter of it, freed
since or not. With torch imported that takes longer than a trace, and a few traces would bring it on. So their objects
move there uncounted, and a full collection comes once the heap has really grown by a quarter.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_COLLECT_AFTER_OBJECTS = 1_000_000
_MEASURE_AFTER_OBJECTS = 250_000  # measuring the heap takes milliseconds
_GROWTH = 1.25
_MOST_IMMORTALS = 1_000  # Python 3.12 freezes a few hundred; a program that freezes has several thousand at least


class _OldGeneration:
    def __init__(self) -> None:
        self._unmeasured = 0  # objects that have moved since the heap was measured
        self._least_blocks = sys.maxsize  # since the last full collection
        self._has_frozen = False  # counting frozen objects walks them all

    def take_survivors(self) -> None:
        self._has_frozen = self._has_frozen or gc.get_freeze_count() > _MOST_IMMORTALS
        if self._has_frozen:  # what the program has frozen must stay so
            gc.collect(1)
            return
        self._unmeasured += gc.get_count()[0]
        gc.collect(0)
        gc.freeze()
        gc.unfreeze()
        if self._unmeasured > _MEASURE_AFTER_OBJECTS:
            self._unmeasured, blocks = 0, sys.getallocatedblocks()
            self._least_blocks = min(self._least_blocks, blocks)
            if blocks >= _GROWTH * self._least_blocks:
                gc.collect()
                self._least_blocks = sys.getallocatedblocks()


_old = _OldGeneration()


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """The collector stays on, for the sake of other threads."""
    before = gc.get_threshold()
    during = (before[0] and max(before[0], _COLLECT_AFTER_OBJECTS), *before[1:])
    gc.set_threshold(*during)
    try:
        yield
    finally:
        if gc.isenabled() and 0 < before[0] < gc.get_count()[0]:  # a collection is due anyway
            _old.take_survivors()
        if gc.get_threshold() == during:
            gc.set_threshold(*before)
