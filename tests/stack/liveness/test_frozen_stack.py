"""A whole stack names and replaces each of its processes that freezes, and outlives any number of kills of Ray."""

import asyncio
import ctypes
import json
import os
import sys
from collections import Counter
from contextlib import contextmanager, suppress

import psutil
import pytest

from rollstream.cluster.address import read_address
from rollstream.config import load_config
from rollstream.monitoring.status import status
from rollstream.stack.stack import Stack, running
from tests.support.command import in_background, read_jsonl, rollstream, write_config
from tests.support.processes import alive
from tests.support.staged_run import pass_stage, staged_config
from tests.support.waiting import eventually, until

pytestmark = [pytest.mark.system, pytest.mark.timeout(1200), pytest.mark.xdist_group("heavy")]

HEARTBEAT = "scheduler.heartbeat=4"
PTRACE_SEIZE, PTRACE_INTERRUPT, ALL_CHILDREN = 0x4206, 0x4207, 0x40000000


def test_each_frozen_service_is_named_and_replaced(tmp_path, ray_address, launch):
    config = staged_config(tmp_path, stages=3, ray=ray_address, gateway={"port": 0}, scorers={"count": 1})
    command = launch("run", config, HEARTBEAT, "reward={use: math, where: scorer}")
    roles, watched = ("redis", "feeder", "scheduler", "pipeline", "scorer", "gateway"), tmp_path / "watched"

    def reports():
        return [json.loads(line) for line in watched.read_text().split("\n")[:-1]]

    def all_up():
        found = {p["role"]: p["pid"] for report in reports()[-1:] for p in report.get("processes", ())}
        with suppress(KeyError, psutil.NoSuchProcess):
            return {role: psutil.Process(found[role]) for role in roles}

    def is_named(who):
        return any(r.get("state") == "stalled" and f"{who} has not answered" in r["waiting_for"] for r in reports())

    pass_stage(config, 0)
    watch = in_background("status", config, "--watch", "--json", log=watched)
    try:
        services = until(all_up)
        (redis := services.pop("redis")).suspend()
        until(lambda: is_named("Redis") and not alive([redis]))
        pass_stage(config, 1)
        assert alive(services.values()) == list(services.values()), "a service was blamed for Redis's silence"

        services["feeder"].suspend()
        until(lambda: is_named("the feeder"))
        for role in roles[2:]:
            services[role].suspend()
        until(lambda: not alive(services.values()))
    finally:
        watch.kill()
        watch.wait()

    (tmp_path / "stage2").touch()
    assert command.wait(300) == 0, (tmp_path / "log").read_text()
    assert all(f"{role} is frozen" in (tmp_path / "log").read_text() for role in roles)
    rollstream("export", config, tmp_path / "out.jsonl")
    assert Counter(row["task_id"] for row in read_jsonl(tmp_path / "out.jsonl")) == {f"q{i}": 2 for i in range(24)}


@contextmanager
def main_thread_held(process):
    """Hold only a process's main thread, as a deadlock does, until the process is killed."""
    ptrace = ctypes.CDLL(None, use_errno=True).ptrace
    for request in (PTRACE_SEIZE, PTRACE_INTERRUPT):
        assert ptrace(request, process.pid, None, None) == 0, os.strerror(ctypes.get_errno())
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
        with suppress(ChildProcessError):
            while os.WIFSTOPPED(os.waitpid(process.pid, ALL_CHILDREN)[1]):
                pass


@pytest.mark.skipif(sys.platform != "linux", reason="needs ptrace")
async def test_ray_is_replaced_when_a_part_freezes_or_is_killed_and_that_is_never_a_crash(tmp_path):
    config = load_config(staged_config(tmp_path, stages=1), [HEARTBEAT])
    async with running(config) as stack:

        def head():
            return next((service for service in stack.supervisor.services if service.name == "ray"), None)

        async def part(name, restarts):
            def is_up():
                stack.supervisor.check()
                return (ray := head()) and ray.restarts == restarts and ray.watchdog and ray.watchdog.started

            await eventually(lambda: is_up() and read_address(config).ray, 300)
            for service in stack.supervisor.services:
                service.max_crashes = 1
            return next(child for child in psutil.Process(head().process.pid).children() if child.name() == name)

        async def until_status(condition):
            while not condition(await status(stack.store)):
                stack.supervisor.check()
                await asyncio.sleep(0.1)

        (await part("raylet", 0)).suspend()
        await until_status(
            lambda run: "Ray has not" in run["waiting_for"] and "raylet is stopped" in run["waiting_for"]
        )
        for restarts, name in enumerate(("gcs_server", "raylet"), 1):
            with main_thread_held(held := await part(name, restarts)):
                await eventually(lambda: not alive([held]), 300)
            await eventually(lambda: head().froze)

        server = await part("gcs_server", 3)
        await until_status(lambda run: run["running"])
        server.kill()
        await part("gcs_server", 4)
        (tmp_path / "stage0").touch()
        await until_status(lambda run: run["outcomes"]["delivered"] == 8)


async def test_status_names_a_frozen_redis(tmp_path, monkeypatch):
    for starter in ("_add", "_add_ray"):  # Redis is the only process that this needs.
        monkeypatch.setattr(Stack, starter, lambda *_, **__: None)
    path = write_config(tmp_path, scheduler={"heartbeat": 600})
    async with running(load_config(path)) as stack:
        server = psutil.Process(stack.supervisor.services[0].process.pid)
        server.suspend()
        try:
            said = (await asyncio.to_thread(rollstream, "status", path)).stdout
        finally:
            server.resume()
    assert said.startswith("run: Redis has not answered for") and "stopped by a signal" in said
