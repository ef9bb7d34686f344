"""The episode drill's sandboxes. Each is a file that outlives any process, with a line for each effect applied."""

import asyncio
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

FOLDER_VARIABLE = "ROLLSTREAM_DRILL_FOLDER"
"""The environment variable that names the drill's folder, since a clean-up hook is given only an id."""
EPISODE, ATTEMPT = "episode-", "attempt-"
"""The starts of the names of sandboxes, which end with an episode's id or an attempt's."""

_LIVE, _DESTROYED = "sandboxes", "destroyed"


def prepare(folder: Path) -> None:
    for name in (_LIVE, _DESTROYED):
        (folder / name).mkdir()


def effect_of(turn: int, reply: str) -> str:
    """Return the line that a turn's reply adds to its sandbox."""
    return f"{turn}:{reply}"


def observation(effects: Sequence[str]) -> str:
    """Describe a sandbox that has these effects, in text that differs if any of them does."""
    return f"{len(effects)} effects, checksum {zlib.crc32(' '.join(effects).encode()):08x}"


async def apply(name: str, effect: str, seconds: float) -> str:
    """Apply an effect halfway through `seconds`, so that a kill may come before or after it. Returns an observation."""
    path = Path(os.environ[FOLDER_VARIABLE], _LIVE, name)
    await asyncio.sleep(seconds / 2)
    with path.open("a") as file:
        file.write(f"{effect}\n")
    return await _observe(path, seconds / 2)


async def _observe(path: Path, seconds: float) -> str:
    await asyncio.sleep(seconds)
    return observation(path.read_text().splitlines())


async def destroy_episode(episode_id: str) -> None:
    _destroy(EPISODE + episode_id)


async def destroy_attempt(attempt_id: str) -> None:
    _destroy(ATTEMPT + attempt_id)


def _destroy(name: str) -> None:
    """Destroy a sandbox, if there is one. Its file is moved aside, as the checker's evidence."""
    folder = Path(os.environ[FOLDER_VARIABLE])
    with suppress(FileNotFoundError):
        (folder / _LIVE / name).rename(folder / _DESTROYED / name)


def remaining(folder: Path) -> list[str]:
    """List the sandboxes that have not been destroyed."""
    return sorted(path.name for path in (folder / _LIVE).iterdir())


def contents(folder: Path) -> dict[str, list[str]]:
    """Return the effects in every sandbox that there has been, by its name."""
    found: dict[str, list[str]] = {}
    for path in (*(folder / _DESTROYED).iterdir(), *(folder / _LIVE).iterdir()):
        found.setdefault(path.name, []).extend(path.read_text().splitlines())
    return found
