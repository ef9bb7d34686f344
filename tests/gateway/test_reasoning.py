"""Whole runs under Qwen3.5's template, which opens the thought itself. The replies are scripted."""

import pytest

from tests.support.rig import tasks
from tests.support.scripted import ADD, user_file
from tests.support.templates import save_tokenizer, source_of

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "2+3?"}]
THINKING, ANSWERING = "<think>\n", "<think>\n\n</think>\n\n"


@pytest.fixture
def tokenizer(tmp_path):
    return save_tokenizer(tmp_path / "tokenizer", source_of("qwen3_5_think"), eos="<|im_end|>")


def engine(tokenizer_folder, reply, **settings):
    return {"kind": "sim", "tokenizer": str(tokenizer_folder / "tokenizer"), "args": {"replies": [reply]}} | settings


@pytest.mark.parametrize("send_reasoning", [False, True])
async def test_an_agent_gets_the_thought_apart_and_its_episode_stays_whole(
    gateway, tokenizer, tmp_path, send_reasoning
):
    agent = await gateway(engine=engine(tmp_path, "Maybe 6.\n</think>\n\n5"))
    sample = await agent.open({"id": "one"})
    create = agent.client(sample).chat.completions.create
    reply = (await create(model="any", messages=QUESTION)).choices[0].message
    assert (reply.content, reply.reasoning_content, reply.reasoning) == ("5", "Maybe 6.", "Maybe 6.")
    sent_back = reply if send_reasoning else {"role": "assistant", "content": reply.content}
    await create(model="any", messages=[*QUESTION, sent_back, *QUESTION])
    await agent.reward(sample, 1)

    (experience,) = (await agent.groups())[0].experiences
    assert tokenizer.decode(experience.response_ids[experience.action_mask]) == "Maybe 6.\n</think>\n\n5<|im_end|>" * 2
    assert (experience.content, experience.reasoning) == ("5", "Maybe 6.")


async def test_a_request_says_how_the_reply_starts(gateway, tokenizer, tmp_path):
    agent = await gateway(engine=engine(tmp_path, "5"))
    named = {"type": "function", "function": {"name": "add"}}
    cases = [
        ({}, THINKING),
        ({"enable_thinking": False}, ANSWERING),
        ({"chat_template_kwargs": {"enable_thinking": False}}, ANSWERING),
        ({"tools": [ADD], "tool_choice": named}, ANSWERING + "<tool_call>\n<function=add>\n"),
    ]
    sample = await agent.open({"id": "one"})
    for fields, _ in cases:
        await agent.say(sample, "2+3?", **fields)
    error = await agent.say(sample, "2+3?", expect=400, chat_template_kwargs={"enable_thinkng": False})
    await agent.reward(sample, 1)

    assert "did you mean 'enable_thinking'" in error["message"]
    prompts = [tokenizer.decode(experience.prompt_ids) for experience in (await agent.groups())[0].experiences]
    assert [prompt.rpartition("assistant\n")[2] for prompt in prompts] == [start for _, start in cases]


async def test_the_config_the_task_and_the_chat_each_override_the_one_before(rig, tokenizer, tmp_path):
    user_file(
        tmp_path,
        """
        async def solve(task, ctx, **variables):
            chat = ctx.chat(task.messages, chat_template_kwargs=variables)
            await chat.generate()
            return chat.experience(1)
        """,
    )
    on, off = {"enable_thinking": True}, {"enable_thinking": False}
    started = await rig(workflow="user.py:solve", engine=engine(tmp_path, "5", chat_template_kwargs=off))
    for fields in {}, {"chat_template_kwargs": on}, {"chat_template_kwargs": on, "workflow_args": off}:
        await started.roll(tasks(1, **fields))

    experiences = [group.experiences[0] for group in await started.delivered()]
    starts = [tokenizer.decode(experience.prompt_ids).rpartition("assistant\n")[2] for experience in experiences]
    assert starts == [ANSWERING, THINKING, ANSWERING]
    assert [(e.content, e.reasoning, e.response) for e in experiences] == [
        ("5", "", "5"),
        ("", "5", "5"),
        ("5", "", "5"),
    ]


async def test_an_auxiliary_models_reply_lacks_a_thought_that_its_text_would_not_set_off(rig, tmp_path):
    save_tokenizer(tmp_path / "tokenizer", source_of("gptoss"), eos="<|return|>")
    user_file(
        tmp_path,
        """
        async def solve(task, ctx):
            chat = ctx.chat(task.messages)
            await chat.generate()
            return chat.experience(1, info={"verdict": await ctx.models["judge"].reply("Is it right?")})
        """,
    )
    reply = "<|channel|>analysis<|message|>Maybe no.<|end|><|start|>assistant<|channel|>final<|message|>yes"
    started = await rig(workflow="user.py:solve", models={"judge": engine(tmp_path, reply)})
    await started.roll(tasks(1))
    assert (await started.delivered())[0].experiences[0].info["verdict"] == "yes"


async def test_the_name_of_a_requests_message_reaches_the_template(gateway, tmp_path):
    source = "{% for m in messages %}{{ m.name or m.role }}: {{ m.content }}</s>{% endfor %}assistant: "
    tokenizer = save_tokenizer(tmp_path / "tokenizer", source)
    agent = await gateway(engine=engine(tmp_path, "5"))
    sample = await agent.open({"id": "one"})
    await agent.client(sample).chat.completions.create(model="any", messages=[QUESTION[0] | {"name": "player2"}])
    await agent.reward(sample, 1)
    (experience,) = (await agent.groups())[0].experiences
    assert tokenizer.decode(experience.prompt_ids).startswith("player2: 2+3?")
