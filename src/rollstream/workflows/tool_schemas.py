"""Describes a tool's parameters: as a JSON schema for the model, and as a pydantic model that checks its arguments."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, create_model

from rollstream.errors import PermanentError


def schema_of(tool: object) -> dict[str, Any]:
    """Return the OpenAI-style schema of a tool that is given as a function or as a schema."""
    if isinstance(tool, dict):
        function = tool.get("function", tool)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise PermanentError(f"a tool's schema has no name: {tool!r:.80}")
        return {"type": "function", "function": function}
    if not callable(tool) or not hasattr(tool, "__name__"):
        raise PermanentError(f"a tool is a named function or a schema, not {tool!r:.80}")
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
    description, arguments = _read_docstring(inspect.getdoc(function) or "")
    for name, schema in parameters["properties"].items():
        if name in arguments:
            schema.setdefault("description", arguments[name])
    described = {"name": function.__name__, "description": description, "parameters": parameters}
    return {"type": "function", "function": described}


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """Split a docstring in Google's, NumPy's or Sphinx's style into each argument's description and all the rest."""
    parsed = docstring_parser.parse(text)
    if not (arguments := {item.arg_name: item.description for item in parsed.params if item.description}):
        return text, {}
    parsed.meta = [item for item in parsed.meta if item not in parsed.params]
    return docstring_parser.compose(parsed).strip(), arguments


@lru_cache(maxsize=256)
def _arguments_model(function: Callable[..., Any], bound: bool) -> Any:
    try:
        # The parameters' names are aliases, since pydantic reserves field names such as `json` and `copy`.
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
