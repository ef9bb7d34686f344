"""Decides which files in a run's folder belong to the run, and so move with it."""

import glob
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rollstream.config import Config
from rollstream.errors import InputError
from rollstream.store.recovery.checkpoints import FILES
from rollstream.store.recovery.resume import EARLIER

_HEX = "[0-9a-f]"
_SERVICES = ("redis", "ray", "pipeline", "pipeline-*", "scorer", "scorer-*", "gateway", "feeder", "scheduler")
_LOGGERS = (*_SERVICES, "runner-*", "engine-*", "quarantine")
_OURS = (
    *FILES.values(),
    "archive",
    "journal",
    "redis",
    "secrets.json",
    "damaged/[0-9]*-[0-9]*-*",
    "evals/[0-9]*-[0-9]*-*/",
    f"raw/{_HEX * 12}.jsonl",
    "weights/step-*-*",
    "weights/.step-*-*",
    *(f"logs/{name}.{ending}" for name in _LOGGERS for ending in ("log", "log.1", "error")),
)
"""Patterns for what rollstream writes. A project may have `logs`, `weights` or `evals` of its own."""
_FOLDERS_OWN = (EARLIER, "folder.json", "owner", "address.json", "lost+found")
"""The names that belong to the folder, and not to any one run in it. So do the lock files."""


def files_to_move(config: Config, saved: Mapping[str, Any]) -> tuple[list[str], bool]:
    """Return the paths to move, relative to the run's folder, and whether that folder is shared with the user's files.

    A folder that was made for the run moves whole, with any trainer's checkpoint, but for what the new config or the
    `saved` one reads. From a shared folder only rollstream's own files move, since nothing tells the others apart.
    """
    folder = config.dir
    ours = {path for pattern in _OURS for path in folder.glob(pattern)}
    needed = set(_inputs(config.model_dump(mode="json"), config._invocation.path))
    for path in needed:
        if any(path.is_relative_to(own) for own in ours):
            raise InputError(f"{path} is one of the old run's files, which a fresh start moves: copy it elsewhere")
    needed.update(path for path in _inputs(saved, None) if not any(path.is_relative_to(own) for own in ours))

    entries = [path for path in folder.iterdir() if path.name not in _FOLDERS_OWN and not path.match(".lock-*")]
    free = [e for e in entries if not any(path.is_relative_to(e) for path in needed) and not _holds_a_run(e, ours)]
    others = [entry for entry in free if not any(own.is_relative_to(entry) for own in ours)]
    began = min((_modified(path) for path in (*ours, *folder.glob(".lock-*"))), default=0)
    is_shared = config.base.is_relative_to(folder) or any(_modified(entry) < began for entry in others)
    whole = [] if is_shared else [entry for entry in free if _can_move(entry, folder)]
    paths = [*whole, *(own for own in ours if not any(own.is_relative_to(entry) for entry in whole))]
    if fixed := [path for path in paths if not _can_move(path, folder)]:
        raise InputError(
            f"{min(fixed)} is on another disk or read-only, so it cannot be set aside: choose another `dir`"
        )
    return sorted(str(path.relative_to(folder)) for path in paths), is_shared


def _inputs(settings: Mapping[str, Any], config_file: str | None) -> Iterator[Path]:
    """Yield the files and folders that a config's JSON values name: tasks, models, templates and code."""
    base = Path(settings["base"])
    if config_file:
        yield Path(config_file).resolve()
        yield Path(config_file).parent.resolve() / Path(config_file).name
    for key, text in _strings(settings):
        if key in ("path", "model", "tokenizer", "chat_template", "files") or ".py:" in text:
            name = text.rpartition(":")[0] if ".py:" in text else text.removeprefix("hf:")
            matches = [name] if os.path.lexists(base / name) else glob.glob(name, root_dir=base, recursive=True)
            for match in filter(None, matches):
                yield from (Path(os.path.normpath(base / match)), (base / match).resolve())


def _strings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each string among JSON values, with the innermost key above it."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _strings(inner, name)
    elif isinstance(value, list):
        for inner in value:
            yield from _strings(inner, key)


def _holds_a_run(entry: Path, ours: set[Path]) -> bool:
    """Return whether an entry is or contains the folder of another run, such as a fork's."""
    return any(stamp.parent not in ours for name in ("folder.json", "*/folder.json") for stamp in entry.glob(name))


def _can_move(path: Path, folder: Path) -> bool:
    """Return whether a path can be renamed within the folder."""
    is_fixed = path.is_dir() and not path.is_symlink() and (path.is_mount() or not os.access(path, os.W_OK))
    return not is_fixed and path.parent.stat().st_dev == folder.stat().st_dev


def _modified(path: Path) -> int:
    return path.lstat().st_mtime_ns
