"""A seeded simulation of pacing, on the real scripts: no mix of events deadlocks it or breaks the staleness bound.

Each turn, one of the things that could happen next does. A deadlock is a turn on which nothing can.
"""

import random
from collections import Counter

import pytest

from rollstream.cluster.ids import ActorId, ReplicaId
from rollstream.store.log.streams import CursorId
from rollstream.store.tasks.results import Verdict
from rollstream.wire import Task
from rollstream.wire.failure import Failure
from rollstream.wire.journal import GroupLayout, Summary
from rollstream.wire.leases import Commit, Lease
from rollstream.wire.weights import Serving

GROUP = b"x" * 100


class World:
    """A simulated run. Each of the events in `play` returns whether it had anything to do."""

    def __init__(self, store, training, rng):
        self.store, self.training, self.rng = store, training, rng
        self.filtered, self.dead = rng.choice([0, 0.3, 0.8]), rng.choice([0, 0.2])
        self.checkpoint_every, self.lazy_acks = rng.randint(1, 4), rng.random() < 0.5
        self.batches, self.faults = 10, rng.choice([0, 6])
        self.seen, self.known, self.admitted, self.running = {}, set(), [], []
        self.serving, self.loading, self.step_of = 0, [], {0: 0}
        self.version_of, self.trained, self.saved, self.owes_weights = {}, [], 0, False
        self.steps, self.worst, self.cursor_id = {}, 0, CursorId("trainer", 0, 1, "first")

    async def feed(self):
        if not self.batches:
            return False
        self.batches -= 1
        batch = [Task(id=str(i)) for i in range(self.rng.randint(1, 6))]
        await self.store.batches.submit(f"b{self.batches}", batch, "eval" if self.rng.random() < 0.2 else "train")
        if not self.batches:
            await self.store.batches.end_of_data()
        return True

    async def admit(self):
        admission = await self.store.leases.admit(self.epoch, self.seen, self.rng.randint(1, 8), 1)
        self.seen, new = admission.seen, [entry for entry in admission.tasks if entry[0] not in self.known]
        self.known |= {seq for seq, _, _ in new}
        self.admitted += new
        return bool(new or admission.behind)

    async def start(self):
        if self.admitted:
            seq, task, _ = self.admitted.pop(0)
            self.running.append((seq, task.kind, {self.serving}))
            return True

    async def finish(self):
        if not self.running:
            return False
        # The newest task usually finishes first, so that some tasks straggle for a long time.
        seq, kind, versions = self.running.pop(-1 if self.rng.random() < 0.7 else 0)
        leases = self.store.leases
        if self.rng.random() < self.dead:
            await leases.dead_letter(self.epoch, [(seq, Failure("gave up"))])
            return True
        await leases.grant(
            self.epoch, [(ActorId(ReplicaId.runner(0), 1), Lease(seq, 0, "token", 1, [0], 1, "", kind, b""))]
        )
        await leases.commit([(Commit(seq, 0, "token", [0]), GROUP)])
        (result,) = await self.store.results.take("worker", 1, 0)
        outcome = "evaluated" if kind == "eval" else "filtered" if self.rng.random() < self.filtered else "delivered"
        summary = Summary(samples=1, oldest_version=min(versions), newest_version=max(versions))
        verdict = Verdict(result.id, seq, outcome, summary=summary, layout=GroupLayout([2], 1, sorted(versions)))
        await self.store.results.finish([(verdict, b"" if outcome == "filtered" else GROUP)])
        self.version_of.setdefault((await self.store.log.head()).offset, min(versions, key=self.step_of.get))
        return True

    async def archive(self):
        start, end = await self.store.log.archived(), await self.store.log.head()
        if start != end:
            self.steps |= {step.step: step for step in await self.store.log.steps(0, 1000)}
            await self.store.log.mark_archived(start.position, end, await self.store.log.records(start.position, 9999))
            return True

    async def train(self):
        if self.owes_weights:
            self.owes_weights = False
            version = await self.store.weights.publish(len(self.trained))
            self.step_of[version] = len(self.trained)
            self.loading.append(version)
            return True
        number = len(self.trained) + 1
        self.steps |= {step.step: step for step in await self.store.log.steps(number - 1, 1)}
        if not (step := self.steps.get(number)):
            return False
        self.worst = max([self.worst, *(number - self.step_of[self.version_of[offset]] for offset in step.offsets)])
        self.trained.append(step.offsets)
        self.owes_weights = number % self.training["sync_every"] == 0
        self.saved = number if number % self.checkpoint_every == 0 else self.saved
        await self.store.log.move(self.cursor_id, step=self.saved if self.lazy_acks else number, awaited=number + 1)
        return True

    async def load(self):
        if self.loading:
            self.serving = self.loading.pop(0)
            for _, _, versions in self.running:  # Some episodes take a turn on the new weights.
                versions.update([self.serving] if self.rng.random() < 0.5 else [])
            await self.store.weights.report(
                self.epoch, Serving(), step=self.step_of[self.serving], loaded=[self.serving]
            )
            return True

    async def restart_trainer(self):
        self.cursor_id = self.cursor_id._replace(token=str(self.faults))
        del self.trained[self.saved :]
        await self.store.log.move(self.cursor_id, claim=True, step=self.saved, offset=0, awaited=self.saved + 1)
        self.owes_weights = True

    async def restart_scheduler(self):
        await self.store.client.call("DEL", self.store.client.key("leader"))
        self.epoch, self.seen = await self.store.leases.lead(str(self.faults), 600), {}

    async def retry_dead(self):
        await self.store.batches.retry([dead.seq for dead in await self.store.batches.dead()])

    async def play(self):
        self.epoch = await self.store.leases.lead("first", 600)
        await self.store.log.move(self.cursor_id, claim=True, awaited=1)
        events = [self.feed, self.admit, self.start, self.finish, self.archive, self.train, self.load]
        speeds = {event: self.rng.choice([1, 10]) for event in events}
        for _ in range(10_000):
            if self.faults and self.rng.random() < 0.04:
                self.faults -= 1
                await self.rng.choice([self.restart_trainer, self.restart_scheduler, self.retry_dead])()
            for event in sorted(events, key=lambda event: self.rng.expovariate(speeds[event])):
                if await event():
                    break
            else:
                return
        raise AssertionError("it goes round for ever")


async def simulate(open_store, seed):
    rng = random.Random(seed)
    training = {
        "groups_per_step": rng.choice([None, 1, 4]),
        "sync_every": rng.choice([1, 1, 2, 3]),
        "max_staleness": rng.choice([0, 0, 1, 2, None]),
        "stragglers": rng.choice(["wait", "wait", "drop"]),
    }
    pipeline = {"max_bytes": rng.choice([300, 1 << 30])}
    store = await open_store(name=f"paced-{seed}", training=training, pipeline=pipeline)
    world = World(store, training, rng)
    await world.play()
    ledger, case = await store.ledger(), f"seed {seed}: {training} {pipeline}"

    assert not ledger.pending and not ledger.unsealed, f"deadlock, held by {ledger.held}; {case}"
    assert sorted(offset for step in world.trained for offset in step) == list(range(1, ledger.offset + 1)), case
    if training["max_staleness"] is None:
        return "unbounded"
    bound = training["max_staleness"] + training["sync_every"]
    assert world.worst <= bound, case
    if training["stragglers"] == "wait" and training["groups_per_step"]:
        assert not ledger.outcomes["stale"], case
    return "at the bound" if world.worst == bound else "within"


@pytest.mark.slow
async def test_no_mix_of_events_deadlocks_pacing_or_breaks_the_bound(open_store):
    endings = Counter([await simulate(open_store, seed) for seed in range(150)])
    assert endings["at the bound"] > 50, "the simulation hardly presses on the bound"
