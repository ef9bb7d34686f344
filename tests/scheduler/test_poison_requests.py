"""Requests that kill or hang every engine that they reach, and engines that die whatever they are sent."""

import asyncio

import msgspec
import pytest

import rollstream as rs
from rollstream.cluster import actors
from rollstream.engines.codec import encode
from rollstream.engines.models import auxiliary_models
from rollstream.engines.watchdog import probe_request
from rollstream.errors import PermanentError, RollstreamError
from rollstream.wire import Task
from tests.support.command import write_config
from tests.support.rig import tasks
from tests.support.scripted import user_file
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

FRAGILE = '''
import asyncio, os
import rollstream as rs

class Fragile(rs.Engine):
    """Breaks, with every request that it has, at a prompt with "poison" or with `args.dies_of`."""

    broken = False

    async def start(self):
        return rs.EngineInfo(4096, None, capabilities={"temperature"})

    async def generate(self, request):
        args = self.config.args
        await asyncio.sleep(0.02)
        if args.get("dies_of", "poison") in bytes(request.prompt.tolist()).decode():
            self.broken = True
            if args.get("how") == "exit":
                os._exit(1)
        await asyncio.sleep(0.02)
        if self.broken and args.get("how") == "hang":
            await asyncio.Future()
        self.check()
        return rs.Tokens([104], [-1.0], "stop", [(0, 1, 0)])

    def check(self):
        if self.broken and self.config.args.get("how") != "hang":
            raise RuntimeError("device-side assert")
'''
FORGIVING = """
async def judged(task, ctx):
    chat = ctx.chat("hello")
    await chat.generate()
    try:
        await ctx.models["judge"].reply(task.prompt)
    except Exception:
        return chat.experience(0.0)
    return chat.experience(1.0)
"""
STRICT = {"retries": 0, "heartbeat": 4, "max_restarts": 2}


@pytest.fixture(autouse=True)
def fragile(tmp_path, monkeypatch):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    monkeypatch.setattr(actors, "_POLL_INTERVAL", 0.02)
    monkeypatch.setattr("rollstream.scheduler.dispatcher._POLL_INTERVAL", 0.02)
    return lambda count=1, **args: {"kind": "fragile.py:Fragile", "count": count, "args": args, "step_timeout": 0.5}


def with_poison(count, n=1):
    batch = tasks(count, n)
    batch.insert(1, Task(id="bad", prompt="poison", n=n))
    return batch


def assert_only_the_poison_is_dead(outcomes, cause):
    (dead,) = [outcome for outcome in outcomes if outcome.outcome != "delivered"]
    assert (dead.task_id, dead.outcome) == ("bad", "dead")
    assert "crashed or hung its engine twice while it ran alone" in dead.reason and cause in dead.reason


@pytest.mark.parametrize(
    ("count", "how", "cause"),
    [
        (1, "fail", "device-side assert"),
        (3, "fail", "device-side assert"),
        pytest.param(1, "hang", "answered no request or probe", marks=pytest.mark.system),
    ],
)
async def test_the_task_whose_request_kills_engines_is_the_only_one_dead(rig, fragile, count, how, cause):
    started = await rig(engine=fragile(count, how=how), scheduler=STRICT, runners={"slots": 4})
    batch = await started.run.submit(with_poison(24, n=2))
    assert_only_the_poison_is_dead([outcome async for outcome in batch.outcomes(120)], cause)
    assert all(len(group.experiences) == 2 for group in await started.delivered())
    # Two deaths make a suspect, a few at most halve its company, and two are its own.
    assert sum(record.restarts for record in (await started.store.registry.replicas()).values()) <= 7


@pytest.mark.system
async def test_more_poison_tasks_in_a_row_than_max_restarts_do_not_stop_the_run(rig, fragile):
    started = await rig(engine=fragile(), scheduler=STRICT | {"max_restarts": 1})
    batch = await started.run.submit([*tasks(2), *(Task(id=f"bad{index}", prompt="poison") for index in range(3))])
    assert (await batch.wait(120)).outcomes["dead"] == 3
    assert (await started.roll(tasks(1))).outcomes["delivered"] == 1 and len(await started.delivered()) == 3


async def test_a_workflow_cannot_turn_the_death_of_its_judge_into_a_reward(rig, fragile, tmp_path):
    user_file(tmp_path, FORGIVING)
    started = await rig(models={"judge": fragile()}, workflow="user.py:judged", scheduler=STRICT)
    batch = await started.run.submit(with_poison(3))
    assert_only_the_poison_is_dead([outcome async for outcome in batch.outcomes(120)], "engine-judge-0")
    assert [group.experiences[0].reward for group in await started.delivered()] == [1, 1, 1]


@pytest.mark.system
async def test_a_process_without_leases_isolates_its_own_requests(rig, fragile):
    started = await rig(models={"judge": fragile()})
    async with auxiliary_models(started.config, started.store.registry, started.actors) as models:
        asked = [models["judge"].reply(text) for text in ("a", "poison", "b")]
        first, bad, last = await asyncio.wait_for(asyncio.gather(*asked, return_exceptions=True), 120)
    assert first == last == "h" and isinstance(bad, PermanentError) and "while it ran alone" in str(bad)


async def test_an_engine_that_dies_of_any_request_stops_the_run_and_no_task_is_dead(rig, fragile):
    started = await rig(engine=fragile(3, dies_of=""), scheduler=STRICT | {"max_restarts": 1})
    scheduler = started.services.pop("scheduler")
    await started.run.submit(tasks(2))
    with pytest.raises(RollstreamError, match=r"was lost 2 times in a row.*device-side assert"):
        await asyncio.wait_for(scheduler, 120)
    assert (await started.store.ledger()).pending == 2


@pytest.mark.system
async def test_an_engine_that_dies_of_every_task_stops_the_run_after_a_few(rig, fragile):
    started = await rig(engine=fragile(dies_of="question"), scheduler=STRICT, runners={"slots": 2})
    scheduler = started.services.pop("scheduler")
    await started.run.submit(tasks(200))
    with pytest.raises(RollstreamError, match=r"the engines die whatever they are sent.*device-side assert"):
        await asyncio.wait_for(scheduler, 120)
    ledger = await started.store.ledger()
    assert ledger.outcomes["dead"] <= 4 and ledger.queued > 150


async def test_a_reservation_waits_for_running_requests_and_holds_new_ones_until_it_is_released(rig):
    running = await rig()
    await running.roll(tasks(1))
    host = running.live("engine")[0].target
    seeds, started, may_end, generate = [], asyncio.Event(), asyncio.Event(), host._engine.generate

    async def recording(request):
        started.set()
        if request.seed == 1:
            await may_end.wait()
        seeds.append(request.seed)
        return await generate(request)

    def submit(caller, seed):
        return host.submit(caller, [(seed, encode(msgspec.structs.replace(probe_request(), seed=seed)))], [])

    host._engine.generate = recording
    await submit("other", 1)
    await started.wait()
    reserving = asyncio.create_task(host.reserve("suspect/isolated"))
    await submit("other", 3)
    await asyncio.wait([reserving], timeout=0.05)
    may_end.set()
    await reserving
    await submit("suspect/isolated", 2)
    await host.collect("suspect/isolated", "serving")
    await host.release("suspect/isolated")
    await eventually(lambda: len(seeds) == 4, 60)
    assert seeds == [1, probe_request().seed, 2, 3]


async def test_the_reservation_of_a_caller_that_vanished_lapses(rig, monkeypatch):
    monkeypatch.setattr("rollstream.engines.host._LONG_POLL_SECONDS", 0.2)
    started = await rig(scheduler={"retries": 0, "timeout": 0.3})
    await started.roll(tasks(1))
    (engine,) = started.live("engine")
    await engine.remote.reserve("gone/isolated")
    assert engine.target.report()["reserved_for"] == "gone/isolated"
    assert (await started.roll(tasks(1))).outcomes["delivered"] == 1
    assert "reserved_for" not in engine.target.report()


@pytest.mark.system
def test_a_request_that_ends_its_engines_process(fragile, tmp_path, ray_address):
    engine = fragile(how="exit") | {"step_timeout": None}
    settings = {"engine": engine, "ray": ray_address, "runners": {"count": 1, "slots": 2}, "scheduler": {"retries": 0}}
    with rs.start(write_config(tmp_path, **settings)) as run:
        assert_only_the_poison_is_dead(list(run.submit(with_poison(8)).outcomes(500)), "is gone")
