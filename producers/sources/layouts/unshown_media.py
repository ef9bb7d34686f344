"""Refuses a row whose question seems to be about an image, a video or a sound that the model would not get."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from rollstream.producers.sources.layouts.images import IMAGE_FILE, REMEDY
from rollstream.wire import Message
from rollstream.wire.media import looks_like_image
from rollstream.wire.messages import images_in

_RECORDING_FILE = re.compile(r"\.(mp4|mkv|webm|mov|avi|wav|mp3|flac|ogg|opus|m4a)$", re.I)
_RECORDING_NAME = re.compile(r"(?i)(video|audio)s?([ _](path|file|url)s?)?")
_IMAGE_NAME = re.compile(r"(?i)image|img")
_TAIL = 12
"""How much of a text's end is searched for a file's extension. A list in a table's cell ends with a bracket."""


def refuse_unshown_media(data: Mapping[Any, Any], messages: Sequence[Message], folder: Path) -> None:
    """Raise ValueError if a column that stays in `data` has video or audio, or the only image of its row."""
    for name, value in _first_values(data):
        if _is_recording_name(name) and (not isinstance(value, str) or _RECORDING_FILE.search(_end(value))):
            raise ValueError(
                f"the column {name!r} has video or audio, which are not supported. If the question needs none, set "
                "`columns.images` to false, or to the column with its images"
            )
        if (looks_like_image(value) or _names_image(name, value, messages, folder)) and not images_in(messages):
            raise ValueError(f"the column {name!r} has an image, and the prompt has none. {REMEDY}")


def _first_values(columns: Mapping[Any, Any], prefix: str = "", depth: int = 2) -> Iterator[tuple[str, Any]]:
    """Yield each column's name and its value, or the first of its list. Maps are entered, and numbers left out."""
    for key, value in columns.items():
        if isinstance(value, list):
            value = next((item for item in value if item is not None), None)
        if isinstance(value, dict) and not _is_recording_name(str(key)):
            yield from _first_values(value, f"{prefix}{key}.", depth - 1) if depth > 1 else ()
        elif isinstance(value, dict):
            yield from ((f"{prefix}{key}", inner) for _, inner in _first_values(value, depth=1))
        elif value is not None and not isinstance(value, int | float):
            yield f"{prefix}{key}", value


@lru_cache(maxsize=256)
def _is_recording_name(name: str) -> bool:
    return bool(_RECORDING_NAME.fullmatch(name))


def _end(text: str) -> str:
    return text[-_TAIL:].rstrip("]}'\" ")


def _names_image(name: str, value: Any, messages: Sequence[Message], folder: Path) -> bool:
    """Return whether a value is an image's path. A name that is only like one, as of a file to write, is not."""
    if not isinstance(value, str) or not IMAGE_FILE.search(_end(value)):
        return False
    if any("<image>" in str(message.get("content")) for message in messages):
        return True
    return "://" not in value and (
        os.path.isfile(folder / value) or bool(_IMAGE_NAME.search(name) and " " not in value)
    )
