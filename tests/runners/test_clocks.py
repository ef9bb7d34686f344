"""A sample's clock stops for its own waits in the service, and for no other sample's."""

import asyncio

import pytest

from rollstream.engines.clock import SampleClock, Stopwatch
from rollstream.engines.sim import SimEngine
from tests.support.rig import tasks
from tests.support.waiting import eventually

TIMEOUT = 0.5
pytestmark = pytest.mark.usefixtures("quick_journals")


@pytest.fixture
def stuck(monkeypatch):
    """Hold every request until `stuck.go` is set. The list has the engine and the prompt of each."""

    class Stuck(list):
        go = asyncio.Event()

    held, generate = Stuck(), SimEngine.generate

    async def hold(engine, request, on_chunk=None):
        held.append((engine, request.prompt.astype("uint8").tobytes().decode()))
        await held.go.wait()
        return await generate(engine, request, on_chunk)

    monkeypatch.setattr(SimEngine, "generate", hold)
    return held


async def one_times_out_and_the_other_does_not(batch, stuck):
    outcomes = aiter(batch.outcomes(120))
    first = await anext(outcomes)
    # The other began at the same time, and would be dead by now if its clock ran.
    await asyncio.wait([second := asyncio.ensure_future(anext(outcomes))], timeout=TIMEOUT)
    stuck.go.set()
    assert (first.outcome, first.reason, (await second).outcome) == ("dead", "timed out after 0.5 s", "delivered")
    return first.task_id


async def test_when_one_engine_of_two_is_paused_only_its_samples_clocks_stop(rig, stuck):
    started = await rig(engine={"count": 2}, runners={"count": 1}, scheduler={"timeout": TIMEOUT, "retries": 0})
    await eventually(lambda: [len(each.target._models["policy"].connected) for each in started.live("runner")] == [2])
    paused = started.live("engine")[0].target
    batch = await started.run.submit(tasks(2))
    await eventually(lambda: len(stuck) == 2)
    paused._on_gate(True)

    dead = await one_times_out_and_the_other_does_not(batch, stuck)
    (prompt,) = [prompt for engine, prompt in stuck if engine is not paused._engine]
    assert f"question {dead[1:]}" in prompt


async def test_the_clock_stops_while_a_request_waits_in_its_engines_queue(rig, stuck, monkeypatch):
    monkeypatch.setattr(SimEngine, "is_queued", lambda _, request: ord("1") in request.prompt)
    started = await rig(scheduler={"timeout": TIMEOUT, "retries": 0})
    assert await one_times_out_and_the_other_does_not(await started.run.submit(tasks(2)), stuck) == "q0"


async def test_the_clock_runs_again_once_the_engine_starts_on_the_request(rig, stuck, monkeypatch):
    answers = iter([True] * 5)
    monkeypatch.setattr(SimEngine, "is_queued", lambda *_: next(answers, False))
    started = await rig(scheduler={"timeout": TIMEOUT, "retries": 0})
    assert (await started.roll(tasks(1))).outcomes["dead"] == 1


def test_a_clock_runs_while_any_call_of_its_sample_does(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("rollstream.engines.clock.time", type("time", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr("rollstream.engines.clock.WAITING", waiting := lambda: now[0])
    clock, pauses = SampleClock(), Stopwatch()

    def counts():
        before = clock.now()
        now[0] += 1
        return clock.now() - before

    assert counts() == 1
    clock.set("queued", waiting)
    assert counts() == 0
    clock.set("running", pauses.seconds)
    assert counts() == 1
    pauses.set(True)
    assert counts() == 0
    clock.clear("queued"), clock.clear("running")
    assert counts() == 0
    pauses.set(False)
    assert (counts(), clock.now()) == (1, 3)
