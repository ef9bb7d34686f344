"""Describes a tool's parameters: as a JSON schema for the model, and as a pydantic model that checks its arguments."""

import inspect
import re
from collections.abc import Callable, Collection, Coroutine
from functools import lru_cache
from typing import Annotated, Any

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, create_model
from pydantic.fields import FieldInfo

from rollstream.errors import PermanentError
from rollstream.util.bridge import Bridge

# These are the lines that describe arguments in Google's, NumPy's and Sphinx's style. docstring_parser can write out
# the rest of a docstring, but leaves out whatever it does not know, such as a note or a closing paragraph.
_ARGUMENT_LINES = re.compile(
    r"^(?:Args|Arguments|Parameters|Params): *\n(?:\n* .*\n)+\n*"
    r"|^Parameters\n-+\n(?:\n*\S.*\n(?: .*\n)(?:\n* .*\n)*)+\n*"
    r"|^:(?:param|type) .*\n(?: .*\n)*\n*",
    re.MULTILINE,
)


class ServedTool:
    """A server's tool, which brings its own schema and checks its own arguments. Call it by keyword, as a function."""

    def __init__(
        self, schema: dict[str, Any], run: Callable[[dict[str, Any]], Coroutine[Any, Any, Any]], bridge: Bridge
    ) -> None:
        self.schema, self.run, self._bridge = schema, run, bridge
        self.__name__, self.__doc__ = schema["function"]["name"], schema["function"]["description"]

    def __call__(self, /, **arguments: Any) -> Any:
        return self._bridge.call(self.run(arguments))


def schema_of(tool: object) -> dict[str, Any]:
    """Return the OpenAI-style schema of a tool that is given as a function or as a schema."""
    if isinstance(tool, dict):
        function = tool.get("function", tool)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise PermanentError(f"a tool's schema has no name: {tool!r:.80}")
        return {"type": "function", "function": function}
    if not callable(tool) or not hasattr(tool, "__name__"):
        raise PermanentError(f"a tool is a named function or a schema, not {tool!r:.80}")
    if isinstance(served := inspect.unwrap(tool), ServedTool):
        return served.schema
    return _function_schema(_unbound(tool), inspect.ismethod(tool))


def _unbound(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method's function without the object that it is bound to, which a cache must not keep alive."""
    return function.__func__ if inspect.ismethod(function) else function


def parameters_of(function: Callable[..., Any]) -> Any:
    """Return the pydantic model that validates a tool's arguments. Each field's alias is its parameter's name."""
    return _arguments_model(_unbound(function), inspect.ismethod(function))


@lru_cache(maxsize=256)
def _function_schema(function: Callable[..., Any], bound: bool) -> dict[str, Any]:
    parameters = _arguments_model(function, bound).model_json_schema()
    for part in (parameters, *parameters["properties"].values()):
        part.pop("title", None)
    del parameters["additionalProperties"]
    description, arguments = _read_docstring(inspect.getdoc(function) or "", parameters["properties"])
    for name, schema in parameters["properties"].items():
        if name in arguments:
            schema.setdefault("description", arguments[name])
    described = {"name": function.__name__, "description": description, "parameters": parameters}
    return {"type": "function", "function": described}


def _read_docstring(text: str, names: Collection[str]) -> tuple[str, dict[str, str]]:
    """Return a tool's description and that of each argument. The first repeats the others only if it must."""
    items = [item for item in docstring_parser.parse(text).params if item.description]
    arguments = {name.strip(): item.description or "" for item in items for name in item.arg_name.split(",")}
    if not arguments or not all(name in names for name in arguments):
        return text, arguments
    return _ARGUMENT_LINES.sub("", text + "\n").strip(), arguments


def _field_of(parameter: inspect.Parameter) -> tuple[Any, Any]:
    """Return a parameter's type and field. Its name is an alias, since pydantic reserves names such as `json`."""
    kind = Any if parameter.annotation is parameter.empty else parameter.annotation
    if isinstance(parameter.default, FieldInfo):
        return Annotated[kind, parameter.default], Field(alias=parameter.name)
    return kind, Field(... if parameter.default is parameter.empty else parameter.default, alias=parameter.name)


@lru_cache(maxsize=256)
def _arguments_model(function: Callable[..., Any], bound: bool) -> Any:
    try:
        fields: dict[str, Any] = {
            f"field{index}": _field_of(parameter)
            for index, parameter in enumerate(inspect.signature(function, eval_str=True).parameters.values())
            if index >= bound and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }
        return create_model("Arguments", __config__=ConfigDict(extra="forbid", coerce_numbers_to_str=True), **fields)
    except (PydanticUserError, NameError, ValueError) as error:
        raise PermanentError(f"the parameters of tool {function.__name__!r} have no JSON schema: {error}") from None
