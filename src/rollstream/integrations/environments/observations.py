"""Turns an observation into the content of a message."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from rollstream.errors import InputError, PermanentError
from rollstream.integrations.environments.session import Transition
from rollstream.util.loading import suggest
from rollstream.wire.media import Media, image, is_image, looks_like_image
from rollstream.wire.messages import joined_lines

Parts = list[str | Media]
_REMEDY = "set `environment.observation` to the fields that the model is to see, or to a function"


def whole(transition: Transition) -> Parts:
    """Return an observation that is text, an image or a list of those. Anything else may hold what must stay hidden."""
    if "suffix" in transition.info:
        raise PermanentError(
            "the environment's info has a `suffix`, in which gem-llm's games give their instructions or their board: "
            "set `environment.observation` to [observation, info.suffix], or to `observation` to leave it out"
        )
    if (parts := as_parts(transition.observation)) is not None:
        return parts
    if fields := _fields(transition.observation):
        raise PermanentError(f"the observation has the fields {', '.join(map(str, fields))}: {_REMEDY}")
    raise PermanentError(f"the observation {transition.observation!r:.80} is neither text nor an image: {_REMEDY}")


def selected(names: Sequence[str], transition: Transition) -> Parts:
    """Return the named fields. One that is neither text nor images is written as JSON, and None is left out."""
    fields = {"observation": transition.observation, "info": transition.info, **_fields(transition.observation)}
    parts: Parts = []
    for name in names:
        value: Any = fields
        for key in name.split("."):
            if key not in (known := _fields(value)):
                raise PermanentError(f"the observation has no field {name!r}: {suggest(key, map(str, known))}")
            value = known[key]
        if value is not None:
            parts += as_parts(value) or [msgspec.json.encode(value, enc_hook=_plain).decode()]
    return parts


def as_parts(value: Any) -> Parts | None:
    """Return text, an image, or a list of them as the parts of a message, and None for anything else."""
    items = [_part(item) for item in (value if isinstance(value, list | tuple) else [value])]
    parts = [item for item in items if item is not None]
    return parts if parts and len(parts) == len(items) else None


def joined(parts: Parts) -> str | Parts:
    """Return an observation's parts as a message's content, without its empty texts."""
    return joined_lines(filter(None, parts))


def _part(value: Any) -> str | Media | None:
    try:
        if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] in (3, 4):
            from PIL import Image

            value = Image.fromarray(value)
        if is_image(value) or (looks_like_image(value) and (not isinstance(value, str) or value.startswith("data:"))):
            return image(value)
    except ImportError:
        raise PermanentError("an observation is an image, which needs `pip install 'rollstream[images]'`") from None
    except InputError as error:
        raise PermanentError(f"an observation's image cannot be used: {error}") from None
    return str(value) if isinstance(value, str) else None


def _fields(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if hasattr(value, "_asdict") else getattr(value, "__dict__", {})


def _plain(value: Any) -> Any:
    """Return what JSON can hold of a numpy value or a pydantic model."""
    for method in ("tolist", "model_dump"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise PermanentError(f"an observation's field holds a {type(value).__name__}, which has no JSON form: {_REMEDY}")
