"""`Store`, the entry point to one run's state in Redis."""

import json
import secrets
from typing import Self

from rollstream.config import Config
from rollstream.errors import FencedError, InputError
from rollstream.store.blobs.blobs import Blobs
from rollstream.store.calls import Calls
from rollstream.store.client import RedisClient
from rollstream.store.control import Control, StatusNotes
from rollstream.store.episodes.journals import Journals
from rollstream.store.keys import Key
from rollstream.store.log.streams import Log
from rollstream.store.recovery.hint import resume_hint
from rollstream.store.registry import Registry
from rollstream.store.tasks.batches import Batches
from rollstream.store.tasks.leases import Leases
from rollstream.store.tasks.ledger import Ledger, read_ledger
from rollstream.store.tasks.results import Results
from rollstream.store.weights.versions import Weights
from rollstream.util import formats


class Store:
    """One run's state in Redis, with an attribute for each part of it. Call `open` before using those."""

    def __init__(self, url: str, name: str, retry_timeout: float | None = 30) -> None:
        self.client = RedisClient(url, name, retry_timeout)
        self.name = name
        self.id = ""
        """The run's random id, which tells it from an earlier run of the same name. It is set by `open`."""
        self.copy_id = ""
        """What tells the run from the one whose folder it is a copy of, if it is one. It is set by `open`."""
        self.batches = Batches(self.client)
        self.leases = Leases(self.client)
        self.journals = Journals(self.client)
        self.results = Results(self.client)
        self.blobs = Blobs(self.client)
        self.log = Log(self.client)
        self.calls = Calls(self.client)
        self.weights = Weights(self.client)
        self.registry = Registry(self.client)
        self.control = Control(self.client)
        self.notes = StatusNotes(self.client)

    @property
    def cluster_id(self) -> str:
        """The run's id on Ray, where a copy must not find the actors of its original."""
        return self.id + self.copy_id

    async def open(self, config: Config | None = None) -> Self:
        """Open the run. Given its config, create the run if it is new, and store its pacing settings."""
        args = {
            "format": formats.REDIS_KEYS.version,
            "id": secrets.token_hex(6),
            "pacing": config and pacing_of(config),
        }
        match await self.client.run("open", args):
            case [b"ok", run_id]:
                copy_id = await self.client.call("HGET", self.client.key(Key.CHECKPOINT_CONFIG), "copy_id")
                self.id, self.copy_id = run_id.decode(), json.loads(copy_id) if copy_id else ""
            case [b"newer", found]:
                formats.REDIS_KEYS.check(found, f"run {self.name!r}")
            case [b"other_steps"] if config:
                change = "training.groups_per_step cannot change to or from null"
                raise InputError(f"run {self.name!r} has begun: {change}.\n{resume_hint(config)}")
            case _:
                raise InputError(f"this Redis has no run named {self.name!r}; start it with `rollstream up`")
        return self

    async def current_id(self) -> str | None:
        """Return the id of the run that has this store's name now, or None if Redis has no such run."""
        found = await self.client.call("HGET", self.client.key(Key.META), "id")
        return found.decode() if found else None

    async def check_same_run(self) -> None:
        """Raise FencedError if a fresh start has put another run in the place of the one that was opened."""
        if await self.current_id() not in (None, self.id):
            raise FencedError(f"run {self.name!r} has been started over since this process connected: connect again")

    async def ledger(self) -> Ledger:
        return await read_ledger(self.client)

    async def close(self) -> None:
        await self.client.close()


def pacing_of(config: Config) -> dict[str, object]:
    """Return the settings that the Lua scripts pace a run by."""
    pacing: dict[str, object] = {"max_bytes": int(config.pipeline.max_bytes)}
    pacing["pause_after_dead"] = config.scheduler.pause_after_dead
    if training := config.training:
        pacing |= training.model_dump(include={"groups_per_step", "sync_every", "max_staleness", "stragglers"})
        pacing["trainer"] = training.reader
        pacing["colocated_engines"] = config.engine.count if config.engine.colocate else 0
    return pacing
