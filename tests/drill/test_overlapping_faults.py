"""Regression tests for what the drill found when faults overlapped."""

import asyncio

import pytest

from tests.support.rig import tasks
from tests.support.waiting import eventually


@pytest.mark.parametrize("role", ["engine", "runner"])
async def test_an_actor_that_froze_while_no_one_led_is_replaced(rig, role):
    started = await rig(runners={"count": 1}, scheduler={"heartbeat": 0.4, "leader_ttl": 0.1})
    await started.roll(tasks(1))
    await started.kill_service("scheduler")
    (frozen,) = started.live(role)
    frozen.remote._send = lambda *_: asyncio.Future()

    await started.start_scheduler("standby")
    await eventually(lambda: not frozen.alive, limit=30)
    assert (await started.roll(tasks(4))).outcomes["delivered"] == 4
