"""Drives the real Lua scripts in a seeded random order against a small model, and checks the ledger at every step.

Every script is sent twice, as after a lost reply, and the second time must change nothing.
"""

import asyncio
import secrets
from collections import Counter
from dataclasses import dataclass, field

import msgspec
import pytest
import redis
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from rollstream.cluster.ids import ActorId, ReplicaId
from rollstream.errors import FencedError
from rollstream.store import Store
from rollstream.store.tasks.results import Verdict
from rollstream.wire import Task
from rollstream.wire.failure import Failure
from rollstream.wire.journal import OUTCOMES, Outcome, Sealed, Summary
from rollstream.wire.leases import Commit, Lease, Slice

SLICE = 2
PICK = st.integers(0, 1000)
# Wake-ups for the scheduler carry no state, and the lock's value is its time to live.
VOLATILE = (b":events", b":leader")
DUMP = """
local digests = {}
for i, key in ipairs(KEYS) do
  local content = redis.call('TYPE', key).ok == 'hash' and redis.call('HGETALL', key) or {redis.call('DUMP', key)}
  table.sort(content)
  digests[i] = redis.sha1hex(table.concat(content, ' '))
end
return digests
"""


@dataclass
class Model:
    """The expected state of one task."""

    batch: str
    id: str
    n: int
    state: str = "queued"
    seq: int = 0
    todo: dict = field(default_factory=dict)
    tokens: dict = field(default_factory=dict)
    attempts: Counter = field(default_factory=Counter)
    parts: list = field(default_factory=list)
    keeps_samples: bool = False
    closing: bool = False


class Machine(RuleBasedStateMachine):
    def __init__(self, config):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        self.do = self.loop.run_until_complete
        self.store = self.do(Store(config.redis, f"m{secrets.token_hex(4)}").open(config))
        self.redis = redis.Redis.from_url(config.redis, protocol=2)
        self.send, self.store.client.run = self.store.client.run, self.send_twice
        self.tasks, self.leases, self.results, self.seen = [], [], [], {}
        self.epoch = self.do(self.store.leases.lead("first", 600))

    def keys(self):
        return self.redis.keys(self.store.client.key("*"))

    def snapshot(self):
        keys = sorted(key for key in self.keys() if not key.endswith(VOLATILE))
        dumps = dict(zip(keys, self.redis.eval(DUMP, len(keys), *keys), strict=True))
        # Lua packs a table's fields in no fixed order, so records are compared unpacked.
        for key in dumps.keys() & {self.store.client.key(name).encode() for name in ("batches", "live")}:
            dumps[key] = {name: msgspec.msgpack.decode(value) for name, value in self.redis.hgetall(key).items()}
        return dumps

    async def send_twice(self, name, args, *rest, **named):
        first = await self.send(name, args, *rest, **named)
        if name in ("tasks/inspect", "blobs/expired"):
            return first
        before = self.snapshot()
        second = await self.send(name, args, *rest, **named)
        assert self.snapshot() == before, f"{name} is not safe to repeat"
        return second if name == "tasks/admit" else first

    def having(self, *states):
        return [task for task in self.tasks if task.state in states]

    @rule(sizes=st.lists(st.integers(1, 5), min_size=1, max_size=3))
    def submit(self, sizes):
        batch = f"b{len(self.tasks)}"
        self.tasks += [Model(batch, f"t{i}", n) for i, n in enumerate(sizes)]
        assert self.do(self.store.batches.submit(batch, [Task(id=f"t{i}", n=n) for i, n in enumerate(sizes)]))
        self.admit(4)

    @rule(samples=st.integers(1, 12))
    def admit(self, samples):
        admission = self.do(self.store.leases.admit(self.epoch, self.seen, samples, SLICE))
        self.seen = admission.seen
        for seq, live, _ in admission.tasks:
            (task,) = [task for task in self.tasks if (task.batch, task.id) == (live.batch, live.id)]
            if task.state == "queued":
                task.seq, task.state, task.closing = seq, "scoring" if task.keeps_samples else "running", False
                task.tokens, task.attempts = {}, Counter()
                task.todo = {i // SLICE: list(range(i, min(i + SLICE, task.n))) for i in range(0, task.n, SLICE)}
                task.parts = task.parts if task.keeps_samples else []
            assert (task.seq, task.state) == (seq, "scoring" if live.scoring else "running")

    @precondition(lambda self: self.having("running"))
    @rule(pick=PICK)
    def grant(self, pick):
        task = self.having("running")[pick % len(self.having("running"))]
        for index, todo in task.todo.items():
            lease = Lease(task.seq, index, secrets.token_hex(4), task.attempts[index] + 1, todo, 1, "", "train", b"")
            free = bool(todo) and index not in task.tokens and not task.closing
            assert self.do(self.store.leases.grant(self.epoch, [(ActorId(ReplicaId.runner(0), 1), lease)])) == [free]
            if free:
                task.tokens[index], task.attempts[index] = lease.token, lease.attempt
                self.leases.append((task, lease))

    def holds(self, task, lease):
        return task.state == "running" and task.seq == lease.seq and task.tokens.get(lease.index) == lease.token

    def end_lease(self, task, index):
        del task.tokens[index]
        if task.closing and not task.tokens:
            task.state = "scoring" if task.parts else "cancelled"
        elif not any(task.todo.values()):
            task.state = "scoring"

    @precondition(lambda self: self.leases)
    @rule(pick=PICK, failed=st.sampled_from([0, 0, 0, 1, 2]), blob=st.booleans())
    def commit(self, pick, failed, blob):
        """Commit as the lease's holder, or as a zombie whose lease ended long ago."""
        for task, lease in self.leases[pick % len(self.leases) :][:3]:
            done, payload = lease.samples[failed:], secrets.token_bytes(4)
            commit = Commit(lease.seq, lease.index, lease.token, done, Failure("no") if failed else None)
            commit.n = 1 << 30 if blob else 0  # A tiny share of its group makes any payload a blob.
            holds = self.holds(task, lease)
            assert self.do(self.store.leases.commit([(commit, payload)])) == [holds]
            if holds:
                task.todo[lease.index] = lease.samples[:failed]
                task.parts += [payload] if done else []
                self.end_lease(task, lease.index)

    @precondition(lambda self: self.leases)
    @rule(pick=PICK)
    def revoke(self, pick):
        task, lease = self.leases[pick % len(self.leases)]
        self.do(self.store.leases.revoke(self.epoch, [(lease.seq, lease.index, Slice(token=lease.token))]))
        if self.holds(task, lease):
            self.end_lease(task, lease.index)

    @precondition(lambda self: self.having("running", "scoring"))
    @rule(pick=PICK)
    def dead_letter(self, pick):
        task = self.having("running", "scoring")[pick % len(self.having("running", "scoring"))]
        self.do(self.store.leases.dead_letter(self.epoch, [(task.seq, Failure("gave up"))]))
        if task.state == "running":
            task.state, task.keeps_samples = "dead", False

    @precondition(lambda self: self.having("scoring") or self.results)
    @rule(pick=PICK, outcome=st.sampled_from(["delivered", "delivered", "filtered", "dead"]))
    def finish(self, pick, outcome):
        """Give a verdict as the first worker to finish, or as one that took too long."""
        self.results += self.do(self.store.results.take("worker", 100, 0))
        result = self.results[-1 - pick % min(3, len(self.results))]
        task = next((task for task in self.having("scoring") if task.seq == result.seq), None)
        verdict = Verdict(result.id, result.seq, outcome, summary=Summary(samples=1))
        payload = b"group" if outcome == "delivered" else b""
        if task:
            assert [bytes(part) for part in self.do(self.store.results.load(result)).parts] == task.parts
        assert self.do(self.store.results.finish([(verdict, payload)])) == [task is not None]
        if task:
            task.state, task.keeps_samples = outcome, outcome == "dead"

    @precondition(lambda self: self.having("dead"))
    @rule()
    def retry(self):
        dead = self.having("dead")
        assert {(d.batch, d.task_id) for d in self.do(self.store.batches.dead())} == {(t.batch, t.id) for t in dead}
        assert self.do(self.store.batches.retry([task.seq for task in dead])) == len(dead)
        for task in dead:
            task.state = "queued"

    @precondition(lambda self: len(self.tasks) > 4)
    @rule(pick=PICK, rest=st.sampled_from(["carry", "cancel", "partial"]))
    def close(self, pick, rest):
        batch = self.tasks[pick % len(self.tasks)].batch
        self.do(self.store.batches.cancel(batch, "asked", rest))
        for task in self.having("queued", "running"):
            if task.batch != batch or rest == "carry":
                continue
            if rest == "cancel" or task.state == "queued":
                task.state = "cancelled"
            elif task.tokens:
                task.closing = True
            else:
                task.state = "scoring" if task.parts else "cancelled"

    @rule()
    def change_leader(self):
        old = self.epoch
        self.redis.delete(self.store.client.key("leader"))
        self.epoch, self.seen = self.do(self.store.leases.lead(secrets.token_hex(4), 600)), {}
        with pytest.raises(FencedError):
            self.do(self.store.leases.dead_letter(old, [(task.seq, Failure("late")) for task in self.tasks]))

    @invariant()
    def the_ledger_matches(self):
        ledger, states = self.do(self.store.ledger()), Counter(task.state for task in self.tasks)
        assert ledger.submitted == len(self.tasks) == ledger.pending + sum(ledger.outcomes.values())
        assert ledger.outcomes == {outcome: states[outcome] for outcome in OUTCOMES}
        assert (ledger.queued, ledger.running, ledger.scoring) == tuple(
            map(states.__getitem__, ("queued", "running", "scoring"))
        )

    @invariant()
    def every_byte_is_counted(self):
        self.do(self.store.blobs.collect())
        held = self.having("running", "scoring") + [t for t in self.having("dead", "queued") if t.keeps_samples]
        samples = sum(len(part) for task in held for part in task.parts)
        assert self.do(self.store.ledger()).bytes == samples + len(b"group") * len(self.having("delivered"))

    def teardown(self):
        try:
            self.check_the_end()
        finally:
            self.redis.delete(*self.keys())
            self.redis.close()
            self.do(self.store.close())
            self.loop.close()

    def check_the_end(self):
        """End all the work, and check that each group is in one step and no key of unfinished work is left."""
        self.do(self.store.batches.retry([task.seq for task in self.having("dead")]))
        for batch in {task.batch for task in self.tasks}:
            self.do(self.store.batches.cancel(batch, "the end"))
        for result in self.results + self.do(self.store.results.take("worker", 1000, 0)):
            self.do(self.store.results.finish([(Verdict(result.id, result.seq, "filtered"), b"")]))
        self.do(self.store.batches.end_of_data())
        records = self.do(self.store.log.records(0, 10_000))
        offsets = [record.offset for record in records if isinstance(record, Outcome) and record.offset]
        assert [record.position for record in records] == list(range(1, len(records) + 1))
        assert offsets == list(range(1, len(self.having("delivered")) + 1))
        assert sorted(o for record in records if isinstance(record, Sealed) for o in record.offsets) == offsets
        key = self.store.client.key
        assert not self.redis.exists(
            *map(key, ("live", "parts", "inflight", "unsealed", "dead", "dead_tasks", "timers"))
        )
        self.do(self.store.blobs.collect())
        assert not [name for name in self.keys() if b"blob" in name or b"dead" in name]
        assert not any(self.redis.xlen(key(stream)) for stream in ("tasks", "retries", "results"))


@pytest.mark.slow
@pytest.mark.parametrize("training", [None, {"groups_per_step": 3}])
def test_the_scripts_behave_as_the_model_does(make_config, training):
    run_state_machine_as_test(
        lambda: Machine(make_config(training=training)),
        settings=settings(
            max_examples=40,
            stateful_step_count=60,
            deadline=None,
            derandomize=True,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
