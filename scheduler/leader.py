"""The leader is the scheduler's main loop: it admits tasks, has them assigned, and records and sends their leases."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Collection

from rollstream.cluster.handles import Factory
from rollstream.cluster.ids import QUARANTINE, ActorId, ReplicaId, replicas_of
from rollstream.config import Config
from rollstream.config.root import workflow_named, workflows_of
from rollstream.scheduler import retries
from rollstream.scheduler.actor_manager import ActorManager
from rollstream.scheduler.assigner import Assigner
from rollstream.scheduler.calls import relay_calls
from rollstream.scheduler.dispatcher import Dispatcher
from rollstream.store import Store
from rollstream.store.registry import HEARTBEAT_INTERVAL
from rollstream.store.tasks.leases import Admission
from rollstream.util.aio import race, wait_for
from rollstream.wire.leases import Lease

log = logging.getLogger(__name__)

_RECONCILE_INTERVAL = 0.5


class Leader:
    """One unbroken period of leadership.

    A leader builds its state from Redis, and ends as soon as it may have missed a change there. A takeover and an
    outage therefore have one recovery path: a new `Leader`.
    """

    def __init__(self, config: Config, store: Store, factory: Factory, epoch: int) -> None:
        self._config, self._store, self._epoch = config, store, epoch
        self._wake = asyncio.Event()
        self.assigner = Assigner(config)
        self.dispatcher = Dispatcher(config, store, epoch, self.assigner, self._wake.set)
        self.actors = ActorManager(config, factory, store.registry, epoch, self.dispatcher)
        self._seen: dict[str, int] = {}
        self._runner_count = config.runners.count
        self._reconciled: tuple[int, bool] | None = None
        """The number of runners, and whether quarantine was needed, at the last `_reconcile_replicas`."""
        self._reconciled_at = 0.0
        self._paused = False
        self._outside = [name for name in ("", *workflows_of(config)) if workflow_named(config, name) == "outside"]
        self._guard = store.client.rollback_guard()
        self.events_read = b"0-0"

    async def run(self) -> None:
        """Lead until an outage of Redis, after which a reply may have been lost or the data rolled back."""
        try:
            self.events_read = await self._store.leases.latest_event()
            await self._admit()
            self.dispatcher.unadopted = alive = await self.actors.take_over(self._wanted())
            for runner in self.assigner.loads.keys() - alive:
                await self._store.leases.revoke(self._epoch, self.assigner.remove_runner(runner, crashed=False))
            calls = relay_calls(self._store.calls, self.actors, self._epoch)
            await race(
                self._schedule_forever(),
                self._apply_events(),
                self._report_forever(),
                self.actors.run(),
                self.dispatcher.weights.run(),
                calls,
            )
        finally:
            await self.actors.stop()
            await self.dispatcher.stop()

    async def _apply_events(self) -> None:
        """Pass the changes that Redis reports on to the assigner. Returns after an outage."""
        while not self._guard.tripped:
            cursor, changes = await self._store.leases.events(self.events_read, wait=1)
            now = time.monotonic()
            for change in changes:
                self.assigner.apply(change, now)
            if cursor != self.events_read:
                self.events_read = cursor
                self._wake.set()

    async def _schedule_forever(self) -> None:
        while True:
            admission = await self._admit()
            await self._stop_and_dead_letter()
            await self._grant(self.assigner.assign(time.monotonic()))
            self._reconcile_replicas()
            if admission.closes_next and (admission.closes_in or 0) <= 0:
                await self._store.leases.close_if_due(self._epoch, admission.closes_next)
            due = self.assigner.next_due()
            waits = (0 if admission.behind else 1, admission.closes_in, due and due - time.monotonic())
            await wait_for(self._wake, min(wait for wait in waits if wait is not None))

    async def _admit(self) -> Admission:
        """Admit as many tasks as the assigner has capacity for, and take in the timeout and `rollstream scale`."""
        assigner = self.assigner
        admission = await self._store.leases.admit(
            self._epoch, self._seen, assigner.demand(), assigner.slice_size, assigner.agent_demand(), self._outside
        )
        self._seen, now = admission.seen, time.monotonic()
        self._runner_count = self._config.runners.count if admission.runners is None else admission.runners
        if self._paused != bool(admission.breaker):
            self._paused = not self._paused
            log.warning("admission %s", f"is {admission.breaker.explain()}" if admission.breaker else "resumes")
        observed = admission.closed_batches, admission.slice_seconds, admission.slices
        assigner.timeout = retries.timeout(self._config.scheduler, *observed)
        for seq, task, payload in admission.tasks:
            assigner.add(seq, task, payload, now)
        return admission

    async def _stop_and_dead_letter(self) -> None:
        """Stop the attempts and dead-letter the tasks that the assigner has marked."""
        # A stop for a runner that has yet to be adopted is kept until it has been.
        stops, self.assigner.stops = self.assigner.stops, []
        for runner, token in stops:
            if replica := self.dispatcher.runners.get(runner):
                self.dispatcher.stop_attempts(replica, [token])
            elif runner in self.assigner.loads:
                self.assigner.stops.append((runner, token))
        dead_letters, self.assigner.dead_letters = self.assigner.dead_letters, []
        if dead_letters:
            await self._store.leases.dead_letter(self._epoch, dead_letters)

    async def _grant(self, grants: list[tuple[ActorId, Lease]]) -> None:
        """Record leases in Redis, and then send each runner those that were accepted."""
        if not grants:
            return
        granted: dict[ActorId, list[Lease]] = defaultdict(list)
        for (runner, lease), accepted in zip(grants, await self._store.leases.grant(self._epoch, grants), strict=True):
            granted[runner].append(lease) if accepted else self.assigner.refused(lease)
        for runner, leases in granted.items():
            if replica := self.dispatcher.runners.get(runner):
                self.dispatcher.assign(replica, leases)
            else:
                # The runner was lost meanwhile, and its revocation may have reached Redis before the grant.
                await self._store.leases.revoke(self._epoch, self.assigner.revocations_for(leases))

    def _reconcile_replicas(self) -> None:
        """Start the replicas that are wanted and drain the others: at once after a change, and otherwise now and then.

        This looks at every replica, which in each pass would make a task's cost grow with their number.
        """
        needs, now = (self._runner_count, self.assigner.needs_quarantine), time.monotonic()
        if needs != self._reconciled or now - self._reconciled_at >= _RECONCILE_INTERVAL:
            self._reconciled, self._reconciled_at = needs, now
            self.actors.want(wanted := self._wanted())
            self.dispatcher.announce_drain(wanted)

    def _wanted(self) -> Collection[ReplicaId]:
        """Return the replicas that should be alive, in order, including the quarantine runner while it has work."""
        quarantine = [QUARANTINE] if self._runner_count and self.assigner.needs_quarantine else []
        return dict.fromkeys(replicas_of(self._config, self._runner_count) + quarantine)

    async def _report_forever(self) -> None:
        """Write the replicas' heartbeats to Redis, for `status`."""
        while True:
            await self._store.registry.heartbeat([replica.process() for replica in self.actors.replicas.values()])
            await wait_for(self.actors.came_up, HEARTBEAT_INTERVAL)
