"""How a channel batches its requests."""

import asyncio

import numpy as np

from rollstream.cluster.ids import ActorId
from rollstream.cluster.local import LocalActor
from rollstream.engines.channel import EngineChannel
from rollstream.engines.chunks import PartialReply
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
