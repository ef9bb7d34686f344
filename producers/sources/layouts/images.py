"""Finds a row's images, and puts each in its place in the prompt.

While a prompt is laid out its messages are text, with a mark for each image, so that options, context and templates
need know nothing of images. `RowImages.place` then turns the marks into content parts.
"""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from rollstream.producers.sources.columns import Cell, ColumnPath, parse_cell, parse_list, value_at
from rollstream.producers.sources.files import natural_key
from rollstream.producers.sources.layouts.conversations import last_user_message
from rollstream.producers.sources.table import normalize_name
from rollstream.util.formatting import counted
from rollstream.wire import Message
from rollstream.wire.limits import MAX_TASK_BYTES
from rollstream.wire.media import BASE64_STARTS, Media, as_data_url, image, is_inline
from rollstream.wire.messages import image_source, join_pieces, normalize, pieces_of

# In agents' tasks, `image` often names a container, as in `python:3.12` or `ghcr.io/org/env@sha256:…`.
_CONTAINER = re.compile(r"(?!data:|file:)[a-z0-9][\w./-]*+(?::\d++/[\w./-]++)?[:@]\w[\w.:@-]*+")
IMAGE_FILE = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|svg|avif|heic)$", re.I)
_COLUMN = re.compile(r"images?|image_?(\d{1,3})")
_FALLBACK_COLUMN = re.compile(r"image_(path|file|url)s?")
"""These often only say where the image in another column came from."""
_MARK = secrets.token_hex(16)
_PLACEHOLDER = re.compile(rf"<image>|<image[ _](?P<number>\d{{1,3}})>|<{_MARK} (?P<index>\d*)>")
_BARE = Media("image", b"")
"""Stands for a part that holds no image, and so takes the next one of the row's columns."""
REMEDY = "`columns.images` names the column with the images, or is false if the question needs none"


def refuse_images(cell: Cell) -> None:
    """Raise ValueError unless a column for images is empty or names a container, as reading 2 does."""
    images = images if isinstance(images := parse_cell(cell.value), list) else [images]
    is_container = isinstance(cell.value, str) and _CONTAINER.fullmatch(cell.value)
    if not is_container and not all(map(_is_blank, images)):
        raise ValueError(f"the column {cell.name!r} has an image, which needs `reading: 3`")


def _is_blank(value: Any) -> bool:
    parts = value.values() if isinstance(value, Mapping) else [value]
    return all(part is None or (isinstance(part, str | bytes) and not part) for part in parts)


@lru_cache(maxsize=64)
def image_columns(keys: tuple[Any, ...], typed: tuple[ColumnPath, ...]) -> list[list[ColumnPath]]:
    """Return the columns that hold images by their names or types, and then those to try if these are all blank."""
    names: dict[ColumnPath, str] = {(key,): normalize_name(str(key)) for key in keys}
    paths = [path for path, name in names.items() if _COLUMN.fullmatch(name)]
    paths.sort(key=lambda path: natural_key(Path(names[path])))
    fallback = [path for path, name in names.items() if _FALLBACK_COLUMN.fullmatch(name)]
    return [group for group in (list(dict.fromkeys([*paths, *typed])), fallback) if group]


class RowImages:
    """The images of one row: those in its columns, and those that its messages hold or name."""

    def __init__(self, folder: Path) -> None:
        """Relative paths start at `folder`."""
        self._folder, self._size = folder, 0
        self._images: list[Media] = []
        """The images of the columns, followed by those of the messages."""
        self._numbered: dict[int, int] = {}
        """The index of the image that `<image N>` means."""
        self._in_columns = 0
        self.columns: dict[ColumnPath, str] = {}
        """The marks of the images in each column that has any."""
        self.expected = False
        """Whether `<image>` in the row's text is a placeholder, which it is not in a set that has no images."""

    def read_columns(self, columns: Mapping[Any, Any], paths: Sequence[ColumnPath]) -> None:
        """Load the images in these columns. This comes before `as_text`."""
        for path in paths:
            value, first = value_at(columns, path), len(self._images)
            if isinstance(value, str) and self._is_container(value.strip()):
                continue
            self.expected = True
            try:
                items = items if isinstance(items := parse_list(value), list | tuple) else [items]
                sources = (image_source(item) for item in items if not _is_blank(item))
                marks = [self._mark(self._load(source)) for source in sources if source is not None]
            except ValueError as error:
                raise ValueError(f"the column {'.'.join(path)!r}: {error}. {REMEDY}") from None
            if marks:
                self.columns[path] = "".join(marks)
            if (named := _COLUMN.fullmatch(normalize_name(str(path[0])))) and named[1]:
                self._numbered[int(named[1])] = first if marks else -1
        self._in_columns = len(self._images)

    def _is_container(self, text: str) -> bool:
        is_alike = len(text) < 256 and _CONTAINER.fullmatch(text) and not IMAGE_FILE.search(text)
        return bool(is_alike) and not (self._folder / text).is_file()

    def _load(self, source: Any) -> Media:
        if source is None:
            return _BARE
        if isinstance(source, str) and (source := source.strip()).startswith(BASE64_STARTS):
            source = as_data_url(source)
        elif isinstance(source, str) and not is_inline(source):
            if source.lower().startswith("file:") and (url := urlsplit(source)).netloc in ("", "localhost"):
                source = unquote(url.path)
            if "://" not in source:
                # A file that was written on Windows has backslashes between its folders.
                source = self._folder / source.replace("\\", "/")
        return image(source)

    def _mark(self, media: Media) -> str:
        if media is _BARE:
            return f"<{_MARK} >"
        self._images.append(media)
        if (size := self._size + len(media.data)) > MAX_TASK_BYTES:
            raise ValueError(f"the row's images take more than a task's limit of {MAX_TASK_BYTES:,} bytes")
        self._size = size
        return f"<{_MARK} {len(self._images) - 1}>"

    def as_text(self, messages: Sequence[Message]) -> list[str]:
        """Check messages, and return the content of each as text with a mark for each image."""
        contents = (message["content"] for message in normalize(list(map(self._with_parts, messages)), self._load))
        return ["".join(p if isinstance(p, str) else self._mark(p) for p in pieces_of(one)) for one in contents]

    def _with_parts(self, message: Message) -> Message:
        """Return a message with a mark for each part that has an `index` into the row's images."""
        if not isinstance(parts := message.get("content"), list) or message["role"] == "assistant":
            return message
        return message | {"content": list(map(self._indexed, parts))}

    def _indexed(self, part: Any) -> Any:
        if not isinstance(part, Mapping) or part.get("type") != "image" or type(part.get("index")) is not int:
            return part
        if image_source(part) is not None:
            return part
        if not 0 <= part["index"] < self._in_columns:
            raise ValueError(f"a part has the index {part['index']}, and {self._count()}")
        return f"<{_MARK} {part['index']}>"

    def _count(self) -> str:
        names = ", ".join(repr(".".join(path)) for path in self.columns)
        return f"the row has {counted(self._in_columns, 'image')} in {names or 'its columns'}"

    def place(self, messages: list[Message]) -> None:
        """Turn the placeholders in the messages into images, in place. Raises ValueError unless every image has one."""
        asking = [message for message in messages if message["role"] != "assistant" and message.get("content")]
        if not self.expected and not any(_MARK in message["content"] for message in asking) and not self._images:
            return
        pieces = [list(self._split(message["content"])) for message in asking]
        indexes = [piece for own in pieces for piece in own if not isinstance(piece, str)]
        if (in_order := indexes.count(None)) not in (0, self._in_columns):
            raise ValueError(f"the prompt has {counted(in_order, 'placeholder')} for images, and {self._count()}")
        unplaced = set(range(in_order, len(self._images))).difference(indexes)
        following = iter(self._images)
        for message, own in zip(asking, pieces, strict=True):
            message["content"] = join_pieces(
                [p if isinstance(p, str) else next(following) if p is None else self._images[p] for p in own]
            )
        if unplaced and max(unplaced) >= self._in_columns:
            raise ValueError("the template leaves out the prompt, which has an image: write {prompt} in it")
        if 0 < len(unplaced) < self._in_columns:
            raise ValueError(f"the prompt has no placeholder for image {min(unplaced) + 1}, and {self._count()}")
        if unplaced:
            names = [normalize_name(".".join(path)) for path in self.columns]
            # Such a column is mostly a copy, as MathVista's `decoded_image` is, or a mask or a solution.
            if not {"image", "images"}.isdisjoint(names) and not all(map(_COLUMN.fullmatch, names)):
                raise ValueError(f"{self._count()}, and no placeholder says that all belong in the prompt. {REMEDY}")
            question = last_user_message(messages)
            question["content"] = join_pieces([*self._images[: self._in_columns], *pieces_of(question["content"])])

    def _split(self, text: str) -> Iterator[str | int | None]:
        """Yield the text between placeholders, and for each placeholder its image's index, or None for the next."""
        start = 0
        for match in _PLACEHOLDER.finditer(text):
            if match["index"] is None and not self.expected:
                continue
            yield text[start : match.start()]
            start = match.end()
            if match["number"]:
                number = int(match["number"])
                index = self._numbered.get(number, -1) if self._numbered else number - 1
                if not 0 <= index < self._in_columns:
                    raise ValueError(f"there is no image for {match[0]}: {self._count()}")
                yield index
            else:
                yield int(match["index"]) if match["index"] else None
        yield text[start:]
