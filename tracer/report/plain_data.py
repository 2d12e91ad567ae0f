"""Dataclasses and named tuples to JSON's types and back, checked against their annotations."""

from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

_annotations = cache(get_type_hints)


def to_plain(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in fields(value)}
    if hasattr(value, "_asdict"):
        return to_plain(value._asdict())
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return value


def from_plain(annotation: Any, value: Any, where: str) -> Any:
    """The inverse of `to_plain`. A ValueError names the place, `where`, at which `value` does not fit."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is UnionType:
        return from_plain(_member_for(value, arguments), value, where)
    if origin is list and isinstance(value, list):
        return [from_plain(arguments[0], item, where) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: from_plain(arguments[1], item, where) for key, item in value.items()}
    if _is_record(annotation) and isinstance(value, dict):
        return annotation(**read_fields(_annotations(annotation), value, f"{where}."))
    if type(value) is annotation or (annotation is float and type(value) is int):
        return value
    raise ValueError(f"{where} cannot be {value!r:.40}")


def read_fields(annotations: dict[str, Any], values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    if missing := [name for name in annotations if name not in values]:
        raise ValueError(f"{prefix}{missing[0]} is missing")
    return {name: from_plain(annotation, values[name], prefix + name) for name, annotation in annotations.items()}


def _is_record(annotation: Any) -> bool:
    return is_dataclass(annotation) or hasattr(annotation, "_fields")


def _member_for(value: Any, members: tuple[Any, ...]) -> Any:
    """The member of a union that `value` is. Records are told apart by their fields."""
    if value is None and NoneType in members:
        return NoneType
    names = set(value) if isinstance(value, dict) else None
    return next((member for member in members if _is_record(member) and set(_annotations(member)) == names), members[0])
