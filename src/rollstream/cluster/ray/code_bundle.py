"""The code bundle: the user's files and environment variables, which an actor takes along to another node.

It travels as an argument of the actor. Ray's `runtime_env` would show the values in its logs and on command lines.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rollstream.config import Config
from rollstream.errors import InputError
from rollstream.util.files import atomic

_MAX_BYTES = 64 << 20
_CODE = re.compile(r"(?P<source>[^:\n]+\.py|[A-Za-z_][\w.]*):[A-Za-z_]\w*")


@dataclass(frozen=True)
class CodeBundle:
    """The environment variables and files to ship with each actor."""

    variables: dict[str, str] = field(repr=False)
    files: dict[Path, bytes] = field(repr=False)
    """The files' contents, by absolute path on the scheduler's node."""

    def unpack(self, config: Config) -> Config:
        """Set the variables. Unless this node sees the same files, write them out and point the config at them."""
        os.environ.update(self.variables)
        with suppress(OSError):
            if all(path.read_bytes() == content for path, content in self.files.items()):
                return config
        # The folder is named by its content, so that a node's actors share one copy: a killed actor could not remove
        # its own.
        digest = hashlib.sha256(repr(self.files).encode()).hexdigest()[:16]
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rollstream", digest)
        for path, content in self.files.items():
            if not (copy := root.joinpath(*path.parts[1:])).exists():
                with atomic(copy, mode=0o600) as file:
                    file.write(content)
        base = root.joinpath(*config.base.parts[1:])
        base.mkdir(parents=True, exist_ok=True)
        return config.model_copy(update={"base": base})


def variables(config: Config) -> dict[str, str]:
    """Return the variables of `cluster.env`. An entry with no `=` takes its value from this process."""
    found = {}
    for entry in config.cluster.env:
        name, given, value = entry.partition("=")
        if not given and name not in os.environ:
            raise InputError(f"cluster.env: the environment variable {name} is not set")
        found[name] = value if given else os.environ[name]
    return found


def files(config: Config) -> dict[Path, bytes]:
    """Read the files to ship: the code that the config names, all that it can import nearby, and `cluster.files`."""
    paths: set[Path] = set()
    folders: set[Path] = set()
    for source in _sources(config.model_dump()):
        top = config.base / source.partition(".")[0]
        if source.endswith(".py"):
            if (path := Path(os.path.normpath(config.base / source))).is_file():
                paths.add(path)
                folders.add(path.parent)
        elif top.is_dir() or top.with_suffix(".py").is_file():
            folders.add(config.base)
    templates = (config.base / engine.chat_template for engine in config.engines.values() if engine.chat_template)
    paths.update(Path(os.path.normpath(path)) for path in templates if path.is_file())
    for folder in folders:
        paths.update(_importable(folder, config.dir))
    for pattern in config.cluster.files:
        paths.update(_matching(config.base, pattern))
    sizes = {path: path.stat().st_size for path in paths}
    if (total := sum(sizes.values())) > _MAX_BYTES:
        raise InputError(
            f"the files for other nodes come to {total >> 20} MiB and the limit is {_MAX_BYTES >> 20}; "
            f"the largest is {max(sizes, key=sizes.__getitem__)}. Put large data where every node can read it"
        )
    return {path: path.read_bytes() for path in sorted(paths)}


def _sources(value: object) -> Iterator[str]:
    """Yield the file or module of each `source:name` anywhere in the config."""
    if isinstance(value, str):
        if match := _CODE.fullmatch(value):
            yield match["source"]
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _sources(item)


def _importable(folder: Path, run_folder: Path) -> Iterator[Path]:
    """Yield the Python files that can be imported from `folder`, leaving out environments and the run's folder."""

    def may_hold_code(path: Path) -> bool:
        is_environment = (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists()
        return path.name.isidentifier() and path != run_folder and not is_environment

    for parent, children, names in os.walk(folder):
        children[:] = [name for name in children if os.access(Path(parent, name), os.X_OK)]
        children[:] = [name for name in children if may_hold_code(Path(parent, name))]
        found = (Path(parent, name) for name in names if name.endswith(".py"))
        yield from (path for path in found if os.access(path, os.R_OK))


def _matching(base: Path, pattern: str) -> list[Path]:
    """List the files that a glob of `cluster.files` matches, including those in matching folders."""
    try:
        found = list(base.glob(pattern))
    except (ValueError, NotImplementedError):
        raise InputError(f"cluster.files: {pattern!r} is not a glob relative to {base}") from None
    found = [path for match in found for path in (match.rglob("*") if match.is_dir() else [match]) if path.is_file()]
    if not found:
        raise InputError(f"cluster.files: no file in {base} matches {pattern!r}")
    return [Path(os.path.normpath(path)) for path in found]
