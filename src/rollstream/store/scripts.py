"""Builds each Lua file into a script that declares its keys.

The script `tasks/grant` is the file `tasks/lua/grant.lua`. `K.name` in it is the run's `Key` of that name, passed in
KEYS. Three comments in a Lua file are directives:

- `--include tasks/ledger` brings in `tasks/lua/lib/ledger.lua`, once.
- `--refused when out of memory` lets Redis refuse the script's first write when it is full. Other scripts still run
  then, since finishing work is what frees memory.
- `--runs without the run` lets the script run while Redis lacks the run. Other scripts are refused then, so that
  nothing is written between a wipe and the restore.
"""

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from rollstream.store.keys import Key

_INCLUDE = re.compile(r"^--include ([\w/]+)$", re.MULTILINE)
_NEEDS_MEMORY = "--refused when out of memory"
_NEEDS_NO_RUN = "--runs without the run"


@dataclass(frozen=True)
class Script:
    """A built script: its source, its SHA-1 for EVALSHA, and the keys to pass it, in order."""

    source: str
    sha: str
    keys: tuple[Key, ...]


def read_lua(name: str, folder: str = "lua") -> str:
    package, _, stem = name.rpartition("/")
    return files("rollstream.store").joinpath(package, folder, f"{stem}.lua").read_text(encoding="utf-8")


@cache
def script(name: str) -> Script:
    """Build the named script from its file and its includes."""
    included: set[str] = set()

    def expand(match: re.Match[str]) -> str:
        if match[1] in included:
            return ""
        included.add(match[1])
        return _INCLUDE.sub(expand, read_lua(match[1], "lua/lib"))

    own = read_lua(name)
    guard = "" if _NEEDS_NO_RUN in own else "--include present\n"
    body = _INCLUDE.sub(expand, f"--include base\n{guard}return run(function()\n{own}end)\n")
    keys = tuple(sorted(set(map(Key, re.findall(r"\bK\.(\w+)", body)))))
    table = ", ".join(f"{key} = KEYS[{index}]" for index, key in enumerate(keys, 1))
    # Redis would refuse a script that has a shebang without this flag before it could decide anything.
    shebang = "" if _NEEDS_MEMORY in body else "#!lua flags=allow-oom\n"
    source = f"{shebang}local K = {{{table}}}\n{body}"
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest(), keys)
