"""Relays each `run.call_runners` call to every runner, and stores their answers together."""

import asyncio
import time

from rollstream.cluster.actors import RunnerApi
from rollstream.errors import RollstreamError
from rollstream.scheduler.actor_manager import ActorManager, Replica
from rollstream.store.calls import Calls
from rollstream.wire.calls import Answer, Call


async def relay_calls(calls: Calls, actors: ActorManager, epoch: int) -> None:
    """Answer calls in order, for ever. A runner that is missing, fails or is too slow gets an error as its answer."""
    while True:
        if found := await calls.unanswered(wait=5):
            number, call = found
            # The wait has a deadline, since a runner that `scale` added may never find a node.
            deadline = time.monotonic() + call.timeout
            while (missing := actors.missing_runners()) and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
            absent = dict.fromkeys(map(str, missing), Answer(error=f"it was not there within {call.timeout:g} s"))
            runners = actors.runners()
            answers = await asyncio.gather(*(_ask(replica, call) for replica in runners))
            given = {str(replica.id): answer for replica, answer in zip(runners, answers, strict=True)}
            await calls.answer(epoch, number, given | absent)


async def _ask(replica: Replica[RunnerApi], call: Call) -> Answer:
    try:
        return await asyncio.wait_for(replica.actor.remote.answer(call), call.timeout)
    except TimeoutError:
        return Answer(error=f"no answer within {call.timeout:g} s")
    except RollstreamError as error:
        return Answer(error=str(error))
