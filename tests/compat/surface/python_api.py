"""The Python API as imports show it: exports, members and signatures."""

import dataclasses
import inspect
import json
from importlib import import_module

import msgspec
import numpy as np
from pydantic import BaseModel

import rollstream as rs
from tests.compat.surface.compare import REQUIRED
from tests.compat.surface.import_paths import BUILT_BY_USERS, PACKAGES, PATHS, resolve

_PROTOCOLS = {"__aenter__", "__aexit__", "__await__", "__enter__", "__exit__", "__getitem__", "__iter__"}
_OUTSIDE_BASES = {"BaseModel", "ConnectionError", "Exception", "IterableDataset", "TimeoutError", "ValueError", "dict"}


def describe():
    found, facts = {}, {}
    for path in PATHS:
        try:
            found[path] = resolve(path)
        except (ImportError, AttributeError) as error:
            facts[path] = f"not importable ({error})"
    for path, value in found.items():
        name = path.rpartition(".")[2]
        facts[path] = _class(value, name, found) if inspect.isclass(value) else signature(value)
        # By identity, since a module that is loaded twice has a second class that `isinstance` does not match.
        if packages := [package for package in PACKAGES if getattr(import_module(package), name, None) is value]:
            facts[path]["also in"] = packages
    for package in (rs, rs.rewards):
        facts[f"{package.__name__}.__all__"] = sorted(name for name in package.__all__ if hasattr(package, name))
    return facts


def instances(**objects):
    """The attributes of objects that rollstream handed out, each named for the pinned class that it should have.

    A class alone does not show what its constructor sets.
    """
    paths = {path.rpartition(".")[2]: path for path in PATHS}
    return {
        paths[name]: _public(dir(value)) if isinstance(value, resolve(paths[name])) else f"replaced by {type(value)}"
        for name, value in objects.items()
    }


def signature(function, *, skip=0):
    """How a function is called: `1`, `2` and so on name its positional arguments, and `x=` is the default of x."""
    facts = {"call": "await" if inspect.iscoroutinefunction(function) else "plain"}
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    for position, parameter in enumerate(parameters, 1):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            facts["*" if parameter.kind is parameter.VAR_POSITIONAL else "**"] = "any"
        elif not parameter.name.startswith("_") or parameter.default is parameter.empty:
            if parameter.kind is not parameter.KEYWORD_ONLY:
                facts[position] = parameter.name
            ending = "/" if parameter.kind is parameter.POSITIONAL_ONLY else "="
            facts[parameter.name + ending] = _default(function, parameter)
    return facts


def _class(cls, name, pinned):
    own = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "rollstream"]
    members = {member for base in own for member in vars(base)} - set(dir(BaseModel)) - set(_fields(cls))
    methods = [member for member in _public(members) if callable(getattr(cls, member))]
    bases = {base.__name__ for base in cls.__mro__} & _OUTSIDE_BASES
    bases |= {path for path, other in pinned.items() if other in cls.__mro__[1:]}
    facts = {
        "bases": sorted(bases),
        "attributes": _public(members.union(_fields(cls)) - set(methods)),
        "protocols": sorted(_PROTOCOLS & {member for base in own for member in vars(base)}),
    }
    if name in BUILT_BY_USERS:
        facts |= {"__init__()": signature(cls), "assignable": _assignable(cls)}
    if hasattr(cls, "exit_status"):
        facts["exit_status"] = cls.exit_status
    for method in methods:
        takes_self = inspect.isfunction(inspect.getattr_static(cls, method))
        facts[f"{method}()"] = signature(getattr(cls, method), skip=int(takes_self))
    return {key: value for key, value in facts.items() if value}


def _public(names):
    return sorted(name for name in names if not name.startswith("_"))


def _fields(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if issubclass(cls, BaseModel):
        return list(cls.model_fields)
    if issubclass(cls, dict):
        return list(cls.__required_keys__ | cls.__optional_keys__)
    return list(getattr(cls, "__struct_fields__", ()))


def _assignable(cls):
    """The attributes that a workflow or an operator may set."""
    options = getattr(cls, "__struct_config__", None) or getattr(cls, "__dataclass_params__", None)
    setters = [name for name, member in inspect.getmembers(cls) if isinstance(member, property) and member.fset]
    return _public({*setters, *(() if options and options.frozen else _fields(cls))})


def _default(function, parameter):
    if parameter.default is parameter.empty:
        return REQUIRED
    value = parameter.default
    if inspect.isclass(function) and issubclass(function, msgspec.Struct):
        # The signature has only a placeholder for a list or a dict.
        (field,) = [field for field in msgspec.structs.fields(function) if field.name == parameter.name]
        value = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    if isinstance(value, msgspec.Struct) and value == type(value)():
        return f"{type(value).__name__}()"  # Its repr would change with each field that it gains.
    if isinstance(value, np.ndarray):
        return f"array({value.tolist()})"
    if isinstance(value, str):
        return json.dumps(value)  # In quotes, so that no text is taken for REQUIRED.
    return value if value is None or isinstance(value, int | float) else repr(value)
