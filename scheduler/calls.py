"""Passes each call on to every runner, and stores their answers together."""

import asyncio

from rollstream.errors import RollstreamError
from rollstream.scheduler.fleet import Fleet, Member
from rollstream.store.calls import Calls
from rollstream.wire.calls import Answer, Call


async def relay_calls(calls: Calls, fleet: Fleet, epoch: int) -> None:
    while True:
        if found := await calls.unanswered(wait=5):
            number, call = found
            await fleet.hired()
            runners = [member for member in fleet.members.values() if member.role.model is None]
            answers = await asyncio.gather(*(_ask(member, call) for member in runners))
            await calls.answer(epoch, number, {m.post: answer for m, answer in zip(runners, answers, strict=True)})


async def _ask(member: Member, call: Call) -> Answer:
    try:
        answer: Answer = await asyncio.wait_for(member.actor.call("answer", call), call.timeout)
    except TimeoutError:
        return Answer(error=f"no answer within {call.timeout:g} s")
    except RollstreamError as error:
        return Answer(error=str(error))
    return answer
