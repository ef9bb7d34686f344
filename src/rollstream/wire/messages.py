"""The one message type of task files, chats and the gateway, and the check that brings a message into it.

A message is a dict in the format of OpenAI and of chat templates:

- `role`.
- `content`: text, or a list of parts such as `{"type": "text", "text": "2+2?"}`. In a normalized message it is a list
  only if it has an image, whose part is then `{"type": "image", "image": Media}`.
- For an assistant, `reasoning_content` and `tool_calls`. A call's `arguments` are a dict, or JSON text of one.
- For a tool's result, `tool_call_id`.

Any other key is passed on to the chat template.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from itertools import groupby
from typing import Any

from rollstream.errors import InputError
from rollstream.wire.media import Media, as_data_url, image, is_image, is_inline
from rollstream.wire.task import Message

Content = str | list[dict[str, Any]]
"""The content of a normalized message."""
ImageLoader = Callable[[Any], Media]
"""Returns the image for a part that does not hold one, given its path or address, or None if it names neither."""

_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_IMAGE_SOURCES = ("image", "image_url", "url", "bytes", "path", "source", "data")
"""The keys that lead to a part's image. The last two are those of Anthropic's API and of MCP."""
_NEUTRAL_KEYS = ("type", "mime_type", "mimeType", "media_type", "format", "index", "uuid", "cache_control")
IMAGE_KEYS = ("image", "images")
"""The keys under which Ollama's format has a message's images beside its content, where no template looks."""


def _inline_only(source: Any) -> Media:
    if source is None:
        raise InputError("the part holds no image")
    raise InputError(
        f"{source!r:.120} is not opened or fetched: give the image as a data URL, or in Python as rs.image(path)"
    )


def normalize(messages: Sequence[Message], load: ImageLoader = _inline_only, first: int = 0) -> list[Message]:
    """Return copies of the messages in which every content is `Content` and every call's arguments are a dict.

    Raises InputError for a message that no chat template could be trusted to render, such as one with a video. The
    error numbers the message as if `first` others came before these.
    """
    normal = []
    for number, message in enumerate(messages, first + 1):
        try:
            normal.append(_normalize(message, load))
        except (ValueError, InputError) as error:
            raise InputError(f"message {number} {error}") from None
    return normal


def _normalize(message: Message, load: ImageLoader) -> Message:
    if not isinstance(message, (dict, Mapping)) or not isinstance(message.get("role"), str):
        raise ValueError("has no `role`")
    normal = dict(message)
    for key in IMAGE_KEYS:
        if (beside := normal.get(key)) is not None and (not isinstance(beside, Sized) or len(beside)):
            raise ValueError(f"has `{key}` beside its `content`, which the model would not see: make them parts of it")
    if type(content := normal.get("content")) is not str:
        normal["content"] = normal_content(content, load)
        if normal["role"] == "assistant" and not isinstance(normal["content"], str):
            raise ValueError("is an assistant's and has an image, which no reply can have")
    if calls := normal.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise ValueError(f"has `tool_calls` that are not a list: {calls!r:.80}")
        normal["tool_calls"] = [_call(call) for call in calls]
    return normal


def normal_content(content: object, load: ImageLoader = _inline_only) -> Content:
    """Return a message's content in its normal form, or raise ValueError with what it `has` that is wrong."""
    if content is None or isinstance(content, str):
        return content or ""
    if is_image(content):
        content = [content]
    if not isinstance(content, list | tuple):
        raise ValueError(f"has content that is neither text nor a list of parts: {content!r:.80}")
    return join_pieces([_piece(part, load) for part in content])


def _piece(part: object, load: ImageLoader) -> str | Media:
    if isinstance(part, str):
        return part
    if is_image(part):
        part = {"type": "image", "image": part}
    if not isinstance(part, Mapping):
        raise ValueError(f"has a content part that is neither text, an image nor an object: {part!r:.80}")
    if (kind := _kind(part)) in _IMAGE_PARTS:
        try:
            return image(source) if is_inline(source := image_source(part)) else load(source)
        except InputError as error:
            raise ValueError(f"has an image that cannot be used: {error}") from None
    if kind not in _TEXT_PARTS:
        raise ValueError(f"has a content part of type {kind!r:.40}, and only text and images are supported")
    if not isinstance(text := part.get("text"), str):
        raise ValueError("has a text part with no `text`")
    return text


def _kind(part: Mapping[str, Any]) -> Any:
    # A part with no `type` is known by its keys. Parquet gives every part the keys of all the others, with nulls.
    return part.get("type") or " and ".join(str(key) for key, value in part.items() if value is not None)


def holds_image(part: object) -> bool:
    """Return whether a value is an image, or a content part that holds one and does not merely name it."""
    if not isinstance(part, Mapping) or _kind(part) not in _IMAGE_PARTS:
        return is_image(part)
    while isinstance(part, Mapping):
        part = _inner(part)
    return is_inline(part)


def _inner(holder: Mapping[str, Any]) -> Any:
    key = next((key for key in _IMAGE_SOURCES if holder.get(key) not in (None, "", b"")), "")
    return as_data_url(holder[key]) if key == "data" and isinstance(holder[key], str) else holder.get(key)


def image_source(holder: Any) -> Any:
    """Return the bytes, path or address in an image's part or cell, however that nests it, or None if it has none.

    Raises InputError for a key that might ask for other pixels, such as `max_pixels`.
    """
    while isinstance(holder, Mapping):
        for key in holder.keys() - {*_IMAGE_SOURCES, *_NEUTRAL_KEYS}:
            if holder[key] not in (None, "") and (key != "detail" or holder[key] == "low"):
                raise InputError(
                    f"its `{key!s:.40}` cannot be honoured: `engine.processor_kwargs` sets the size of all images"
                )
        holder = _inner(holder)
    return holder


def join_pieces(pieces: Sequence[str | Media]) -> Content:
    """Return the content that has these texts and images, in order."""
    parts: list[dict[str, Any]] = []
    for is_text, run in groupby(filter(None, pieces), lambda piece: isinstance(piece, str)):
        if is_text:
            parts.append({"type": "text", "text": "".join(map(str, run))})
        else:
            parts += [{"type": "image", "image": media} for media in run]
    return parts if any("image" in part for part in parts) else "".join(part["text"] for part in parts)


def pieces_of(content: object) -> list[Any]:
    """Return the texts and the images of a stored content, which need not be normalized. Any other part is as it is."""

    def piece(part: Any) -> Any:
        if isinstance(part, Mapping) and isinstance(part.get("image"), Media):
            return part["image"]
        return part["text"] if isinstance(part, Mapping) and isinstance(part.get("text"), str) else part

    return list(map(piece, content)) if isinstance(content, list | tuple) else [] if content is None else [content]


def images_in(messages: Sequence[Message]) -> tuple[Media, ...]:
    """Return the images of stored messages, in order."""
    lists = [content for message in messages if type(content := message.get("content")) is not str]
    return tuple(piece for parts in lists for piece in pieces_of(parts) if isinstance(piece, Media)) if lists else ()


def labelled_text(content: object, label: str = "") -> str:
    """Return a stored content as text, with `label` for each image. By default that shows its digest and size."""
    return "".join(label if label and isinstance(piece, Media) else str(piece) for piece in pieces_of(content))


def joined_lines(pieces: Iterable[str | Media]) -> str | list[str | Media]:
    """Return texts and images as a content, with a line break between texts in a row. Without an image it is text."""
    merged: list[str | Media] = []
    for piece in pieces:
        if isinstance(piece, str) and merged and isinstance(last := merged[-1], str):
            merged[-1] = f"{last}\n{piece}"
        else:
            merged.append(piece)
    return merged if any(isinstance(piece, Media) for piece in merged) else "".join(map(str, merged))


def parts_of(content: object, image_part: Callable[[Media], Any]) -> list[Any]:
    """Return a stored content as a list of parts, in which each image has the form that `image_part` gives it."""

    def part(piece: Any) -> Any:
        if isinstance(piece, Media):
            return image_part(piece)
        return {"type": "text", "text": piece} if isinstance(piece, str) else piece

    return list(map(part, pieces_of(content)))


def with_media(messages: list[Message]) -> list[Message]:
    """Return messages in which each part that holds an image is normalized, and all else is as it was given.

    A task is stored like this, so that an image which was a data URL is not in its group a second time.
    """

    def stored(part: Any) -> Any:
        return {"type": "image", "image": image(image_source(part))} if holds_image(part) else part

    def converted(message: Any) -> Any:
        content = message.get("content") if isinstance(message, dict) else None
        parts = [content] if type(content) is not str and is_image(content) else content
        return message | {"content": list(map(stored, parts))} if isinstance(parts, list | tuple) else message

    return list(map(converted, messages))


def _call(call: object) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"has a tool call with no name: {call!r:.80}")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise ValueError(
                f"calls {function['name']!r} with arguments that are not JSON: {arguments!r:.80}"
            ) from None
    if not isinstance(arguments, Mapping):
        raise ValueError(f"calls {function['name']!r} with arguments that are not an object: {arguments!r:.80}")
    normal = {"type": "function", "function": {"name": function["name"], "arguments": dict(arguments)}}
    return {"id": call["id"], **normal} if call.get("id") else normal
