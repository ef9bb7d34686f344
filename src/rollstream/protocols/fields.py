"""Reads a request in which every field is honoured, ignored on purpose, or refused by name."""

from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import inspect

SAMPLING_FIELDS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed", "frequency_penalty", "presence_penalty", "repetition_penalty"}
)
"""The settings that the task's own override, so that an agent's defaults cannot make a group's samples all alike."""


class Fields(msgspec.Struct, kw_only=True):
    """An object of a request. Its attributes are the honoured fields, and a field that it does not name is refused.

    In a union, an object's `type` is the tag of its class, and an object without a `type` is of the first class.
    """

    IGNORED: ClassVar[frozenset[str]] = frozenset()
    """The fields that do not change the reply, or that are overridden on purpose."""
    REFUSED: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """The fields that cannot be honoured, each with the values that ask for nothing and so are accepted."""


_Request = TypeVar("_Request", bound=Fields)
_type_info = cache(inspect.type_info)


def read_fields(body: bytes, request_type: type[_Request]) -> _Request:
    """Parse a request's body, in which a null means that a field is absent. Raises ValueError with the field's path."""
    return msgspec.convert(_honoured(msgspec.json.decode(body), _type_info(request_type), ""), request_type)


def _honoured(value: Any, expected: inspect.Type, path: str) -> Any:
    """Return a value with only its honoured fields. A value of the wrong type is left for msgspec to report."""
    options = expected.types if isinstance(expected, inspect.UnionType) else (expected,)
    lists = [option for option in options if isinstance(option, inspect.ListType)]
    if lists and isinstance(value, list):
        return [_honoured(item, lists[0].item_type, f"{path}[{index}]") for index, item in enumerate(value)]
    structs = [option for option in options if isinstance(option, inspect.StructType)]
    if not structs or not isinstance(value, dict):
        return value
    given = {name: item for name, item in value.items() if item is not None}
    struct, kept = structs[0], {}
    if struct.tag is not None:
        tags = [option.tag for option in structs]
        if (tag := given.pop("type", struct.tag)) not in tags:
            raise ValueError(
                f"`{path}` has the type {tag!r:.80}, which is not supported: use {' or '.join(map(repr, tags))}"
            )
        struct, kept = structs[tags.index(tag)], {"type": tag}
    assert issubclass(struct.cls, Fields)
    fields = {field.encode_name: field.type for field in struct.fields}
    for name, item in given.items():
        where = f"{path}.{name:.80}".removeprefix(".")
        if name in fields:
            kept[name] = _honoured(item, fields[name], where)
        elif name in struct.cls.REFUSED:
            if item not in (accepted := struct.cls.REFUSED[name]):
                instead = "".join(f", or send {msgspec.json.encode(other).decode()}" for other in accepted)
                raise ValueError(f"`{where}` is not supported: leave it out{instead}")
        elif name not in struct.cls.IGNORED:
            raise ValueError(f"`{where}` is not a known field, and might change the reply: leave it out")
    return kept
