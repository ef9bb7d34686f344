"""A whole run on one event loop: real Redis, scheduler, runners, engines and pipeline, and no Ray."""

import asyncio
from functools import partial

from rollstream.client.run import AsyncRun
from rollstream.cluster.local import LocalActors
from rollstream.pipeline.service import run_pipeline
from rollstream.producers.feeder import feed_after_rewinds, run_feeder
from rollstream.scheduler.service import Scheduler
from rollstream.stack.actors import build
from rollstream.store import Store
from rollstream.store.log.history import History
from rollstream.util.aio import cancel
from rollstream.wire import Task, decode_group


def tasks(count, n=1, **fields):
    return [Task(id=f"q{index}", prompt=f"question {index}", n=n, **fields) for index in range(count)]


class Rig:
    """A run whose services are asyncio tasks, by name in `services`, and whose actors are local objects."""

    def __init__(self, config):
        self.config = config
        self.actors = LocalActors(partial(build, config))
        self.services = {}
        self._stores = []

    async def new_store(self):
        self._stores.append(await Store(self.config.redis, self.config.name, retry_timeout=None).open(self.config))
        return self._stores[-1]

    async def start(self):
        self.store = await self.new_store()
        self.run = AsyncRun(self.store, self.config.dir, self.config)
        self.history = History(self.store.log, self.config.dir)
        self.scheduler = await self.start_scheduler("scheduler")
        await self.start_service("pipeline", partial(run_pipeline, engines=self.actors))
        if self.config.sources:
            await self.start_service("feeder", self._feed)
        return self

    async def _feed(self, config, store):
        """Feed as a stack does, but as two services, so that a test can await the end of the data."""
        await run_feeder(config, store)
        if config.training:
            self.services["finished feeder"] = asyncio.create_task(feed_after_rewinds(config, store))

    async def start_scheduler(self, name):
        scheduler = Scheduler(self.config, await self.new_store(), self.actors, name)
        self.services[name] = asyncio.create_task(scheduler.run())
        return scheduler

    async def start_service(self, name, service):
        self.services[name] = asyncio.create_task(service(self.config, await self.new_store()))

    async def kill_service(self, name):
        await cancel(self.services.pop(name))

    def live(self, prefix):
        """List the living actors whose ids start with `prefix`, such as `runner` or `engine`."""
        return [
            actor for id_, actor in sorted(self.actors.actors.items()) if actor.alive and str(id_).startswith(prefix)
        ]

    async def delivered(self):
        """Return every group delivered so far."""
        last = (await self.store.log.head()).offset
        return [decode_group(payload) for payload in await self.history.groups_at(range(1, last + 1))]

    async def roll(self, batch, **options):
        """Submit, wait, and return the batch's status."""
        return await (await self.run.submit(batch, **options)).wait(timeout=120)

    async def stop(self):
        """Stop everything, and raise the error of any service that died. Pop one that is meant to die first."""
        ended = [task for task in self.services.values() if task.done()]
        await cancel(*self.services.values())
        await self.actors.close()
        for store in self._stores:
            await store.close()
        for task in ended:
            task.result()
