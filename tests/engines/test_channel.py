"""How a channel batches its requests, and keeps them in order."""

import asyncio
import sys
from functools import partial

import numpy as np
import pytest

from rollstream.cluster import direct
from rollstream.cluster.ids import ActorId
from rollstream.cluster.local import LocalActor
from rollstream.engines.channel import EngineChannel
from rollstream.engines.chunks import PartialReply
from rollstream.engines.client import _ChannelPool
from rollstream.engines.clock import SampleClock
from rollstream.engines.protocol import Request
from rollstream.wire import Sampling


async def test_long_prompts_take_several_direct_calls_and_no_abort_overtakes_its_request():
    calls = []

    class Engine:
        async def submit(self, caller, requests, aborts):
            calls.append(([number for number, _ in requests], aborts))

        async def collect(self, caller, known):
            await asyncio.Future()

        async def close(self):
            pass

    actor = LocalActor(ActorId.parse("engine-policy-0.1"), Engine())
    actor.is_direct = True
    channel = EngineChannel(actor, "caller", lambda: None)
    request = Request(np.zeros(150_000, np.int32), Sampling(), seed=0)
    replies = [asyncio.create_task(channel.generate(PartialReply(request), SampleClock())) for _ in range(5)]
    asyncio.get_running_loop().call_soon(replies[4].cancel)
    await asyncio.wait(replies[4:])
    await channel.sent.wait()
    assert [numbers for numbers, _ in calls if numbers] == [[0, 1], [2, 3], [4]]
    assert [aborts for _, aborts in calls] == [[]] * (len(calls) - 1) + [[4]]
    channel.close()
    await asyncio.gather(*replies, actor.kill(), return_exceptions=True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has abstract sockets")
async def test_an_engine_forgets_a_caller_only_after_the_last_calls_of_its_old_connection():
    calls = []

    class Engine:
        async def endpoint(self):
            return await listener.open()

        async def submit(self, caller, requests, aborts):
            calls.append("submit")

        async def forget(self, callers):
            calls.append("forget")

        async def collect(self, caller, known):
            await closed.wait()

    engine, closed = Engine(), asyncio.Event()
    listener = direct.DirectListener(lambda method, args, kwargs: getattr(engine, method)(*args))
    actor, pool = LocalActor(ActorId.parse("engine-policy-0.1"), engine), _ChannelPool("caller")
    actor.connect = partial(direct.connect, actor)
    await pool.connect(actor)
    old = pool.channels[actor.id]
    old.actor.remote.submit("caller", [(0, b"")], []).cancel()
    old.close()
    await pool.connect(actor)
    pool.channels[actor.id].close()
    closed.set()
    listener.close()
    assert calls == ["forget", "submit", "forget"]
