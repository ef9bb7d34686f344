"""Runs the tool calls that the model makes, on plain Python functions or on a server's tools."""

import asyncio
import inspect
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from rollstream.episodes.journal.steps import recording_content
from rollstream.errors import PermanentError, RollstreamError, describe
from rollstream.rendering.tool_calls import ToolCall
from rollstream.util import user_code
from rollstream.util.bridge import Bridge
from rollstream.util.loading import suggest
from rollstream.wire.media import looks_like_image
from rollstream.wire.messages import Content, holds_image, normal_content
from rollstream.workflows.tool_schemas import ServedTool, parameters_of, schema_of

Tool = Callable[..., Any] | dict[str, Any]
"""A function, or its JSON schema in OpenAI's format."""
_NAMING_KEYS = ("image", "image_url")


class ToolError(Exception):
    """A server's tool reports an error. Its argument is what the model is shown: text, or a list of text and images."""


class Toolbox:
    """The tools of one conversation, with the schemas that the model is shown."""

    def __init__(self, tools: Sequence[Tool], functions: Mapping[str, Callable[..., Any]] = {}) -> None:
        """A tool that is only a schema is run by the function of its name in `functions`, if there is one."""
        self.schemas = [schema_of(tool) for tool in tools]
        names = [schema["function"]["name"] for schema in self.schemas]
        if len(set(names)) < len(names):
            raise PermanentError(f"two tools have the same name: {', '.join(names)}")
        self._tools = {
            name: tool if callable(tool) else functions.get(name, tool) for name, tool in zip(names, tools, strict=True)
        }
        self._runs, self._errors = Counter[str](), Counter[str]()
        self._invalid_calls = 0

    def metrics(self) -> dict[str, float]:
        """Return the share of each tool's runs that raised, and the share of all calls that could not be run."""
        if not self._runs and not self._invalid_calls:
            return {}
        rates = {f"tool_error_rate/{name}": self._errors[name] / runs for name, runs in self._runs.items()}
        calls = self._runs.total() + self._invalid_calls
        return rates | {"invalid_tool_call_rate": self._invalid_calls / calls}

    async def run(self, call: ToolCall) -> Content:
        """Run a call and return its result for the model. That may be an error, which the model is to learn from."""
        try:
            result = await user_code.call(self._bind(call))
            # To encode or check an image takes long enough to hold up the runner's other samples.
            return await asyncio.to_thread(_as_content, result) if _parts_of(result) else _as_text(result)
        except Exception as error:
            return self._shown_error(call, error)

    def run_blocking(self, call: ToolCall, bridge: Bridge) -> Content:
        """Run a call as `run` does, but on the caller's thread, which may be the only one that the tool works on."""
        try:
            return _as_content(user_code.call_blocking(self._bind(call), bridge))
        except Exception as error:
            return self._shown_error(call, error)

    def _bind(self, call: ToolCall) -> Callable[[], Any]:
        """Validate a call, and return its function with the arguments bound."""
        function = self._tools.get(call.name)
        if function is None:
            raise _InvalidCallError(f"there is no tool {call.name!r}: {suggest(call.name, self._tools)}")
        if not callable(function):
            raise PermanentError(f"tool {call.name!r} is only a schema: answer its calls with chat.add('tool', ...)")
        if isinstance(inspect.unwrap(function), ServedTool):
            self._runs[call.name] += 1
            if isinstance(function, ServedTool):
                return partial(function.run, call.arguments)  # As a coroutine, the call needs no thread.
            return partial(function, **call.arguments)
        parameters = parameters_of(function)
        try:
            checked = parameters.model_validate(call.arguments)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise _InvalidCallError("; ".join(faults)) from None
        self._runs[call.name] += 1
        function = recording_content(function, _as_content)
        return partial(function, **{parameters.model_fields[field].alias: value for field, value in checked})

    def _shown_error(self, call: ToolCall, error: Exception) -> Content:
        """Return an error for the model to see. A RollstreamError is not the model's fault, so it is raised."""
        if isinstance(error, RollstreamError):
            raise error
        if isinstance(error, _InvalidCallError):
            self._invalid_calls += 1
            return _as_text(f"Error: {error}")
        self._errors[call.name] += 1
        if isinstance(error, ToolError):
            shown = error.args[0]
            return _as_content(f"Error: {shown}" if isinstance(shown, str) else ["Error: ", *shown])
        return _as_text(f"Error: {describe(error)}")


class _InvalidCallError(Exception):
    """The model called a tool that does not exist, or with invalid arguments."""


def _as_content(result: object) -> Content:
    """Return a tool's result as a message's content: a string as it is, images as parts, and anything else as JSON."""
    if parts := _parts_of(result):
        try:
            return normal_content([_as_part(part) for part in parts])
        except ValueError as error:
            raise PermanentError(f"a tool's result {error}") from None
    return _as_text(result)


def _parts_of(result: object) -> Sequence[object]:
    """Return a result's parts if any of them is an image, and otherwise none."""
    given = result if isinstance(result, list | tuple) else [result]
    # An MCP client's parts are pydantic models.
    parts = [dict(part) if isinstance(part, BaseModel) and hasattr(part, "type") else part for part in given]
    return parts if any(map(_is_image_part, parts)) else ()


def _is_image_part(part: object) -> bool:
    """Return whether a value is meant as an image. A record that names one among other fields is only data."""
    if isinstance(part, Mapping):
        return holds_image(part) or any(part.keys() == {"type", key} and part["type"] == key for key in _NAMING_KEYS)
    return not isinstance(part, str) and looks_like_image(part)


def _as_part(part: Any) -> object:
    if _is_image_part(part):
        return part if isinstance(part, Mapping) else {"type": "image", "image": part}
    is_text = isinstance(part, Mapping) and part.get("type") == "text" and "text" in part
    return _as_text(part["text"] if is_text else part)


def _as_text(value: object) -> str:
    """Return a value as text that UTF-8 can encode."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_as_json)
    return text.encode(errors="replace").decode()


def _as_json(value: object) -> str:
    if looks_like_image(value):
        raise PermanentError("a tool's result has an image inside another value: return it alone, or in a flat list")
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] in ((3,), (4,)):
        raise PermanentError("a tool's result has pixels as an array: return `PIL.Image.fromarray` of it")
    return str(value)
