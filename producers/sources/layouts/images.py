"""Refuses a row with images, whose question would otherwise reach the model without them."""

import re
from collections.abc import Mapping
from typing import Any

from rollstream.producers.sources.columns import Cell, parse_cell

# In agents' tasks, `image` often names a container, as in `python:3.12` or `ghcr.io/org/env@sha256:…`.
_CONTAINER = re.compile(r"(?!data:|file:)[a-z0-9][\w./-]*+(?::\d++/[\w./-]++)?[:@]\w[\w.:@-]*+")


def refuse_images(cell: Cell) -> None:
    """Raise ValueError unless a column for images is empty or names a container."""
    images = images if isinstance(images := parse_cell(cell.value), list) else [images]
    is_container = isinstance(cell.value, str) and _CONTAINER.fullmatch(cell.value)
    if not is_container and not all(map(_is_blank, images)):
        raise ValueError(
            f"the column {cell.name!r} has an image, and only text is supported: "
            "if the question does not need it, set `columns.images` to false"
        )


def _is_blank(image: Any) -> bool:
    parts = image.values() if isinstance(image, Mapping) else [image]
    return all(part is None or (isinstance(part, str | bytes) and not part) for part in parts)
