"""The one exception that users catch."""

from collections.abc import Iterable
from difflib import get_close_matches


class TraceError(Exception):
    """A model or an argument cannot be traced. The message names the cause and the next step."""


def near_names(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names most like `name`, with a leading space; empty if none is near."""
    near = get_close_matches(name, list(known), n=4, cutoff=0.5)
    return f" Did you mean {', '.join(near)}?" if near else ""
