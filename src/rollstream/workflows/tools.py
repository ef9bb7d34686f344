"""Plain Python functions as tools: their schemas for the model, and running the calls that it makes."""

import inspect
import json
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model

from rollstream.errors import PermanentError, RollstreamError, describe
from rollstream.loading import suggest
from rollstream.tasking import Bridge, in_thread
from rollstream.workflows.tool_calls import ToolCall

Tool = Callable[..., Any] | dict[str, Any]
"""A function, or the JSON schema of one in OpenAI's form."""


class Toolbox:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self.schemas = [_schema(tool) for tool in tools]
        names = [schema["function"]["name"] for schema in self.schemas]
        if len(set(names)) < len(names):
            raise PermanentError(f"two tools have the same name: {', '.join(names)}")
        self._tools = dict(zip(names, tools, strict=True))

    async def run(self, call: ToolCall) -> str:
        """What the model is told. That may be an error, since a wrong call is the model's to learn from."""
        try:
            work = self._bind(call)
            result = await (work() if inspect.iscoroutinefunction(work) else in_thread(work))
            return _text(await result if inspect.isawaitable(result) else result)
        except Exception as error:
            return _told(error)

    def run_blocking(self, call: ToolCall, bridge: Bridge) -> str:
        """Like `run`, on the caller's thread, which may be the only one that the tool's objects work on."""
        try:
            result = self._bind(call)()
            return _text(bridge.call(result) if inspect.iscoroutine(result) else result)
        except Exception as error:
            return _told(error)

    def _bind(self, call: ToolCall) -> Callable[[], Any]:
        function = self._tools.get(call.name)
        if function is None:
            raise _WrongCallError(f"there is no tool {call.name!r}: {suggest(call.name, self._tools)}")
        if not callable(function):
            raise PermanentError(f"tool {call.name!r} is only a schema: answer its calls with chat.add('tool', ...)")
        parameters = _parameters(function)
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


def _schema(tool: Tool) -> dict[str, Any]:
    if isinstance(tool, dict):
        function = tool.get("function", tool)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise PermanentError(f"a tool's schema has no name: {tool!r:.80}")
        return {"type": "function", "function": function}
    if not callable(tool) or not hasattr(tool, "__name__"):
        raise PermanentError(f"a tool is a named function or a schema, not {tool!r:.80}")
    return _function_schema(_plain(tool), inspect.ismethod(tool))


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    """Without the object that it is bound to, which a cache must not keep alive."""
    return function.__func__ if inspect.ismethod(function) else function


def _parameters(function: Callable[..., Any]) -> Any:
    return _model(_plain(function), inspect.ismethod(function))


@lru_cache(maxsize=256)
def _function_schema(function: Callable[..., Any], bound: bool) -> dict[str, Any]:
    parameters = _model(function, bound).model_json_schema()
    for part in (parameters, *parameters["properties"].values()):
        part.pop("title", None)
    del parameters["additionalProperties"]
    described = {"name": function.__name__, "description": inspect.getdoc(function) or "", "parameters": parameters}
    return {"type": "function", "function": described}


@lru_cache(maxsize=256)
def _model(function: Callable[..., Any], bound: bool) -> Any:
    try:
        # Under aliases, since pydantic keeps names such as `json` and `copy` for itself.
        fields: dict[str, Any] = {
            f"field{index}": (
                Any if parameter.annotation is parameter.empty else parameter.annotation,
                Field(... if parameter.default is parameter.empty else parameter.default, alias=parameter.name),
            )
            for index, parameter in enumerate(inspect.signature(function, eval_str=True).parameters.values())
            if index >= bound and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }
        return create_model("Arguments", __config__=ConfigDict(extra="forbid", coerce_numbers_to_str=True), **fields)
    except (PydanticUserError, NameError, ValueError) as error:
        raise PermanentError(f"the parameters of tool {function.__name__!r} have no JSON schema: {error}") from None
