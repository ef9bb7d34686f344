"""Agent frameworks, unmodified and with their tracing off, against the gateway. Replies are scripted."""

from functools import partial

import pydantic
import pytest

from tests.support.api_agents import ANSWER, QUESTION, assert_one_experience, crash, scripted, three_turns

pytestmark = pytest.mark.system


class Total(pydantic.BaseModel):
    """The sum of all the numbers."""

    total: int


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


@pytest.fixture
def opened(gateway, monkeypatch):
    async def open_sample(reply_to=three_turns):
        served = scripted(monkeypatch, reply_to)
        agent = await gateway(sampling={"max_tokens": 200}, runners={"count": 1})
        return served, agent, await agent.open({"id": "one"})

    return open_sample


@pytest.fixture
def agents(no_tracing):
    import agents

    return agents


def run_config(agents, agent, sample):
    return agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=agent.client(sample)))


@pytest.mark.parametrize(("output_type", "stream"), [(None, False), (None, True), (Total, False)])
async def test_openai_agents_plays_one_experience_across_a_crash(agents, opened, output_type, stream):
    # Under a schema, a reply is either calls or the answer.
    served, agent, sample = await opened(partial(three_turns, text="") if output_type else three_turns)

    @agents.function_tool
    async def add(a: int, b: int) -> int:
        """Add two numbers."""
        if a == 4:
            await crash(agent)
        return a + b

    adder = agents.Agent(name="Adder", instructions="Be brief.", tools=[add], output_type=output_type)
    if stream:
        result = agents.Runner.run_streamed(adder, QUESTION["content"], run_config=run_config(agents, agent, sample))
        assert [event async for event in result.stream_events()]
    else:
        result = await agents.Runner.run(adder, QUESTION["content"], run_config=run_config(agents, agent, sample))

    assert result.final_output == (Total(total=14) if output_type else ANSWER)
    experience = await assert_one_experience(agent, sample, served)
    assert result.context_wrapper.usage.output_tokens == experience.action_mask.sum()
    assert bool(served[-1][1].constraint) == bool(output_type)


async def test_openai_agents_has_its_output_type_constrain_the_reply(agents, opened):
    served, agent, sample = await opened(lambda _: ANSWER)
    adder = agents.Agent(name="Adder", output_type=Total)
    result = await agents.Runner.run(adder, QUESTION["content"], run_config=run_config(agents, agent, sample))
    assert result.final_output == Total(total=14) and "total" in served[0][1].constraint.schema
    await assert_one_experience(agent, sample, served, turns=1)


@pytest.fixture
def chat_models(no_tracing):
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    def model(api, sample):
        if api == "messages":
            return ChatAnthropic(model="any", base_url=sample["anthropic_base_url"], api_key="unused")
        return ChatOpenAI(model="any", base_url=sample["base_url"], api_key="unused", use_responses_api=api != "chat")

    return model


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
async def test_langchain_gets_structured_output(chat_models, opened, api, method):
    def reply_to(prompt):
        if method == "json_schema":
            return ANSWER
        call = f'<tool_call>\n{{"name": "Total", "arguments": {ANSWER}}}\n</tool_call>'
        return call.removeprefix(prompt[prompt.rindex("<tool_call>") :])

    served, agent, sample = await opened(reply_to)
    structured = chat_models(api, sample).with_structured_output(Total, method=method)
    assert await structured.ainvoke(QUESTION["content"]) == Total(total=14)
    assert bool(served[0][1].constraint) == (method == "json_schema")
    await assert_one_experience(agent, sample, served, turns=1)


@pytest.mark.parametrize("api", ["responses", "messages"])
async def test_langchain_sends_streamed_replies_back_as_they_were_recorded(chat_models, opened, api):
    from langchain_core.tools import tool

    @tool
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    served, agent, sample = await opened()
    model, messages = chat_models(api, sample).bind_tools([add]), [QUESTION]
    for _ in range(3):
        first, *chunks = [chunk async for chunk in model.astream(messages)]
        messages += [reply := sum(chunks, first), *map(add.invoke, reply.tool_calls)]
    assert reply.text == ANSWER
    await assert_one_experience(agent, sample, served)
