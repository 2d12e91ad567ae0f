"""Checks of the numbers that users pass to devices and estimates."""

from numbers import Real

from tracer.errors import TraceError

SMALLEST, LARGEST = 1e-30, 1e30  # between these no product or quotient of ours leaves the range of a float


def checked_positive(name: str, value: object, example: str) -> float:
    """`value` as a float, if it is a finite number above zero."""
    if isinstance(value, bool) or not isinstance(value, Real) or value < SMALLEST or not value <= LARGEST:
        raise TraceError(f"{name} must be a number from {SMALLEST} to {LARGEST}, not {value!r}. Pass {example}.")
    return float(value)
