"""Agent frameworks, unmodified and with their tracing off, against the gateway. Most replies are scripted."""

from functools import partial

import pydantic
import pytest

from tests.support.api_agents import ANSWER, QUESTION, assert_one_experience, crash, scripted, three_turns
from tests.support.templates import save_tokenizer, source_of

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


def run_config(agents, agent, sample, **settings):
    return agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=agent.client(sample)), **settings)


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


async def test_openai_agents_turns_thinking_off_unless_it_is_told_the_model(agents, gateway, tmp_path):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", source_of("qwen3_5_think"), eos="<|im_end|>")
    agent = await gateway(engine={"kind": "sim", "tokenizer": str(tmp_path / "tokenizer"), "args": {"replies": ["5"]}})
    sample = await agent.open({"id": "one"})
    for model in None, sample["model"]:
        config = run_config(agents, agent, sample, model=model)
        await agents.Runner.run(agents.Agent(name="Adder"), QUESTION["content"], run_config=config)
    await agent.reward(sample, 1)
    prompts = [tokenizer.decode(each.prompt_ids) for each in (await agent.groups())[0].experiences]
    assert [prompt.split()[-1] for prompt in prompts] == ["</think>", "<think>"]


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


async def test_the_structured_output_of_a_model_with_random_weights_parses(agents, chat_models, gateway, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    class Verdict(pydantic.BaseModel):
        right: bool

    tokenizer = save_tokenizer(folder := tmp_path / "model", source_of("qwen2_5"), eos="<|im_end|>")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    # The schema leaves the model only a word and some white space to choose, so the limit is never near.
    agent = await gateway(
        engine={"kind": "transformers", "model": str(folder)},
        sampling={"max_tokens": 1000},
        runners={"count": 1},
        scheduler={"heartbeat": 300},
    )
    sample = await agent.post("/samples", {"group": {"id": "one"}, "wait": 500})
    judge = agents.Agent(name="Judge", output_type=Verdict)
    verdicts = [(await agents.Runner.run(judge, "Right?", run_config=run_config(agents, agent, sample))).final_output]
    for api in "chat", "responses", "messages":
        structured = chat_models(api, sample).with_structured_output(Verdict, method="json_schema")
        verdicts.append(await structured.ainvoke("Right?"))
    assert list(map(type, verdicts)) == [Verdict] * 4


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
