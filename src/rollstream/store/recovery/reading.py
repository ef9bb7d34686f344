"""Finds a run's reading: the version of the rules by which its files' rows become tasks.

A run keeps the reading of the release that made it, so that it resumes with the same tasks. It is stored in the
`config` checkpoint, beside the run's id.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rollstream.config import Config
from rollstream.store.client import RedisClient
from rollstream.store.recovery.checkpoints import FILES, Checkpoint
from rollstream.util import formats


def reading_of(saved: Mapping[str, Any] | None) -> int:
    """Return the reading of a run with this `config` checkpoint. A new run has none, and release 0.1 stored no key."""
    reading: int = saved.get("reading", 1) if saved else formats.TASK_READING.version
    formats.TASK_READING.check(reading, "the run's reading of its task files")
    return reading


def reading_in_folder(config: Config) -> int:
    """Return the reading that the run's folder has, for a process that has not opened its Redis."""
    with suppress(OSError, ValueError):
        if isinstance(saved := json.loads((config.dir / FILES["config"]).read_bytes()), dict):
            return reading_of(saved)
    return reading_of(None)


async def stored_reading(config: Config, client: RedisClient) -> int:
    """Return the reading that Redis has, or else the folder, which not every service can see."""
    saved = await Checkpoint(client, None, "config").read_hash()
    return reading_of(saved) if saved else reading_in_folder(config)
