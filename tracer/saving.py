"""Read a saved trace back. Nothing here needs torch."""

from os import PathLike
from pathlib import Path

from tracer.report.storage import from_document, read_document
from tracer.result import Trace


def load(path: str | PathLike[str]) -> Trace:
    """The trace that `Trace.save` wrote to a `.json` file, with every table and estimate, but no graph."""
    return Trace(from_document(read_document(Path(path)), Path(path)))
