"""The drill's checker can fail: on altered event logs, and on a store whose lease fencing has been removed."""

import asyncio
import tempfile
from pathlib import Path

import msgspec
import pytest

from rollstream.drill import event_log, workload
from rollstream.drill.checker import Findings, check
from rollstream.drill.faults import KINDS, plan
from rollstream.drill.proxy import Proxy
from rollstream.drill.report import rows
from rollstream.errors import InputError
from rollstream.store import scripts
from rollstream.store.tasks.leases import Leases
from tests.support.waiting import eventually

SETTINGS = workload.SETTINGS | {"engine": {"kind": "sim"}, "reward": f"{workload.__name__}:grade"}


async def digests(started, tasks):
    await started.roll(tasks)
    return [event_log.digest(group) for group in await started.delivered()]


async def test_each_kind_of_harm_is_reported_and_a_replay_is_none(rig, tmp_path):
    tasks = workload.make_batch(range(3), tmp_path, indirect=False)
    a, b, c = sorted(await digests(await rig(**SETTINGS), tasks))
    saved, resumed = event_log.Saved({}), event_log.Resumed()

    def step(number, *groups):
        return event_log.Taken(number, list(groups), 0)

    def altered(**change):
        return c[0], [msgspec.structs.replace(c[1][0], **change), *c[1][1:]]

    assert check(tasks, [step(1, a), saved, step(2, b, c), resumed, step(2, b, c)]) == Findings()
    assert check(tasks, [step(1, a), saved, step(2, b), resumed, step(3, c)]) == Findings(lost={"1"})
    assert check(tasks, [step(1, a, b, c), saved, resumed, step(2, a)]) == Findings(duplicated={"0"})
    assert check(tasks, [step(1, a), step(2, b, c), resumed, step(1, a), step(2, c, b)]) == Findings(corrupt={"1", "2"})
    for wrong in (altered(checksum=1), altered(reward=2.0), altered(seed=1), (c[0], c[1][1:]), (c[0], b[1])):
        assert check(tasks, [step(1, a, b, wrong)]) == Findings(corrupt={"2"})
    assert check(tasks[:2], [step(1, a, b, c)]) == Findings(corrupt={"2"})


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

        async def commit_and_lose_the_reply(self, commits, progress=()):
            if commits and not proxy.dropped:
                await commit(self, [], [])  # This loads the script, so that the reply that is lost is the commit's own.
                proxy.dropping, before = True, self._client.outages
                sending = asyncio.create_task(commit(self, commits, progress))
                await eventually(lambda: self._client.outages > before)
                proxy.dropping = False
                return await sending
            return await commit(self, commits, progress)

        monkeypatch.setattr(Leases, "commit", commit_and_lose_the_reply)
        # Slices run one at a time, so that the task is still open when the first commit is sent again.
        single = {"runners": {"count": 1, "slots": 2}, "scheduler": {"slice_size": 2, "max_in_flight": 2}}
        started = await rig(
            **SETTINGS | single | {"redis": proxy.url, "engine": {"kind": "sim", "args": {"latency": 0.1}}}
        )
        tasks = workload.make_batch(range(1), tmp_path, indirect=False)
        found = check(tasks, [event_log.Taken(1, await digests(started, tasks), 0)])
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
    total, kinds = rows(faults, Findings(lost={"4"}), starts)

    assert msgspec.structs.astuple(kinds["kill-redis"]) == (1, 1, 0, 0, 0, 1.0, 1.0, None)
    assert msgspec.structs.astuple(kinds["kill-runner"]) == (1, 0, 0, 0, 1, 3.0, 3.0, 1.5)
    assert msgspec.structs.astuple(total) == (2, 1, 0, 0, 1, 2.0, 3.0, 1.5)


def test_a_line_cut_short_by_a_kill_spoils_no_other(tmp_path):
    reading = event_log.readings(tmp_path)
    reading.add(event_log.Resumed())
    with (tmp_path / "readings.jsonl").open("ab") as file:
        file.write(b'\n{"type":"Saved","sta')
    assert reading.read_new() == [event_log.Resumed()]
    reading.add(event_log.Saved({"step": 1}))
    assert reading.read_new() == [event_log.Saved({"step": 1})]
