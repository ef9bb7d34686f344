"""Lays out an export's images as TRL and `datasets` read them: bare parts in the messages, and a column of files."""

from collections.abc import Sequence
from pathlib import Path

from rollstream.util.files import atomic
from rollstream.wire import Message
from rollstream.wire.media import Media
from rollstream.wire.messages import images_in, parts_of

IMAGE_COLUMNS = {"messages": "images", "prompt": "images", "chosen": "chosen_images", "rejected": "rejected_images"}
"""The column that has the images of each column of messages."""


def without_images(messages: Sequence[Message]) -> tuple[list[Message], tuple[Media, ...]]:
    """Return messages with a bare part for each image, and those images.

    Every content becomes a list of parts, since a column has one type.
    """
    bare = [
        message | {"content": parts_of(message.get("content"), lambda _: {"type": "image"})} for message in messages
    ]
    return bare, images_in(messages)


def file_name(media: Media) -> str:
    return f"{media.digest}.{media.mime_type.removeprefix('image/')}"


def save_beside(export: Path, media: Media) -> str:
    """Write an image into the folder beside a JSONL file, unless it is there. Returns its path from that file."""
    folder = export.with_suffix(".images")
    if not (path := folder / file_name(media)).exists():
        with atomic(path) as file:
            file.write(media.data)
    return f"{folder.name}/{path.name}"
