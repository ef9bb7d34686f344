"""How a channel batches its requests, and keeps them in order."""

import asyncio

import numpy as np
import pytest

from rollstream.cluster.ids import ActorId
from rollstream.cluster.local import LocalActor
from rollstream.engines.channel import EngineChannel
from rollstream.engines.chunks import PartialReply
from rollstream.engines.clock import SampleClock
from rollstream.engines.protocol import Request
from rollstream.errors import PermanentError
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
    first = calls[0][0][0]
    assert [[number - first for number in numbers] for numbers, _ in calls if numbers] == [[0, 1], [2, 3], [4]]
    assert [aborts for _, aborts in calls] == [[]] * (len(calls) - 1) + [[first + 4]]
    channel.close()
    await asyncio.gather(*replies, actor.kill(), return_exceptions=True)


async def test_a_new_channel_ignores_the_reply_to_a_request_of_a_broken_one():
    numbers, both_sent = [], asyncio.Event()

    class Engine:
        async def submit(self, caller, requests, aborts):
            numbers.extend(number for number, _ in requests)
            if len(numbers) == 2:
                both_sent.set()

        async def collect(self, caller, known):
            await both_sent.wait()
            await asyncio.sleep(0)
            return list(zip(numbers, map(PermanentError, ["old", "new"]), strict=True)), "serving", None

        async def close(self):
            pass

    actor = LocalActor(ActorId.parse("engine-policy-0.1"), Engine())
    request = Request(np.zeros(1, np.int32), Sampling(), seed=0)
    old, new = (EngineChannel(actor, "caller", lambda: None) for _ in range(2))
    lost = asyncio.create_task(old.generate(PartialReply(request), SampleClock()))
    await asyncio.sleep(0)
    await old.sent.wait()
    old.close()
    with pytest.raises(PermanentError, match="new"):
        await new.generate(PartialReply(request), SampleClock())
    new.close()
    await asyncio.gather(lost, actor.kill(), return_exceptions=True)
