"""Makes one of reasoning-gym's datasets from its name and its arguments, and says what is wrong with those."""

import dataclasses
import warnings
from collections.abc import Mapping
from enum import EnumType
from typing import Any, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from rollstream.config.section import explain
from rollstream.errors import InputError, describe
from rollstream.util.loading import suggest

try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SyntaxWarning)  # One of its dependencies has some, wherever it is compiled.
        from reasoning_gym.factory import DATASETS, create_dataset
        from reasoning_gym.utils import SYSTEM_PROMPTS, extract_answer
except ModuleNotFoundError as _error:
    raise InputError(f"{_error.msg}: pip install 'rollstream[reasoning-gym]'") from None

__all__ = ["REFUSED", "SYSTEM_PROMPT", "extract_answer", "make_dataset"]

SYSTEM_PROMPT: str = SYSTEM_PROMPTS["default"]
REFUSED = {
    "composite": "list its datasets as task sets, each with a `weight`",
    "game_of_life_halting": "its scorer gives the full reward to any answer",
}
"""The datasets that cannot be task sources, each with the reason or the remedy."""


def make_dataset(name: str, args: Mapping[str, Any], size: int) -> Any:
    """Return a dataset of `size` entries. `args` has its seed. Raises InputError for a bad name or argument."""
    if name in REFUSED:
        raise InputError(f"this dataset is not supported: {REFUSED[name]}")
    if name not in DATASETS:
        raise InputError(f"unknown dataset {name!r}: {suggest(name, DATASETS.keys() - REFUSED.keys())}")
    if "size" in args:
        raise InputError("args.size: give the number of tasks as the set's `limit`")
    fields = (field for field in dataclasses.fields(DATASETS[name][1]) if field.name != "size")
    # Where a default contradicts its annotation, the default is right.
    types = {field.name: float if type(field.default) is float else field.type for field in fields}
    if unknown := args.keys() - types.keys():
        raise InputError(f"args: unknown key {min(unknown)!r}: {suggest(min(unknown), types)}")
    typed = {key: _converted(key, value, types[key]) for key, value in args.items()}
    try:
        return create_dataset(name, size=size, **typed)
    except Exception as error:
        raise InputError(f"the dataset refuses its `args`: {describe(error)}") from None


def _converted(key: str, value: Any, annotation: Any) -> Any:
    """Give a value from a config its argument's type."""
    # What the annotations say of a collection's items is often wrong, so only enumerations are taken at their word.
    if get_origin(annotation) in (list, tuple) and not isinstance(get_args(annotation)[0], EnumType):
        annotation = get_origin(annotation)
    if annotation is float and type(value) is int:
        return value
    try:
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        raise InputError(explain(error, "args", key)) from None
