"""Numbers as people type them. One that could mean two things is refused."""

import json
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping
from decimal import Decimal
from math import prod
from typing import Any

_QUANTITY = re.compile(
    r"""(?P<whole> [0-9]{1,30} | [1-9][0-9]{0,2} (?:[,_][0-9]{3}){1,9} | (?=\.[0-9]) )
        (?P<fraction> \.[0-9]{1,30} )?
        (?P<exponent> e[+-]?[0-9]{1,2} )?
        \s* (?P<unit> [a-z%]* )""",
    re.VERBOSE,
)
_PREFIXES = {prefix: power for power, prefix in enumerate("kmgtpezy", 1)}

_COUNT_UNITS = {"": 1, "k": 2**10, "m": 2**20}
_TOKEN_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_FLOP_UNITS = {
    prefix + word: 1000**power for prefix, power in {"": 0, **_PREFIXES}.items() for word in ("", "flop", "flops")
}
_BYTE_UNITS = {
    "": 1,
    "b": 1,
    **{f"{prefix}b": 1000**power for prefix, power in _PREFIXES.items()},
    **{f"{prefix}ib": 1024**power for prefix, power in _PREFIXES.items()},
}
_MOST_ELEMENTS = 2**48
_LEAST_BARE_BYTES = 10_000  # below this, a size with no unit was most likely meant in GB or MB


def _read(text: str, units: Mapping[str, int | Decimal], examples: str, *, whole: bool) -> Decimal:
    match = _QUANTITY.fullmatch(text.strip().lower())
    if match is None or match["unit"] not in units:
        raise ArgumentTypeError(f"{text!r} is not a number that can be read one way only. Write it like {examples}")
    fraction, exponent = match["fraction"] or "", match["exponent"] or ""
    value = Decimal(re.sub("[,_]", "", match["whole"]) + fraction + exponent) * units[match["unit"]]
    # "4.000" is four thousand in much of the world.
    if whole and (value != int(value) or (fraction and not exponent and not match["unit"])):
        raise ArgumentTypeError(f"{text!r} is not plainly a whole number. Write it like {examples}")
    if value == 0:
        raise ArgumentTypeError(f"it must be above 0. Write it like {examples}")
    return value


def _binary_count(text: str) -> int:
    return int(_read(text, _COUNT_UNITS, "8, 4096, 4,096 or 32k", whole=True))


def count_up_to(limit: int) -> Callable[[str], int]:
    """A reader of lengths, batch sizes and device counts: `32k` is 32,768 and `1M` is 1,048,576."""

    def count(text: str) -> int:
        value = _binary_count(text)
        if value > limit:
            raise ArgumentTypeError(f"{value:,} is past the limit. Pass a number from 1 to {limit:,}")
        return value

    return count


def layer_counts(text: str) -> list[int]:
    if not re.fullmatch(r"\s*[0-9]{1,4}(\s*,\s*[0-9]{1,4})*\s*", text):
        raise ArgumentTypeError(f"{text!r} is not a list of layer counts. Write it like 7,9,9,7")
    return [int(count) for count in text.split(",")]


def tokens(text: str) -> int:
    """
    >>> tokens("2T") == tokens("2e12") == tokens("2,000B")
    True
    """
    return int(_read(text, _TOKEN_UNITS, "2e12, 2T or 50B", whole=True))


def flops(text: str) -> int:
    return int(_read(text, _FLOP_UNITS, "6e14, 600T or 600TFLOP", whole=True))


def size(text: str) -> int:
    """
    >>> size("80GB"), size("80GiB")
    (80000000000, 85899345920)
    """
    value = _read(text, _BYTE_UNITS, "80GB or 80GiB", whole=False)
    if value < _LEAST_BARE_BYTES and not text.strip()[-1].isalpha():
        raise ArgumentTypeError(f"{text!r} has no unit. Write it like {text}GB, {text}GiB or {text}B")
    return int(value)


def fraction(text: str) -> float:
    value = _read(text, {"": 1, "%": Decimal("0.01")}, "0.4 or 40%", whole=False)
    if value > 1:
        raise ArgumentTypeError(f"{text!r} is above 100%. Write it like 0.4 or 40%")
    return float(value)


def _small(text: str, units: Mapping[str, int | Decimal], examples: str) -> float:
    if "," in text:  # "1,250" is one and a quarter in much of the world
        raise ArgumentTypeError(f"{text!r} has a comma, which can be read two ways. Write it like {examples}")
    return float(_read(text, units, examples, whole=False))


def factor(text: str) -> float:
    return _small(text, {"": 1, "x": 1}, "0.7 or 1.2")


def seconds(text: str) -> float:
    return _small(text, {"": 1, "s": 1, "ms": Decimal("0.001")}, "1.25 or 850ms")


def _shape(text: str, examples: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]{0,11}[km]?([x\u00d7][1-9][0-9]{0,11}[km]?){0,15}", text.strip().lower()):
        raise ArgumentTypeError(f"{text!r} is not a shape. Write it like {examples}")
    sizes = tuple(map(_binary_count, re.split(r"[x\u00d7]", text.lower())))
    if prod(sizes) > _MOST_ELEMENTS:
        raise ArgumentTypeError(f"{text!r} has more than {_MOST_ELEMENTS:,} elements. Write it like {examples}")
    return sizes


def resolution(text: str) -> tuple[int, int]:
    """Height and width, from one side or both."""
    sides = _shape(text, "512 or 480x832")
    if len(sides) > 2 or "k" in text.lower():  # a 4K picture is not 4,096 x 4,096
        raise ArgumentTypeError(f"{text!r} is not a height and a width. Write it like 512 or 480x832")
    return sides[0], sides[-1]


def shaped_input(text: str) -> tuple[str | None, tuple[int, ...], str | None]:
    """
    >>> shaped_input("8x3x224x224"), shaped_input("mask=2x4k:bool")
    ((None, (8, 3, 224, 224), None), ('mask', (2, 4096), 'bool'))
    """
    examples = "8x3x224x224 or input_ids=2x512:int64"
    match = re.fullmatch(r"(?:([^\W\d]\w*)=)?([^=:]+)(?::([\w.]+))?", text.strip())
    if match is None:
        raise ArgumentTypeError(f"{text!r} is not [NAME=]SHAPE[:DTYPE]. Write it like {examples}")
    return match[1], _shape(match[2], examples), match[3]


def override(text: str) -> tuple[str, Any]:
    """`field=value`, where the value is JSON, a Python constant, a count such as `32k`, or else a word."""
    field, _, value = (part.strip() for part in text.partition("="))
    if not field or not value:
        raise ArgumentTypeError(f"{text!r} is not FIELD=VALUE. Write it like num_key_value_heads=64")
    try:
        return field, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        if value[0] in "[{":
            raise ArgumentTypeError(f'{value!r} is not valid JSON. Write it like [1,2] or ["a","b"]') from None
        return field, _binary_count(value) if value[0].isdigit() else value
