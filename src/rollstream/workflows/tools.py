"""Plain Python functions as tools: runs the calls that the model makes."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pydantic import ValidationError

from rollstream.errors import PermanentError, RollstreamError, describe
from rollstream.rendering.tool_calls import ToolCall
from rollstream.util import user_code
from rollstream.util.bridge import Bridge
from rollstream.util.loading import suggest
from rollstream.workflows.tool_schemas import parameters_of, schema_of

Tool = Callable[..., Any] | dict[str, Any]
"""A function, or the JSON schema of one in OpenAI's form."""


class Toolbox:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self.schemas = [schema_of(tool) for tool in tools]
        names = [schema["function"]["name"] for schema in self.schemas]
        if len(set(names)) < len(names):
            raise PermanentError(f"two tools have the same name: {', '.join(names)}")
        self._tools = dict(zip(names, tools, strict=True))

    async def run(self, call: ToolCall) -> str:
        """What the model is told. That may be an error, since a wrong call is the model's to learn from."""
        try:
            return _text(await user_code.call(self._bind(call)))
        except Exception as error:
            return _told(error)

    def run_blocking(self, call: ToolCall, bridge: Bridge) -> str:
        """Like `run`, on the caller's thread, which may be the only one that the tool's objects work on."""
        try:
            return _text(user_code.call_blocking(self._bind(call), bridge))
        except Exception as error:
            return _told(error)

    def _bind(self, call: ToolCall) -> Callable[[], Any]:
        function = self._tools.get(call.name)
        if function is None:
            raise _WrongCallError(f"there is no tool {call.name!r}: {suggest(call.name, self._tools)}")
        if not callable(function):
            raise PermanentError(f"tool {call.name!r} is only a schema: answer its calls with chat.add('tool', ...)")
        parameters = parameters_of(function)
        try:
            checked = parameters.model_validate(call.arguments)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise _WrongCallError("; ".join(faults)) from None
        return partial(function, **{parameters.model_fields[field].alias: value for field, value in checked})


class _WrongCallError(Exception):
    pass


def _told(error: Exception) -> str:
    """Our own errors are not the model's doing, and fail the attempt."""
    if isinstance(error, RollstreamError):
        raise error
    return _text(f"Error: {error if isinstance(error, _WrongCallError) else describe(error)}")


def _text(result: object) -> str:
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    return text.encode(errors="replace").decode()
