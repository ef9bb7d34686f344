"""Streamed replies, whose chunks the test releases one by one, through crashes of the gateway and the runner."""

import asyncio
import json

import numpy as np
import pytest

from rollstream.engines.sim import SimEngine
from rollstream.protocols import openai_chat
from rollstream.protocols.calls import Delta, ModelReply, ReplyStart
from rollstream.protocols.serving import respond
from rollstream.store.episodes.agent_sessions import AgentSessions, digest
from rollstream.store.keys import Key
from rollstream.wire.tokens import Tokens
from tests.support.crashes import journals, kill_runners
from tests.support.rig import tasks
from tests.support.scripted import text_of, user_file
from tests.support.waiting import eventually

ONE = {"id": "one"}
REQUEST = {"model": "any", "messages": [{"role": "user", "content": "Count."}], "stream": True}
END = "\x03"


@pytest.fixture
def chunks(monkeypatch):
    """Return a queue whose texts `sim` samples, a chunk each, up to one that has the end token."""
    queue = asyncio.Queue()
    queue.offsets = []

    def tokens(text, finish_reason):
        ids = np.frombuffer(text.encode(), np.uint8).astype(np.int32)
        return Tokens(ids, np.full(len(ids), -1, np.float32), finish_reason, [(0, len(ids), 0)])

    async def generate(engine, request, on_chunk):
        queue.offsets.append(request.offset)
        mine, written = len(queue.offsets), ""
        while not (text := await queue.get()).endswith(END) or mine < len(queue.offsets):
            if mine < len(queue.offsets):  # This request's runner has died.
                queue.put_nowait(text)
                await asyncio.Future()
            written += text
            on_chunk(tokens(text, ""))
        return tokens(written + text, "stop")

    monkeypatch.setattr(SimEngine, "generate", generate)
    monkeypatch.setattr("rollstream.engines.host._REPORT_SECONDS", 0.01)
    return queue


async def next_text(stream):
    while not (text := (await anext(stream)).choices[0].delta.content):
        pass
    return text


async def rest_of(stream):
    events = [event async for event in stream]
    assert events[-1].choices[0].finish_reason == "stop"
    return "".join(event.choices[0].delta.content or "" for event in events), events[-1].id


async def trained_text(agent, sample):
    await agent.reward(sample, 1)
    (experience,) = (await agent.groups())[0].experiences
    return text_of(experience.response_ids[experience.action_mask])


async def test_a_stream_has_only_journalled_tokens_and_outlives_its_runner(gateway, chunks, monkeypatch):
    monkeypatch.setattr("rollstream.runners.runner.SAVE_AFTER", 1000)
    agent = await gateway(runners={"count": 1})
    sample = await agent.open(ONE)
    chunks.put_nowait("one ")
    stream = await agent.client(sample).chat.completions.create(**REQUEST)
    assert await next_text(stream) == "one"

    # From here on this runner's journal is stuck, so its next chunk is lost with it.
    (journal,) = journals(agent.rig)
    monkeypatch.setattr(journal, "flush", asyncio.Event().wait)
    monkeypatch.setattr(journal, "is_due", lambda _: False)
    chunks.put_nowait("lost")
    await eventually(lambda: journal.progress == len("one lost"))
    await kill_runners(agent.rig)
    await eventually(lambda: chunks.offsets == [0, len("one ")])
    chunks.put_nowait("two")
    assert await next_text(stream) == " two"
    chunks.put_nowait(" three" + END)
    assert (await rest_of(stream))[0] == " three"

    client = agent.rig.store.client
    assert not [field for field in await client.call("HKEYS", client.key(Key.OUTSIDE_CALLS)) if b":delta" in field]
    assert await trained_text(agent, sample) == "one two three" + END


async def test_a_retry_after_the_gateways_death_gets_the_whole_reply_under_the_same_id(gateway, chunks):
    agent = await gateway()
    sample = await agent.open(ONE)
    create, retry = agent.client(sample).chat.completions.create, {"X-Stainless-Retry-Count": "1"}
    chunks.put_nowait("one")
    first = await create(**REQUEST)
    reply_id = (await anext(first)).id
    await first.close()
    await agent.rig.kill_service("gateway")
    await agent.start_gateway()

    second = await create(**REQUEST, extra_headers=retry)
    assert await next_text(second) == "one"
    chunks.put_nowait(" two" + END)
    assert await rest_of(second) == (" two", reply_id)
    assert await rest_of(await create(**REQUEST, extra_headers=retry)) == ("one two", reply_id)
    assert await trained_text(agent, sample) == "one two" + END


async def test_a_stream_that_closes_a_thought_it_never_opened_is_recorded_as_it_was_read(gateway, chunks, monkeypatch):
    monkeypatch.setattr("rollstream.rendering.template.ChatTemplate.thought_markers", ("<think>", "</think>"))
    agent = await gateway()
    sample = await agent.open(ONE)
    chunks.put_nowait("Maybe 6.")
    stream = await agent.client(sample).chat.completions.create(**REQUEST)
    assert await next_text(stream) == "Maybe 6."
    chunks.put_nowait("</think>5" + END)
    assert (await rest_of(stream))[0] == "</think>5"
    chunks.put_nowait("Yes." + END)
    await agent.say(sample, "Count.", "Maybe 6.</think>5", "Sure?")
    assert await trained_text(agent, sample) == f"Maybe 6.</think>5{END}Yes.{END}"


async def test_a_stream_fails_if_the_recorded_reply_contradicts_it():
    async def answer(call, on_delta):
        await on_delta(ReplyStart("a", 1))
        await on_delta(Delta("content", "one"))
        return ModelReply(id="a", content="two")

    response = await respond(openai_chat.API, json.dumps(REQUEST).encode(), answer)
    events = b"".join([data async for data in response.events])
    assert b"stream_diverged" in events and b"[DONE]" not in events


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_workflows_own_client_gets_each_chunk_as_it_comes(rig, tmp_path, chunks, is_async):
    source = f"""
        SEEN = []

        async def solve(task, ctx):
            recording = ctx.openai()
            async for chunk in await recording.async_client.chat.completions.create(**{REQUEST}):
                SEEN.append(chunk.choices[0].delta.content)
            return recording.experiences(1)
        """
    blocking = source.replace("async ", "").replace("await ", "").replace("async_", "")
    user = user_file(tmp_path, source if is_async else blocking)
    started = await rig(workflow="user.py:solve")
    batch = await started.run.submit(tasks(1))
    chunks.put_nowait("one")
    await eventually(lambda: "one" in user.SEEN)
    chunks.put_nowait(" two" + END)
    await batch.wait()
    assert "".join(filter(None, user.SEEN)) == (await started.delivered())[0].experiences[0].response == "one two"


async def test_a_call_and_an_answer_that_are_stored_as_http_bodies_reach_their_agent(gateway, chunks):
    agent = await gateway()
    sample, client = await agent.open(ONE), agent.rig.store.client
    body = json.dumps(REQUEST | {"stream": False}).encode()
    await AgentSessions(client).call(sample["id"], body, "key", digest(body), repeat=False)
    chunks.put_nowait("one" + END)

    async def retry():
        url, headers = sample["base_url"] + "/chat/completions", {"X-Stainless-Retry-Count": "1"}
        return await agent.post(url, data=body, headers=headers)

    answer = await retry()
    assert answer["choices"][0]["message"]["content"] == "one"
    answer["choices"][0]["message"]["content"] = "as it was stored"
    (field,) = [field for field in await client.call("HKEYS", client.key(Key.OUTSIDE_CALLS)) if b":answer:" in field]
    await client.call("HSET", client.key(Key.OUTSIDE_CALLS), field, json.dumps({"status": 200, "body": answer}))
    assert await retry() | {"created": 0} == answer | {"created": 0}
    assert await trained_text(agent, sample) == "one" + END
