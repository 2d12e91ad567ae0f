"""A ledger as a versioned JSON document, and back.

The figures stand at the top level under their names in Python. `records` has what they are summed from:
each kernel once, and rows of [module, kernel, calls] that point into `modules` and `kernels`.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_type_hints

from tracer.analysis.ledger import Footprint, Kernel, Ledger, Row, Setup
from tracer.errors import TraceError
from tracer.report.breakdown import cost_fields, flops_per_token
from tracer.report.plain_data import from_plain, read_fields, to_plain

FORMAT = "flop-tracer trace"
VERSION = 1
MAX_SAVED_BYTES = 2**29
OPENING_BYTES = 64
BREAKDOWNS = ("kind", "op", "phase", "layer")

Document = dict[str, Any]


def _top_level(record: type, *others: str) -> dict[str, Any]:
    return {name: annotation for name, annotation in get_type_hints(record).items() if name not in others}


_LEDGER_FIELDS = _top_level(Ledger, "setup", "rows", "modules", "measure_footprint")
_FOOTPRINT_FIELDS = _top_level(Footprint, "tuned_rows")


def to_document(ledger: Ledger, breakdowns: Iterable[str] = ()) -> Document:
    """`breakdowns` are keys to list under "by", beyond the usual ones."""
    footprint = ledger.footprint
    modules = {path: place for place, path in enumerate(ledger.modules)}
    kernels: dict[Kernel, int] = {}

    def pointers(rows: list[Row]) -> list[list[int]]:
        return [[modules[module], kernels.setdefault(kernel, len(kernels)), calls] for module, kernel, calls in rows]

    records = {"rows": pointers(ledger.rows), "tuned_rows": pointers(footprint.tuned_rows)}
    return {
        "format": FORMAT,
        "version": VERSION,
        **to_plain(ledger.setup),
        **cost_fields(ledger.total),
        "flops_per_token": flops_per_token(ledger),
        **{name: to_plain(getattr(ledger, name)) for name in _LEDGER_FIELDS},
        **{name: to_plain(getattr(footprint, name)) for name in _FOOTPRINT_FIELDS},
        "by": {
            key: {name: cost_fields(cost) for name, cost in ledger.by(key).items()}
            for key in dict.fromkeys((*BREAKDOWNS, *breakdowns))
        },
        "records": {"modules": to_plain(list(ledger.modules.items())), "kernels": to_plain(list(kernels)), **records},
    }


def to_json(document: Document) -> str:
    """One line for each top-level field: easy to read and to diff, and compact within."""
    lines = (f"  {json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}" for name, value in document.items())
    return "{\n" + ",\n".join(lines) + "\n}"


def is_saved_trace(path: Path) -> bool:
    """Whether a file opens as a saved trace does, or is one with its keys in another order."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return FORMAT.encode() in file.read(OPENING_BYTES) or bool(read_document(path))
    except (TraceError, OSError):
        return False


def read_document(path: Path) -> Document:
    """The document in a file that says it is a saved trace."""
    try:
        if not path.is_file():
            raise TraceError(f"There is no file {path}. Give the path of a .json file written by `save` or --output.")
        if path.stat().st_size > MAX_SAVED_BYTES:
            raise TraceError(f"{path} is over {MAX_SAVED_BYTES:,} bytes, too large for a saved trace. Check the path.")
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise TraceError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise TraceError(f"{path} is not whole, valid JSON ({error}). Save the trace again, as .json.") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise TraceError(f"{path} is not a saved trace. If it is a model's config, pass it to `tracer.trace`.")
    return document


def from_document(document: Document, path: Path) -> Ledger:
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise TraceError(
            f"{path} is in version {version} of the format, and this tracer reads up to version {VERSION}. "
            "Upgrade flop-tracer."
        )
    try:
        if version != VERSION:
            raise ValueError(f"version cannot be {version!r:.40}")
        ledger = _ledger(document)
        _check_sums(ledger, document)
    except (ValueError, LookupError, TypeError) as error:
        cause = str(error) if isinstance(error, ValueError) else "its records do not fit together"
        raise TraceError(f"{path} is damaged: {cause}. Trace the model and save it again.") from error
    return ledger


def _ledger(document: Document) -> Ledger:
    records = document["records"]
    modules = from_plain(dict[str, int], dict(records["modules"]), "records.modules")
    paths = dict(enumerate(from_plain(list[str], list(modules), "records.modules")))
    kernels = dict(enumerate(from_plain(list[Kernel], records["kernels"], "records.kernels")))

    def rows(name: str) -> list[Row]:
        pointers = from_plain(list[list[int]], records[name], f"records.{name}")
        return [Row(paths[module], kernels[kernel], calls) for module, kernel, calls in pointers]

    footprint = Footprint(tuned_rows=rows("tuned_rows"), **read_fields(_FOOTPRINT_FIELDS, document))
    return Ledger(
        setup=Setup(**read_fields(_top_level(Setup), document)),
        rows=rows("rows"),
        modules=modules,
        measure_footprint=lambda: footprint,
        **read_fields(_LEDGER_FIELDS, document),
    )


def _check_sums(ledger: Ledger, document: Document) -> None:
    """An edit, or a tool that rounds large integers, must not pass for the trace that was saved."""
    for name, value in cost_fields(ledger.total).items():
        if document.get(name) != value:
            raise ValueError(f"{name} is not the sum of its operators")
    if "rule" not in ledger.audit or sum(ledger.audit.values()) != ledger.total.flops:
        raise ValueError("the audit does not lead from the rule to flops")
    memory = ledger.footprint.memory
    if sum(holding.nbytes for holding in memory.at_peak) != memory.peak:
        raise ValueError("memory.peak is not the sum of what is alive at the peak")
