"""The scheduler service, which stands by until it holds the leader lock and then runs a `Leader`."""

import asyncio
import logging

from rollstream.cluster.handles import Factory
from rollstream.config import Config
from rollstream.errors import FencedError, RollstreamError
from rollstream.scheduler.leader import Leader
from rollstream.store import Store
from rollstream.store.registry import Process, this_process
from rollstream.util.aio import race

log = logging.getLogger(__name__)


class Scheduler:
    """One scheduler process. It starts a new `Leader` whenever it gains the lock, and after each outage of Redis."""

    def __init__(self, config: Config, store: Store, factory: Factory, name: str | None = None) -> None:
        self._config, self._store, self._factory = config, store, factory
        self._process = this_process("scheduler")
        self._process.name = name or self._process.name
        self._ttl = config.scheduler.leader_ttl
        self.epoch = 0
        self.leader: Leader | None = None

    async def run(self) -> None:
        await race(self._lead_forever(), self._store.registry.send_heartbeats(self._describe))

    async def step_down(self, *, kill_actors: bool) -> None:
        """Release the lock at once. `kill_actors` also kills the actors, which otherwise wait for the next leader."""
        if kill_actors and self.epoch:
            for actor_id in await self._factory.ids():
                if actor := await self._factory.find(actor_id):
                    await self._store.registry.check_epoch(self.epoch)
                    await actor.kill()
        await self._store.leases.resign(self._process.name)
        await self._store.registry.heartbeat([], [self._process.name])

    def _describe(self) -> Process:
        self._process.state = "up" if self.epoch else "standby"
        return self._process

    async def _lead_forever(self) -> None:
        while True:
            self.epoch = await self._store.leases.lead(self._process.name, self._ttl)
            if not self.epoch:
                await asyncio.sleep(self._ttl / 10)
                continue
            log.info("leading with epoch %d", self.epoch)
            await self._store.control.fatal_error.set(None)
            self.leader = Leader(self._config, self._store, self._factory, self.epoch)
            try:
                await race(self.leader.run(), self._renew(self.leader))
            except FencedError:
                log.warning("another scheduler has taken over")
            except RollstreamError as error:
                await self._store.control.fatal_error.set(str(error))
                raise

    async def _renew(self, leader: Leader) -> None:
        """Renew the lock, and return once this scheduler's epoch no longer leads."""
        while await self._store.leases.lead(self._process.name, self._ttl, leader.events_read) == self.epoch:
            await asyncio.sleep(self._ttl / 5)
