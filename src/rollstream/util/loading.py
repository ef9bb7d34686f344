"""Turns a name in the config into code. Only the config names code: data never does."""

import difflib
import hashlib
import importlib
import importlib.util
import sys
import threading
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from rollstream.errors import InputError, describe

# Without this lock, a second thread could get a module that is only half executed.
_import_lock = threading.RLock()


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return the end of a message about an unknown `word`: the nearest choice, or all of them."""
    known = sorted(choices)
    if close := difflib.get_close_matches(word, known, n=1):
        return f"did you mean {close[0]!r}?"
    return f"choose from {', '.join(known)}" if known else "there are none"


def load(what: str, spec: str, built_in: Mapping[str, str], base: Path) -> Any:
    """Load a built-in by name, `package.module:name`, or `file.py:name` relative to `base`.

    `what` is the kind of code, such as "reward", for error messages.
    """
    source, _, name = built_in.get(spec, spec).rpartition(":")
    if not source:
        raise InputError(f"unknown {what} {spec!r}: {suggest(spec, built_in)} (your own is written file.py:name)")
    try:
        with _import_lock:
            module = _import(source, base)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{what} {spec!r} failed to import: {describe(error)}{_error_location(error)}") from error
    if not hasattr(module, name):
        names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{what} {spec!r}: {source} has no {name!r}; {suggest(name, names)}")
    return getattr(module, name)


def _import(source: str, base: Path) -> ModuleType:
    if not source.endswith(".py"):
        _add_to_path(base)
        return importlib.import_module(source)
    path = (base / Path(source).expanduser()).resolve()
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    # The module gets a private name, so that a user's `pipeline.py` or `math.py` replaces no other module.
    name = f"_rollstream_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        _add_to_path(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _add_to_path(folder: Path) -> None:
    """Let the user's files import their neighbours, without shadowing installed packages."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _error_location(error: BaseException) -> str:
    """Return ` (file, line N)` for where an import failed in the user's code, or an empty string."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if "importlib" not in f.filename]
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames and frames[-1].filename != __file__ else ""
