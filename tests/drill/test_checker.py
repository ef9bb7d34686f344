"""The drill's checker can fail: on altered event logs, and on a store without its lease fence or its bound."""

import asyncio
import tempfile
from pathlib import Path

import msgspec
import pytest

from rollstream.drill import event_log, workload
from rollstream.drill.checker import Coverage, Findings, check, coverage
from rollstream.drill.event_log import Announced, Publishing, Resumed, Saved
from rollstream.drill.faults import KINDS, plan
from rollstream.drill.leftovers import leftovers
from rollstream.drill.proxy import Proxy
from rollstream.drill.report import rows
from rollstream.engines.host import EngineDiedError, EngineHost
from rollstream.engines.sim import SimEngine
from rollstream.errors import InputError
from rollstream.store import scripts
from rollstream.store.keys import Key
from rollstream.store.tasks.leases import Leases
from rollstream.workflows.chat import Chat
from tests.support.waiting import eventually

SETTINGS = workload.SETTINGS | {"engine": {"kind": "sim"}, "reward": f"{workload.__name__}:grade"}


async def digests(started, tasks):
    await started.roll(tasks)
    return [event_log.digest(group) for group in await started.delivered()]


def step(number, *groups):
    return event_log.Taken(number, list(groups), 0)


def sampled_by(group, *versions):
    """Return a group whose last sample has tokens of these versions, and whose others have the first version's."""
    *others, last = (msgspec.structs.replace(sample, versions=versions[:1]) for sample in group[1])
    return group[0], [*others, msgspec.structs.replace(last, versions=versions)]


async def test_each_kind_of_harm_is_reported_and_a_replay_is_none(rig, tmp_path):
    tasks = workload.make_batch(range(3), tmp_path, indirect=False)
    a, b, c = sorted(await digests(await rig(**SETTINGS), tasks))
    saved, resumed = Saved({}), Resumed()

    def altered(**change):
        return c[0], [msgspec.structs.replace(c[1][0], **change), *c[1][1:]]

    assert check(tasks, [step(1, a), saved, step(2, b, c), resumed, step(2, b, c)]) == Findings()
    assert check(tasks, [step(1, a), saved, step(2, b), resumed, step(3, c)]) == Findings(lost={"1"})
    assert check(tasks, [step(1, a, b, c), saved, resumed, step(2, a)]) == Findings(duplicated={"0"})
    assert check(tasks, [step(1, a), step(2, b, c), resumed, step(1, a), step(2, c, b)]) == Findings(corrupt={"1", "2"})
    for wrong in (altered(checksum=1), altered(reward=2.0), altered(seed=1), (c[0], c[1][1:]), (c[0], b[1])):
        assert check(tasks, [step(1, a, b, wrong)]) == Findings(corrupt={"2"})
    assert check(tasks[:2], [step(1, a, b, c)]) == Findings(corrupt={"2"})
    older = [step(1, a), saved, step(2, b), saved, Resumed(discarded=1)]
    assert check(tasks, [*older, step(2, b), resumed, step(2, b), step(3, c)]) == Findings()
    assert check(tasks, [*older, step(3, c)]) == Findings(lost={"1"})


async def test_staleness_is_judged_by_the_step_at_which_each_version_was_published(rig, tmp_path):
    tasks = workload.make_batch(range(1), tmp_path, indirect=False)
    (group,) = await digests(await rig(**SETTINGS), tasks)
    stale, corrupt = Findings(stale={"0"}), Findings(corrupt={"0"})

    def judged(events, number, *versions):
        return check(tasks, [*events, step(number, sampled_by(group, *versions))], max_staleness=2)

    assert (judged([], 3, 0), judged([], 4, 0)) == (Findings(), stale)
    # After a restore, the later version has the older weights.
    restored = [Publishing(8), Announced(1), Resumed(), Publishing(4), Announced(2)]
    assert (judged(restored, 11, 1), judged(restored, 12, 1)) == (Findings(), stale)
    assert (judged(restored, 7, 1, 2), judged(restored, 8, 1, 2)) == (Findings(), stale)
    assert judged(restored, 9, 3) == judged(restored, 9, -1) == corrupt
    # The reader was killed before it learned of version 1.
    killed = [Publishing(8), Resumed(), Publishing(4), Announced(2)]
    assert (judged(killed, 11, 1), judged(killed, 12, 1)) == (Findings(), stale)
    assert judged([Publishing(4), Announced(2)], 5, 1) == corrupt

    undone = [step(4, sampled_by(group, 0)), Resumed(), Publishing(0), Announced(1), step(1, sampled_by(group, 1))]
    assert check(tasks, undone, max_staleness=2) == stale
    assert coverage(tasks, undone) == Coverage(publications=1, restores=1, large_groups=0, staleness_max=3)


async def test_a_large_group_is_checked_to_its_last_byte(rig, tmp_path):
    tasks, started = workload.make_batch(range(1), tmp_path, indirect=False, megabytes=3), await rig(**SETTINGS)
    intact = [step(1, *await digests(started, tasks))]
    assert check(tasks, intact) == Findings() and coverage(tasks, intact).large_groups == 1

    (group,) = await started.delivered()
    assert sum(experience.arrays["noise"].nbytes for experience in group.experiences) > 2_990_000
    group.experiences[-1].arrays["noise"] = changed = group.experiences[-1].arrays["noise"].copy()
    changed.view("u1")[-1, -1] ^= 1
    assert check(tasks, [step(1, event_log.digest(group))]) == Findings(corrupt={"0"})


async def test_a_reply_that_was_resumed_is_intact_and_is_checked_past_the_break(rig, tmp_path, monkeypatch):
    tasks, generate = workload.make_batch(range(1), tmp_path, indirect=False), SimEngine.generate

    async def die_twice(self, request, on_chunk=None):
        reply = await generate(self, request)
        if request.offset < 16 and on_chunk:
            on_chunk(reply[:8])
            raise EngineDiedError("a test's engine")
        return reply

    monkeypatch.setattr(SimEngine, "generate", die_twice)
    monkeypatch.setattr(EngineHost, "_portable_error", lambda _, error: error)
    started = await rig(**SETTINGS)
    (intact,) = await digests(started, tasks)
    assert {sample.offsets for sample in intact[1]} == {(8, 16)}
    assert check(tasks, [step(1, intact)]) == Findings()

    for name in ("response_ids", "logprobs"):
        for position in (0, 8, 20, workload.TOKENS - 1):
            (group,) = await started.delivered()
            setattr(group.experiences[0], name, changed := getattr(group.experiences[0], name).copy())
            changed[position] -= 1
            assert check(tasks, [step(1, event_log.digest(group))]) == Findings(corrupt={"0"})


async def test_what_stays_in_redis_after_the_last_acknowledgement_is_named(rig, tmp_path):
    started = await rig(**SETTINGS, training={"groups_per_step": 1})
    client = started.store.client
    await started.roll(workload.make_batch(range(1), tmp_path, indirect=False, megabytes=3))
    await started.history.flush(60)
    assert {"blobs", "experiences", "steps", "bytes"} <= {name.split()[0] for name in await leftovers(client)}

    async def is_empty():
        return not await leftovers(client)

    await (await anext(started.run.reader().steps())).ack()
    await eventually(is_empty)
    await client.call("HSET", client.key(Key.BLOB, "stray"), 0, b"piece")
    await client.call("HSET", client.key(Key.PARTS), "1:1", b"samples")
    await client.call("HINCRBY", client.key(Key.META), "work_bytes", -7)
    assert await leftovers(client) == ["blob:stray", "parts", "work_bytes = -7"]


@pytest.mark.parametrize(
    ("planted", "expected"),
    [({}, Findings()), ({"max_staleness": 1}, Findings(stale={"1"})), ({"stragglers": "drop"}, Findings(lost={"1"}))],
)
async def test_a_run_that_passes_the_bound_or_drops_a_group_to_keep_it_fails(
    rig, tmp_path, monkeypatch, planted, expected
):
    """The trainer goes back to step 0 while the task of step 2 is running, which then gets the old weights."""
    started = await rig(**SETTINGS, training={"groups_per_step": 1, "max_staleness": 0} | planted)
    tasks, run = workload.make_batch(range(2), tmp_path, indirect=False), started.run
    readings, generate, gate = [], Chat._generate, asyncio.Barrier(workload.SAMPLES + 1)

    async def publish(number):
        readings.extend([Publishing(number), Announced((await run.publish_weights(None, step=number)).version)])

    async def no_task_runs():
        ledger = await started.store.ledger()
        return not ledger.running + ledger.scoring

    async def generate_after_the_gate(*arguments):
        await gate.wait()
        return await generate(*arguments)

    await started.roll(tasks[:1])
    await publish(1)
    monkeypatch.setattr(Chat, "_generate", generate_after_the_gate)
    await run.submit(tasks[1:])
    await eventually(lambda: gate.n_waiting == workload.SAMPLES)
    monkeypatch.undo()
    await publish(0)
    await gate.wait()
    await eventually(no_task_runs)
    await publish(1)
    await run.end_of_data()
    readings += [step(taken.number, *map(event_log.digest, taken.groups)) async for taken in run.reader().steps(60)]
    assert check(tasks, readings, max_staleness=0) == expected


@pytest.mark.parametrize("fenced", [True, False])
async def test_without_the_fence_a_lost_reply_makes_duplicates(rig, redis_url, tmp_path, monkeypatch, request, fenced):
    read_lua, commit = scripts.read_lua, Leases.commit
    fence = " and slice.token == lease.token"
    assert fence in read_lua("tasks/leases", "lua/lib")
    if not fenced:
        monkeypatch.setattr(scripts, "read_lua", lambda *name: read_lua(*name).replace(fence, ""))
        scripts.script.cache_clear()
        request.addfinalizer(scripts.script.cache_clear)

    with (
        tempfile.TemporaryDirectory(prefix="rs-", dir="/tmp") as sockets,
        Proxy(Path(sockets, "proxy"), Path(redis_url.removeprefix("unix://"))) as proxy,
    ):

        async def commit_and_lose_the_reply(self, commits, *more):
            if commits and not proxy.dropped:
                await commit(self, [], [])  # This loads the script, so that the reply that is lost is the commit's own.
                proxy.dropping, before = True, self._client.outages
                sending = asyncio.create_task(commit(self, commits, *more))
                await eventually(lambda: self._client.outages > before)
                proxy.dropping = False
                return await sending
            return await commit(self, commits, *more)

        monkeypatch.setattr(Leases, "commit", commit_and_lose_the_reply)
        # Slices run one at a time, so that the task is still open when the first commit is sent again.
        single = {"runners": {"count": 1, "slots": 2}, "scheduler": {"slice_size": 2, "max_in_flight": 2}}
        started = await rig(
            **SETTINGS | single | {"redis": proxy.url, "engine": {"kind": "sim", "args": {"latency": 0.1}}}
        )
        tasks = workload.make_batch(range(1), tmp_path, indirect=False)
        found = check(tasks, [step(1, *await digests(started, tasks))])
        await started.stop()
        started.services.clear()

    assert proxy.dropped
    assert found == Findings(duplicated=set() if fenced else {"0"})


def test_the_seed_fixes_the_order_and_every_kind_comes_in_each_round():
    faults = plan(2 * len(KINDS), batches=1000, batch_size=5, seed=7)
    assert faults == plan(2 * len(KINDS), 1000, 5, seed=7) != plan(2 * len(KINDS), 1000, 5, seed=8)
    assert {fault.kind for fault in faults[: len(KINDS)]} == set(KINDS)
    assert [number for fault in faults for number in fault.tasks] == list(range(5000))
    with pytest.raises(InputError, match="did you mean 'kill-redis'"):
        plan(1, 10, 1, 0, only=["kill-reddis"])


def test_harm_and_work_redone_are_attributed_to_their_fault():
    faults = sorted(plan(2, 2, 10, 0, only=["kill-runner", "kill-redis"]), key=lambda fault: fault.kind.name)
    redis, runner = faults
    redis.tasks, redis.injected_at, redis.recovered_at = range(10), 10.0, 11.0
    runner.tasks, runner.pid, runner.injected_at, runner.recovered_at = range(10, 20), 7, 20.0, 23.0
    starts = [event_log.Start("3", 0, 7, 19.0), event_log.Start("3", 1, 8, 19.0), event_log.Start("3", 0, 8, 21.5)]
    total, kinds = rows(faults, Findings(lost={"4"}, stale={"12"}), starts)

    assert msgspec.structs.astuple(kinds["kill-redis"]) == (1, 1, 0, 0, 0, 0, 1.0, 1.0, None)
    assert msgspec.structs.astuple(kinds["kill-runner"]) == (1, 0, 0, 0, 1, 1, 3.0, 3.0, 1.5)
    assert msgspec.structs.astuple(total) == (2, 1, 0, 0, 1, 1, 2.0, 3.0, 1.5)


def test_a_line_cut_short_by_a_kill_spoils_no_other(tmp_path):
    reading = event_log.readings(tmp_path)
    reading.add(event_log.Resumed())
    with (tmp_path / "readings.jsonl").open("ab") as file:
        file.write(b'\n{"type":"Saved","sta')
    assert reading.read_new() == [event_log.Resumed()]
    reading.add(event_log.Saved({"step": 1}))
    assert reading.read_new() == [event_log.Saved({"step": 1})]
