"""Engines that hang while their actor still answers, and engines that only look like that."""

import asyncio
import os
import signal
import threading
import time
from contextlib import suppress

import psutil
import pytest

import rollstream as rs
from rollstream.config import load_config
from rollstream.engines.sim import SimEngine
from rollstream.engines.vllm.engine import VllmEngine
from rollstream.engines.watchdog import Watchdog
from rollstream.errors import RollstreamError
from tests.support.command import write_config
from tests.support.processes import alive
from tests.support.rig import tasks
from tests.support.waiting import eventually, until

QUICK = {"heartbeat": 0.4, "retries": 0}
OWN = '''
import asyncio, pathlib, subprocess
import rollstream as rs

class Serial(rs.Engine):
    """Answers one request at a time, in `args.seconds`. It stops for good at one that finds the file `args.hang`."""

    async def start(self):
        self.lock = asyncio.Lock()
        return rs.EngineInfo(4096, None)

    async def generate(self, request):
        async with self.lock:
            if (flag := pathlib.Path(self.config.args.get("hang", "none"))).exists():
                flag.unlink()
                self.lock = asyncio.Semaphore(0)
                await asyncio.Future()
            await asyncio.sleep(self.config.args.get("seconds", 0))
            return rs.Tokens([104], [-1.0], "stop", [(0, 1, 0)])

class WithChild(Serial):
    async def start(self):
        self.child = subprocess.Popen(["sh", "-c", "sleep 600 & wait"], start_new_session=True)
        return await super().start()
'''


@pytest.fixture(autouse=True)
def own_engine(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(OWN)
    monkeypatch.setattr("rollstream.scheduler.leader.HEARTBEAT_INTERVAL", 0.02)


def names(rig):
    return [str(actor.id) for actor in rig.live("engine")]


async def says(rig, words):
    async def found():
        return words in (await rig.run.status())["waiting_for"]

    await eventually(found, 60)


async def last_loss(rig):
    async def found():
        return next(filter(None, (p.detail.get("last_loss") for p in await rig.store.registry.processes())), None)

    return await eventually(found, 60)


@pytest.mark.slow
async def test_a_hung_plugin_is_named_and_replaced_and_costs_no_retry(rig, tmp_path, caplog):
    (flag := tmp_path / "hang").touch()
    engine = {"kind": "own.py:Serial", "args": {"hang": str(flag)}, "step_timeout": 1.5}
    started = await rig(engine=engine, scheduler=QUICK | {"timeout": 1})
    batch = await started.run.submit(tasks(3))
    await says(started, "engine-policy-0: it has made no progress")
    assert (await batch.wait(60)).outcomes["delivered"] == 3 and names(started) == ["engine-policy-0.2"]
    assert "answered no request or probe for 1.5 s" in await last_loss(started)
    assert "engine-policy-0.1 is lost: it hung" in caplog.text


async def test_weights_that_are_loaded_in_flight_do_not_hide_a_hang(tmp_path):
    class Stuck(rs.Engine):
        start = generate = lambda *_: asyncio.Future()
        load = lambda *_: asyncio.sleep(0)  # noqa: E731

    config = load_config({"engine": {"kind": "sim", "step_timeout": 0.2}})
    watchdog = Watchdog(Stuck(config.engine), config, "policy", lambda: True, lambda: None)
    with pytest.raises(RollstreamError, match="it hung"):
        for version in range(200):
            await asyncio.sleep(0.06)
            await watchdog.load(tmp_path, version)
            watchdog.check()
    await watchdog.close()


@pytest.mark.system
async def test_a_queue_that_is_longer_than_the_limit_is_no_hang(rig):
    engine = {"kind": "own.py:Serial", "args": {"seconds": 0.1}, "step_timeout": 0.5}
    started = await rig(engine=engine, scheduler=QUICK)
    assert (await started.roll(tasks(12))).outcomes["delivered"] == 12 and names(started) == ["engine-policy-0.1"]


@pytest.mark.slow
async def test_a_short_timeout_for_samples_does_not_make_a_long_step_a_hang(rig):
    started = await rig(engine={"kind": "own.py:Serial", "args": {"seconds": 1}}, scheduler=QUICK | {"timeout": 0.4})
    await started.roll(tasks(1))
    assert names(started) == ["engine-policy-0.1"]


@pytest.mark.parametrize("on_cpu", [True, False])
def test_a_vllm_core_that_uses_no_cpu_may_be_waiting_for_its_gpu(monkeypatch, on_cpu):
    monkeypatch.setattr("rollstream.engines.vllm.setup.is_cpu_build", lambda: on_cpu)
    monkeypatch.setattr(psutil.Process, "children", lambda *_, **__: [])
    engine = VllmEngine(load_config({"engine": {"kind": "vllm", "model": "any"}}).engine)
    assert engine.cpu_seconds() == (0 if on_cpu else None)


@pytest.mark.system
async def test_an_engine_that_starts_loads_or_sleeps_for_longer_than_the_limit_is_not_hung(rig, monkeypatch):
    awake, pings = asyncio.Event(), []

    async def deaf_for_a_while(*_):
        awake.clear()
        await asyncio.sleep(0.4)
        awake.set()

    async def start(engine, start=SimEngine.start):
        await deaf_for_a_while()
        return await start(engine)

    async def load(engine, folder, version):
        await deaf_for_a_while()
        engine.version = version

    async def sleep(_):
        awake.clear()

    async def ping(_):
        pings.append(await awake.wait())

    for name, method in {"start": start, "load": load, "sleep": sleep, "wake": deaf_for_a_while, "ping": ping}.items():
        monkeypatch.setattr(SimEngine, name, method)
    started = await rig(engine={"colocate": True, "step_timeout": 0.1}, training={"max_staleness": 0})
    await started.roll(tasks(1))
    await says(started, "the engines sleep")
    await started.run.publish_weights(None, step=1)
    assert (await started.roll(tasks(1))).outcomes["delivered"] == 1
    assert pings and names(started) == ["engine-policy-0.1"]


@pytest.mark.slow
async def test_a_core_that_has_hung_does_not_get_the_next_weights_refused(rig):
    started = await rig(engine={"step_timeout": 0.5})
    await started.roll(tasks(1))
    hung = started.live("engine")[0].target._engine
    hung.ping = hung.load = lambda *_: asyncio.Future()
    await started.run.publish_weights(None, step=1, timeout=60)
    assert names(started) == ["engine-policy-0.2"] and (await started.store.ledger()).version == 1


@pytest.mark.system
@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="needs a thread's CPU clock")
async def test_a_transformers_thread_is_replaced_if_it_waits_and_left_alone_if_it_computes(rig, tiny_model):
    started = await rig(engine={"kind": "transformers", "model": str(tiny_model)}, scheduler=QUICK | {"heartbeat": 1})
    await started.roll(tasks(1))
    (before,), released = started.live("engine"), threading.Event()
    batcher, pauses = before.target._engine._batcher, []

    def compute():
        while before.target._watchdog._waited < 1.5 and before.alive:
            sum(range(1000))

    def step(arrivals, step=batcher.step):
        while pauses:
            pauses.pop()()
        return step(arrivals)

    batcher.step = step
    try:
        pauses.append(compute)
        assert (await started.roll(tasks(1))).outcomes["delivered"] == 1 and before.alive
        pauses.append(released.wait)
        assert (await started.roll(tasks(2))).outcomes["delivered"] == 2 and not before.alive
    finally:
        released.set()
    assert await last_loss(started) == "its core hung: it answered no probe and used no CPU for 1 s"


def has_direct_connections(run, role):
    """Return whether an actor has a socket besides its listening one. Calls would fall back to Ray without a word."""
    for process in run.status()["processes"]:
        with suppress(psutil.Error):
            if process["role"] == role and process["pid"]:
                sockets = psutil.Process(process["pid"]).net_connections("unix")
                return sum(one.laddr.startswith("@rollstream-") for one in sockets) > 1
    return False


@pytest.mark.system
def test_the_stopped_grandchild_of_a_hung_engine_is_killed_though_it_has_its_own_session(tmp_path, ray_address):
    engine = {"kind": "own.py:WithChild", "args": {"hang": str(tmp_path / "hang")}, "step_timeout": 3}
    config = write_config(tmp_path, engine=engine, ray=ray_address, runners={"count": 1}, scheduler={"retries": 0})
    with rs.start(config) as run:
        pid = until(lambda: next((p["pid"] for p in run.status()["processes"] if p["role"] == "engine"), None))
        child = psutil.Process(pid).children()[0].children()[0]
        try:
            os.kill(child.pid, signal.SIGSTOP)
            (tmp_path / "hang").touch()
            assert run.submit(tasks(2)).wait(300).outcomes["delivered"] == 2
            assert not alive([child])
            until(lambda: has_direct_connections(run, "engine") and has_direct_connections(run, "runner"))
        finally:
            for left in alive([child]):
                left.kill()
