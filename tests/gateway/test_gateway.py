"""External agents against the gateway, over real HTTP."""

import asyncio

import openai
import pytest

import rollstream as rs
from rollstream.drill.agent import play_samples
from rollstream.errors import InputError
from rollstream.gateway.service import KEY_VARIABLE, run_gateway
from rollstream.monitoring.status import status as run_status
from rollstream.protocols import serving
from rollstream.util.aio import race
from tests.support.rig import tasks
from tests.support.scripted import ADD, assert_exact, call_then_answer, script, text_of, user_file
from tests.support.waiting import eventually

ONE = {"id": "one"}
QUESTION = [{"role": "user", "content": "2+3?"}]


@pytest.fixture
def served(monkeypatch):
    return script(monkeypatch, lambda prompt: f"reply {prompt.count('user')}")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_episode_of_the_official_client_is_one_exact_sequence(gateway, monkeypatch, stream):
    served, agent = script(monkeypatch, call_then_answer), await gateway()
    sample = await agent.open(ONE)
    client, messages = agent.client(sample), list(QUESTION)

    async def turn():
        request = {"model": sample["model"], "messages": messages, "tools": [ADD], "temperature": 0}
        if not stream:
            return await client.chat.completions.create(**request)
        async with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
            return await events.get_final_completion()

    (first,) = (await turn()).choices
    (call,) = first.message.tool_calls
    assert first.finish_reason == "tool_calls"
    assert (call.function.name, call.function.arguments) == ("add", '{"a": 2, "b": 3}')
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "5"}]
    last = await turn()
    await agent.reward(sample, 0.5, metrics={"steps": 2})

    (group,) = await agent.groups()
    (experience,) = group.experiences
    assert_exact([experience], served)
    assert (group.task_id, experience.reward, experience.response) == ("one", 0.5, "It is 5.")
    assert (last.usage.total_tokens, experience.metrics["steps"]) == (len(experience.tokens), 2)
    assert {request.sampling.temperature for _, request, _ in served} == {1}
    assert [model.id async for model in client.models.list()] == [sample["model"]]


async def test_agents_lease_the_runs_tasks_until_there_are_no_more(gateway, served):
    agent = await gateway(workflow="outside", reward="exact")
    assert (await agent.post("/samples", {"wait": 0.01}, 503))["code"] == "no_sample_yet"

    async def play():
        sample = await agent.open()
        await agent.say(sample, sample["task"]["messages"][0]["content"])
        await agent.reward(sample, None)

    await asyncio.gather(*(play() for _ in range(20)), agent.rig.run.submit(tasks(5, n=4, reference="reply 1")))
    await agent.rig.run.end_of_data()
    groups = await agent.groups(5)
    assert_exact([one for group in groups for one in group.experiences], served)
    for group in groups:
        assert [(one.sample, one.reward) for one in group.experiences] == [(0, 1), (1, 1), (2, 1), (3, 1)]
        assert all(group.task.prompt in text_of(one.prompt_ids) for one in group.experiences)
    assert (await agent.open(expect=410))["code"] == "no_more_tasks"


async def test_a_reward_counts_once_also_across_restarts_and_leaves_nothing_behind(gateway, served):
    agent = await gateway()
    sample = await agent.open(ONE, headers={"Idempotency-Key": "k"})
    reply = await agent.say(sample, "a")
    for _ in range(2):
        await agent.rig.kill_service("gateway")
        await agent.start_gateway()
        if not (await agent.counts())["rewarded"]:
            assert await agent.open(ONE, headers={"Idempotency-Key": "k"}) == sample
            await agent.say(sample, "a", reply, "b")
            assert await agent.reward(sample, 1) == {"repeated": False}
        (group,) = await agent.groups()
        assert await agent.reward(sample, 1) == {"repeated": True}

    assert (await agent.reward(sample, 0, expect=409))["code"] == "already_finished"
    assert (await agent.say(sample, "c", expect=409))["code"] == "sample_finished"
    assert (await agent.open(ONE, expect=410))["code"] == "group_ended"
    assert [one.reward for one in group.experiences] == [1] and (await agent.rig.store.ledger()).submitted == 1
    assert_exact(group.experiences, served)
    assert (agent.rig.config.dir / "explorer_server_url.txt").read_text().strip() == agent.url
    client = agent.rig.store.client
    assert not await client.call("EXISTS", *map(client.key, ("outside", "outside_calls", "outside_offers")))


async def test_episodes_and_rewards_outlive_their_runner(gateway, served):
    agent = await gateway()
    rewarded, halfway = [await agent.open({"id": "pair", "n": 2}) for _ in range(2)]
    await agent.say(rewarded, "a")
    await agent.reward(rewarded, 1)
    reply = await agent.say(halfway, "b")
    for runner in agent.rig.live("runner"):
        await runner.kill()
    await agent.say(halfway, "b", reply, "c")
    await agent.reward(halfway, 0)

    (group,) = await agent.groups()
    assert [(one.reward, one.response) for one in group.experiences] == [(1, "reply 1"), (0, "reply 2")]
    assert_exact(group.experiences, served)
    assert len({request.seed for _, request, _ in served}) == 3


async def test_a_call_in_flight_is_answered_once_though_redis_is_killed(own_redis, gateway, monkeypatch):
    asked, free = asyncio.Event(), asyncio.Event()

    async def reply_to(prompt):
        if "slow" in prompt:
            asked.set()
            await free.wait()
        return "hi"

    served, agent = script(monkeypatch, reply_to), await gateway(redis=own_redis.url)
    sample = await agent.open(ONE)
    call = asyncio.create_task(agent.say(sample, "a", await agent.say(sample, "a"), "slow"))
    await asked.wait()
    own_redis.kill()
    free.set()
    await asyncio.to_thread(own_redis.start)
    assert await call == "hi"
    await agent.reward(sample, 1)
    assert_exact((await agent.groups())[0].experiences, [served[0], served[-1]])


async def test_a_first_call_that_an_outage_of_redis_interrupts_keeps_its_samples_seed(own_redis, gateway, monkeypatch):
    asked = asyncio.Event()

    async def reply_to(prompt):
        if not asked.is_set():
            asked.set()
            await asyncio.Future()
        return "hi"

    served, agent = script(monkeypatch, reply_to), await gateway(redis=own_redis.url)
    sample = await agent.open(ONE)
    call = asyncio.create_task(agent.say(sample, "a"))
    await asked.wait()
    own_redis.kill()
    await asyncio.to_thread(own_redis.start)
    assert await call == "hi"
    await agent.reward(sample, 1)
    [experience], (_, request, _) = (await agent.groups())[0].experiences, served[-1]
    assert request.seed == experience.seed


async def test_a_sample_never_rewarded_expires_and_is_counted_and_offered_again(gateway, served):
    agent = await gateway(workflow="outside", scheduler={"timeout": 0.1, "retries": 1})
    batch = await agent.rig.run.submit(tasks(2))
    for _ in range(2):
        late = [await agent.open(), await agent.open()]
    assert (await batch.wait(timeout=60)).outcomes["dead"] == 2

    assert {outcome.reason async for outcome in batch.outcomes()} == {
        "timed out after 0.1 s: its agent posted no reward (2 attempts)"
    }
    assert (await agent.reward(late[0], 1, expect=410))["code"] == "sample_expired"
    assert await agent.counts() == dict.fromkeys(["offered", "calls", "rewarded", "failed", "cancelled"], 0) | {
        "opened": 4,
        "expired": 4,
    }


@pytest.mark.slow
async def test_a_task_that_no_agent_has_asked_for_does_not_expire_as_a_named_group_does(gateway):
    agent = await gateway(workflow="outside", scheduler={"timeout": 0.1, "retries": 0}, runners={"count": 1})
    waiting = await agent.rig.run.submit(tasks(1))
    named = await agent.rig.run.submit(tasks(1, workflow="outside"), "gateway/q0")
    assert [one.reason async for one in named.outcomes(timeout=60)] == ["timed out after 0.1 s: no agent opened it"]
    assert (await waiting.status()).pending == 1
    (oldest,) = agent.rig.live("runner")[0].target.report()["oldest"]
    assert oldest["published"] == {"waiting_for": "an agent to open it at the gateway"}

    async def says_so():
        return "waiting for an agent to open it" in (await run_status(agent.rig.store))["waiting_for"]

    await eventually(says_so)


async def test_an_agent_that_gives_up_costs_a_retry_and_no_reward(gateway, served):
    agent = await gateway()
    first = await agent.open(ONE)
    await agent.say(first, "a")
    await agent.post(first["reward_url"], {"error": "the sandbox broke"})
    second = await agent.open(ONE)
    await agent.say(second, "b")
    await agent.reward(second, 1)
    assert_exact((await agent.groups())[0].experiences, served[1:])


async def test_a_cancelled_task_refuses_its_agent(gateway, served):
    agent = await gateway()
    sample = await agent.open(ONE)
    await agent.rig.run.batch(sample["batch_id"]).cancel()
    assert (await agent.say(sample, "a", expect=410))["code"] == "sample_cancelled"


async def test_the_drills_agent_plays_a_task_again_that_a_restore_made_too_stale(gateway):
    agent = await gateway(workflow="outside", reward="exact", training={"groups_per_step": 1, "max_staleness": 0})
    run = agent.rig.run

    async def counted(name):
        return (await agent.counts())[name]

    await run.submit(tasks(1, reference="a"))
    first = await agent.open()
    await agent.say(first, "a")
    await agent.reward(first, 1)
    await agent.groups()
    await run.publish_weights(None, step=1)
    batch = await run.submit(tasks(1, reference="a"))
    await eventually(lambda: counted("offered"))
    await run.publish_weights(None, step=0)

    async def train_again():
        await eventually(lambda: counted("cancelled"))
        version = (await run.publish_weights(None, step=1)).version
        assert (await batch.wait(60)).outcomes["delivered"] == 1
        (experience,) = (await agent.rig.delivered())[-1].experiences
        assert {span[2] for span in experience.spans} == {version}

    await race(train_again(), play_samples(agent.http, agent.url))


async def test_a_sample_cut_off_by_its_batch_has_not_expired(gateway, served):
    agent = await gateway(workflow="outside")
    batch = await agent.rig.run.submit(tasks(2), closing=rs.Closing(at_least=1, rest="partial"))
    first, second = await agent.open(), await agent.open()
    await agent.say(first, "a")
    await agent.reward(first, 1)
    await batch.wait()
    assert (await agent.say(second, "a", expect=410))["code"] == "sample_cancelled"
    assert (await agent.counts())["expired"] == 0


async def test_an_episode_outlives_a_runner_that_closes(gateway, served):
    agent = await gateway()
    sample = await agent.open(ONE)
    reply = await agent.say(sample, "a")
    for runner in agent.rig.live("runner"):
        await runner.target.close()
        await runner.kill()
    await agent.say(sample, "a", reply, "b")
    await agent.reward(sample, 1)
    assert_exact((await agent.groups())[0].experiences, served)


async def test_branches_and_rewritten_histories_train_each_reply_once(gateway, served):
    agent = await gateway()
    sample = await agent.open(ONE)
    reply = await agent.say(sample, "a")
    await asyncio.gather(agent.say(sample, "a", reply, "left"), agent.say(sample, "a", reply, "right"))
    await agent.say(sample, "a", "a summary", "b")
    await agent.reward(sample, 1)
    (group,) = await agent.groups()
    assert [one.reward for one in group.experiences] == [1, 1, 1]
    assert_exact(group.experiences, served)


async def test_stop_strings_limits_and_a_full_context(gateway, served):
    agent = await gateway(engine={"max_length": 200})
    sample = await agent.open(ONE)
    assert await agent.say(sample, "a", stop=["ly", "p"]) == "re"
    assert await agent.say(sample, "a", "re", "b", max_tokens=1) == "r"
    full = await agent.say(sample, "a", "re", "b", "r", "c" * 200, expect=400)
    await agent.reward(sample, 0)
    (experience,) = (await agent.groups())[0].experiences
    assert (full["code"], experience.finish_reason) == ("context_length_exceeded", "length")
    assert text_of(experience.response_ids[experience.action_mask]) == "repr"


async def test_a_slow_reply_is_sampled_once_though_the_client_retries(gateway, monkeypatch):
    free, attempts = asyncio.Event(), []

    async def slowly(prompt):
        await free.wait()
        return "at last"

    async def count(request):
        attempts.append(request)
        if len(attempts) == 3:
            free.set()

    served, agent = script(monkeypatch, slowly), await gateway()
    monkeypatch.setattr(openai.AsyncOpenAI, "_calculate_retry_timeout", lambda *_, **__: 0)
    http = openai.DefaultAsyncHttpxClient(event_hooks={"request": [count]})
    client = agent.client(await agent.open(ONE), timeout=0.1, max_retries=1000, http_client=http)
    response = await client.chat.completions.create(model="any", messages=QUESTION)
    assert (response.choices[0].message.content, len(served), (await agent.counts())["calls"]) == ("at last", 1, 1)


async def test_a_slow_stream_is_kept_alive(gateway, monkeypatch):
    free = asyncio.Event()

    async def slowly(prompt):
        await free.wait()
        return "at last"

    script(monkeypatch, slowly)
    monkeypatch.setattr(serving, "KEEP_ALIVE", 0.01)
    agent = await gateway()
    headers = {"Rollstream-Sample": (await agent.open(ONE))["id"]}
    body = {"messages": QUESTION, "stream": True}
    async with agent.http.post(agent.url + "/v1/chat/completions", json=body, headers=headers) as response:
        assert await response.content.readline() == b": waiting\n"
        free.set()
        rest = await response.text()
    assert "at last" in rest and rest.endswith("data: [DONE]\n\n")


async def test_bad_requests_are_named_and_leave_the_sample_usable(gateway, served):
    agent = await gateway()
    sample = await agent.open(ONE)
    chat, reward = sample["base_url"] + "/chat/completions", sample["reward_url"]
    picture = [{"role": "user", "content": [{"type": "image_url"}]}]
    for url, body, status, said in [
        ("/samples", {}, 400, "no tasks to lease"),
        ("/samples", {"grup": ONE}, 400, "unknown field `grup`"),
        ("/samples", {"group": {"id": "x", "n": 0}}, 400, "at least 1"),
        ("/samples", {"group": {"id": "x", "reward": "os:system"}}, 400, "lists no reward"),
        ("/samples", {"group": {"id": "x", "sampling": {"top_p": 2}}}, 400, "top_p"),
        ("/samples", {"group": ONE | {"n": 2}}, 400, "other content"),
        ("/samples", {"group": ONE, "wait": 0}, 503, "are taken"),
        ("/v1/chat/completions", {"messages": QUESTION}, 400, "POST /samples first"),
        ("/v1/embeddings", {}, 404, "/v1/embeddings"),
        ("/samples/abc/reward", {"reward": 1}, 404, "no such sample"),
        (chat, {"messages": []}, 400, "length >= 1"),
        (chat, {"messages": picture}, 400, "holds no image"),
        (chat, {"messages": [{"role": "user", "content": "\ud800 alone"}]}, 400, "surrogate"),
        (chat, {"messages": QUESTION, "n": 2}, 400, "n must be 1"),
        (chat, {"messages": QUESTION, "functions": [{"name": "add"}]}, 400, "use `tools`"),
        (chat, {"messages": QUESTION, "structured_outputs": {"choice": ["a"]}}, 400, "use `response_format`"),
        (chat, {"messages": QUESTION, "tool_choice": "required"}, 400, "not among the tools"),
        (chat, {"messages": QUESTION, "modalities": ["text", "audio"]}, 400, "`modalities`"),
        (chat, {"messages": QUESTION, "web_search_options": {}}, 400, "`web_search_options`"),
        (chat, {"messages": QUESTION, "skip_special_tokens": False}, 400, "`skip_special_tokens`"),
        (reward, {"abandoned": True}, 400, "unknown field `abandoned`"),
        (reward, {"reward": 1}, 400, "has not replied"),
        (reward, {"reward": float("nan")}, 400, "malformed"),
        (reward, {"reward": 1, "info": {"big": 2**70}}, 400, "info"),
        (reward, {}, 400, "give a `reward`"),
    ]:
        assert said in (await agent.post(url, body, status))["message"]
    overridden = {"logit_bias": {"5": 100}, "stop_token_ids": [5], "min_tokens": 1, "logprobs": True, "top_logprobs": 2}
    hints = {"verbosity": "low", "thinking": {"type": "disabled"}, "reasoning": {"effort": "low"}}
    await agent.say(sample, "a", audio=None, modalities=["text"], **overridden, **hints)
    assert "2 rewards for 1 turns" in (await agent.reward(sample, [1, 2], expect=400))["message"]
    await agent.reward(sample, [1])
    assert len(await agent.groups()) == (await agent.rig.store.ledger()).submitted == 1


async def test_without_a_key_only_local_clients_are_served(gateway, make_config):
    agent = await gateway()
    await agent.open(ONE, expect=403, headers={"Origin": "https://example.invalid"})
    await agent.open(ONE, expect=403, headers={"Host": "example.invalid"})
    with pytest.raises(InputError, match=KEY_VARIABLE):
        await run_gateway(make_config(gateway={"host": "0.0.0.0"}), agent.rig.store)
    with pytest.raises(InputError, match="cannot listen"):
        await run_gateway(make_config(gateway={"port": int(agent.url.rpartition(":")[2])}), agent.rig.store)


async def test_with_a_key_every_request_but_health_needs_it(gateway, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "sesame")
    agent = await gateway()
    await agent.open(ONE, expect=401, headers={"Authorization": "Bearer wrong"})
    sample = await agent.open(ONE, headers={"Authorization": "Bearer sesame"})
    await agent.say(sample, "a", expect=401)
    await agent.say(sample, "a", expect=401, headers={"x-api-key": "wrong"})
    await agent.say(sample, "a", headers={"x-api-key": "sesame"})
    assert (await agent.counts())["opened"] == 1


@pytest.mark.parametrize(
    "source",
    [
        """
        def solve(task, ctx):
            recording = ctx.openai()
            assert (recording.client.max_retries, recording.client.timeout) == (0, None)
            create = recording.client.chat.completions.create
            chunks = create(model="", messages=task.messages, stream=True)
            text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            more = [{"role": "assistant", "content": text}, {"role": "user", "content": "and?"}]
            create(model="", messages=task.messages + more)
            return recording.experiences(1)
        """,
        """
        async def solve(task, ctx):
            recording = ctx.openai()
            assert (recording.async_client.max_retries, recording.async_client.timeout) == (0, None)
            create = recording.async_client.chat.completions.create
            reply = (await create(model="", messages=task.messages)).choices[0].message
            await create(model="", messages=[*task.messages, reply, {"role": "user", "content": "and?"}])
            return recording.experiences(1)
        """,
    ],
    ids=["blocking", "async"],
)
async def test_a_workflows_own_client_records_the_same_way_and_never_retries(rig, tmp_path, served, source):
    user_file(tmp_path, source)
    started = await rig(workflow="user.py:solve")
    await started.roll(tasks(1))
    (experience,) = (await started.delivered())[0].experiences
    assert_exact([experience], served)
    assert len(served) == 2
