"""Conversations of several turns, through a whole run."""

import numpy as np
import pydantic
import pytest

from rollstream.engines.host import EngineHost
from rollstream.rendering.tokenizer import ByteTokenizer
from rollstream.rendering.tool_calls import ToolCall
from rollstream.wire import Task
from rollstream.workflows.tool_schemas import schema_of
from rollstream.workflows.tools import Toolbox
from tests.support.rig import tasks
from tests.support.scripted import ADD, CALL, assert_exact, call_then_answer, script, text_of, user_file
from tests.support.waiting import eventually

LONG = {"max_tokens": 100}
TOOLS = '''
    def add(a: int, b: int = 0) -> int:
        """Add two numbers."""
        return a + b

    async def dump() -> str:
        return "x" * 5000

    def divide(a: int):
        return a / 0
'''


@pytest.fixture
def roll(rig, tmp_path, monkeypatch):
    """A function that runs one task, and returns its experiences or, if it is dead, the reason.

    The experiences are checked against what the engine sampled.
    """

    async def run(source, reply_to=lambda prompt: "hi", task=None, exact=True, **config):
        served = script(monkeypatch, reply_to)
        user_file(tmp_path, source)
        started = await rig(**{"workflow": "user.py:solve", "sampling": LONG} | config)
        batch = await started.run.submit(tasks(1, **task or {}))
        (outcome,) = [outcome async for outcome in batch.outcomes(timeout=60)]
        if outcome.outcome == "dead":
            return outcome.reason
        (group,) = await started.delivered()
        if exact:
            assert_exact(group.experiences, served)
        return group.experiences

    return run


async def test_the_tools_workflow_runs_a_function_and_masks_what_it_gave(roll):
    config = {"workflow": "tools", "tools": ["user.py:add"], "reward": "math"}
    (experience,) = await roll(TOOLS, call_then_answer, {"reference": "5"}, **config)

    assert text_of(experience.response_ids[experience.action_mask]) == f"{CALL}\x03It is 5.\x03"
    masked = text_of(experience.response_ids[~experience.action_mask])
    assert masked == "\n\x02user\n<tool_response>5</tool_response>\x03\n\x02assistant\n"
    assert '"description": "Add two numbers."' in text_of(experience.prompt_ids)
    assert [message["role"] for message in experience.messages] == ["user", "assistant", "tool", "assistant"]
    assert (experience.reward, experience.metrics["turns"], experience.metrics["tool_calls"]) == (1, 2, 1)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ('{"name": "ad", "arguments": {}}', "there is no tool 'ad': did you mean 'add'?"),
        ('{"name": "add", "arguments": {"a": "two"}}', "a: Input should be a valid integer"),
        ('{"name": "add", "arguments": {"a": 1, "c": 2}}', "c: Extra inputs"),
        ('{"name": "divide", "arguments": {"a": 1}}', "ZeroDivisionError"),
    ],
)
async def test_an_invalid_call_gives_the_model_an_error(roll, call, error):
    def reply_to(prompt):
        return "sorry" if "<tool_response>" in prompt else f"<tool_call>{call}</tool_call>"

    (experience,) = await roll(TOOLS, reply_to, workflow="tools", tools=["user.py:add", "user.py:divide"])
    assert experience.messages[2]["content"].startswith(f"Error: {error}")
    assert experience.metrics["invalid_tool_call_rate"] == (error != "ZeroDivisionError")


async def test_an_integer_past_64_bits_reaches_a_tool_exactly(roll):
    call = f'<tool_call>{{"name": "add", "arguments": {{"a": {10**30}, "b": 1}}}}</tool_call>'
    config = {"workflow": "tools", "tools": ["user.py:add"], "sampling": {"max_tokens": 200}}
    (experience,) = await roll(TOOLS, lambda prompt: "Done." if "<tool_response>" in prompt else call, **config)
    assert experience.messages[2]["content"] == str(10**30 + 1)


@pytest.mark.parametrize(("name", "rate"), [("divide", 1), ("add", 0)])
async def test_a_tool_that_raises_is_counted_under_its_name(roll, name, rate):
    call = f'<tool_call>{{"name": "{name}", "arguments": {{"a": 1}}}}</tool_call><tool_call>{{"name"</tool_call>'
    config = {"workflow": "tools", "tools": ["user.py:add", "user.py:divide"], "sampling": {"max_tokens": 200}}
    (experience,) = await roll(TOOLS, lambda prompt: "Done." if "<tool_response>" in prompt else call, **config)

    rates = {key: value for key, value in experience.metrics.items() if key.startswith("tool_error_rate")}
    assert (rates, experience.metrics["malformed_tool_calls"]) == ({f"tool_error_rate/{name}": rate}, 1)


async def test_a_tasks_own_tools_are_offered_and_run_by_the_configs_functions(roll):
    config = {"workflow": "tools", "tools": ["user.py:add", "user.py:divide"]}
    own = {"type": "function", "function": ADD["function"] | {"description": "The row's own."}}
    (experience,) = await roll(TOOLS, call_then_answer, {"tools": [own]}, **config)

    assert "The row's own." in text_of(experience.prompt_ids) and "divide" not in text_of(experience.prompt_ids)
    assert "<tool_response>5<" in text_of(experience.response_ids)


async def test_a_tasks_tool_that_no_function_runs_is_named(roll):
    reason = await roll(TOOLS, call_then_answer, {"tools": [ADD]}, workflow="tools", tools=["user.py:divide"])
    assert "'add'" in reason


async def test_the_chat_workflow_offers_a_tasks_tools_and_keeps_the_call(roll):
    (experience,) = await roll("", call_then_answer, {"tools": [ADD]}, workflow="chat")
    assert '"name": "add"' in text_of(experience.prompt_ids)
    assert experience.messages[-1]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 2, "b": 3}}


@pytest.mark.parametrize(
    ("arguments", "rest"),
    [
        ("Args:\n    a: A number.\n    b (int): A number.", "Never call it twice."),
        ("Args:\n    a: A number.\n    b: A number.", "Warning:\n    It is slow.\n\nReturns:\n    The sum."),
        ("Parameters\n----------\na, b : int\n    A number.", "Returns\n-------\nint\n    The sum."),
        (":param a: A number.\n:type a: int\n:param b: A number.", ":returns: The sum."),
    ],
)
def test_a_schema_has_the_docstrings_argument_descriptions_and_all_its_other_text(arguments, rest):
    def add(a: int, b: int): ...

    add.__doc__ = f"Add.\n\n{arguments}\n\n{rest}".replace("\n", "\n    ")
    function = schema_of(add)["function"]
    assert [schema["description"] for schema in function["parameters"]["properties"].values()] == ["A number."] * 2
    assert function["description"] == f"Add.\n\n{rest}"


def test_a_docstring_that_describes_more_than_the_parameters_is_kept_whole():
    def draw(size: int, **style):
        """Draw.

        Args:
            size: The size.
            **style: Such as `colour`.
        """

    assert "Such as `colour`." in schema_of(draw)["function"]["description"]


async def test_a_parameters_default_may_be_a_pydantic_field():
    def double(a: int = pydantic.Field(3, description="A number.")):
        return 2 * a

    schema = schema_of(double)["function"]["parameters"]["properties"]["a"]
    assert schema == {"type": "integer", "default": 3, "description": "A number."}
    assert await Toolbox([double]).run(ToolCall("1", "double", {})) == "6"


@pytest.mark.parametrize(("task", "text"), [({}, "a b"), ({"sampling": {"stop": ["b"]}}, "a ")])
async def test_the_configs_or_the_tasks_stop_string_ends_the_reply(roll, task, text):
    sampling = LONG | {"stop": ["</search>"]}
    (experience,) = await roll("", lambda prompt: "a b</search>", task, workflow="chat", sampling=sampling, exact=False)
    assert (experience.response, experience.finish_reason) == (text, "stop")
    assert text_of(experience.response_ids) == ("a b" if task else "a b</search>")


async def test_a_blocking_workflows_tools_run_on_its_own_thread(roll):
    source = """
        import sqlite3

        class Solver:
            def __init__(self):
                self.database = sqlite3.connect(":memory:")

            def add(self, a: int, b: int):
                return self.database.execute("select ? + ?", (a, b)).fetchone()[0]

            def run(self, task, ctx):
                chat = ctx.chat(task.messages, tools=[self.add])
                while (reply := chat.generate()).tool_calls:
                    told = chat.run_tools(reply)
                return chat.experience(int(*told))
    """
    (experience,) = await roll(source, call_then_answer, workflow="user.py:Solver")
    assert experience.reward == 5


async def test_a_tool_can_fail_the_attempt(roll):
    source = "import rollstream as rs\ndef add(a, b): raise rs.RollstreamError('no sandbox')"
    assert await roll(source, call_then_answer, workflow="tools", tools=["user.py:add"]) == "no sandbox (3 attempts)"


async def test_tool_output_that_fills_the_context_ends_as_truncated_with_the_turns_kept(roll):
    call = '<tool_call>{"name": "dump"}</tool_call>'
    config = {"workflow": "tools", "tools": ["user.py:dump"], "engine": {"max_length": 2000}}
    (experience,) = await roll(TOOLS, lambda prompt: call, **config)
    assert (experience.finish_reason, text_of(experience.response_ids)) == ("length", call + "\x03")


async def test_an_episode_that_runs_out_of_turns_is_truncated(roll):
    task = {"workflow_args": {"max_turns": 3}}
    (experience,) = await roll(TOOLS, lambda prompt: CALL, task, workflow="tools", tools=["user.py:add"])
    assert (experience.finish_reason, experience.metrics["turns"], experience.metrics["tool_calls"]) == ("length", 3, 2)


async def test_the_configs_reward_scores_the_last_turn_and_the_others_get_the_same(roll):
    task = {"reference": "5", "workflow_args": {"per_turn": True}}
    first, last = await roll(TOOLS, call_then_answer, task, workflow="tools", tools=["user.py:add"], reward="math")
    assert (first.turn, first.reward, last.turn, last.reward) == (0, 1, 1, 1)


async def test_each_episode_of_a_sample_has_its_own_final_reward(roll):
    source = """
        async def solve(task, ctx):
            made = []
            for number in "54":
                chat = ctx.chat(task.messages)
                await chat.generate()
                chat.add("user", f"say {number}")
                await chat.generate()
                made += chat.experiences(per_turn=True)
            return made
    """
    made = await roll(source, lambda prompt: prompt.rpartition("\x03")[0][-1], {"reference": "5"}, reward="math")
    assert [experience.reward for experience in made] == [1, 1, 0, 0]


def two_turns(between="", second="", end="chat.experiences(1)"):
    return f"""
        async def solve(task, ctx):
            chat = ctx.chat(task.messages)
            await chat.generate()
            chat.add("user", "again")
            {between}
            await chat.generate({second})
            return {end}
    """


async def test_each_turn_can_have_its_own_reward(roll):
    first, last = await roll(two_turns(end="chat.experiences([0.25, 1])"))
    assert (first.reward, last.reward, first.mask, last.mask) == (0.25, 1, None, None)
    assert np.array_equal(last.prompt_ids[: len(first.tokens)], first.tokens)


async def test_a_changed_history_starts_a_new_experience(roll):
    _, last = await roll(two_turns(between="chat.messages[0]['content'] = 'in short'"))
    assert text_of(last.prompt_ids).startswith("\x02user\nin short")


@pytest.mark.parametrize(
    ("between", "call"),
    [
        ("chat.messages[1]['tool_calls'][0]['function']['arguments']['a'] = 7", '"a": 7'),
        ("chat.messages = [{'role': 'user', 'content': 'first, anew'}]", "anew"),
        ("chat.experience().messages.append({'role': 'user', 'content': 'judge'})", '"a": 2'),
        ("other = copy.copy(chat); other.messages = [{'role': 'user', 'content': 'x'}]; await other.generate()", CALL),
        ("reply.tool_calls[0].arguments['a'] = 7; chat.messages[0]", CALL),
    ],
)
async def test_a_reply_is_to_the_chats_own_messages_whatever_the_workflow_changes(roll, between, call):
    source = f"""
        import copy

        def add(a: int, b: int): ...

        async def solve(task, ctx):
            chat = ctx.chat([{{"role": "user", "content": "first"}}], tools=[add])
            reply = await chat.generate()
            {between}
            chat.add("user", "second")
            await chat.generate()
            return chat.experiences(1)
    """
    *_, last = await roll(source, lambda prompt: "hi" if "second" in prompt else CALL)
    _, first, text = text_of(last.tokens).partition("first")
    assert first and call in text and "second" in text and "judge" not in text


async def test_turns_at_different_temperatures_are_not_one_experience(roll):
    assert [one.sampling.temperature for one in await roll(two_turns(second="temperature=0.5"))] == [1, 0.5]


async def test_a_reply_that_was_cut_is_closed_by_a_masked_end_of_turn(roll):
    (experience,) = await roll(two_turns(), lambda prompt: "abcdef", sampling={"max_tokens": 3})
    assert text_of(experience.response_ids[~experience.action_mask]).startswith("\x03\n\x02user")


async def test_a_prefilled_reply_is_continued_and_the_prefill_masked(roll):
    (experience,) = await roll(two_turns(between="chat.add('assistant', 'Well, ')"))
    assert text_of(experience.response_ids[~experience.action_mask]).endswith("assistant\nWell, ")
    assert (experience.response, len(experience.messages)) == ("Well, hi", 4)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (two_turns(between="del chat.messages[0]", end="chat.experience()"), "return chat.experiences()"),
        (two_turns(end="chat.experiences([1])"), "1 rewards for 2 turns"),
        (two_turns(end="chat.experience('good')"), "a reward is a number, not 'good'"),
        (two_turns(second="temprature=1"), "did you mean 'temperature'?"),
        (two_turns(between="ctx.models['judge']"), "`models` has no 'judge'"),
        (two_turns(end="None"), "returned None"),
    ],
)
async def test_a_mistake_in_a_workflow_is_named_and_not_retried(roll, source, reason):
    said = await roll(source)
    assert reason in said and "attempts" not in said


async def test_later_turns_go_to_the_same_engine(rig, tmp_path, monkeypatch):
    served = script(monkeypatch, lambda prompt: "hi")
    user_file(tmp_path, two_turns())
    started = await rig(workflow="user.py:solve", engine={"count": 2})
    await eventually(lambda: [len(a.target.report()["engines"]["policy"]) for a in started.live("runner")] == [2, 2])
    await started.roll(tasks(12, n=2))

    engines = {}
    for engine, request, _ in served:
        engines.setdefault(text_of(request.prompt).partition("\x03")[0], set()).add(engine)
    assert [len(used) for used in engines.values()] == [1] * 12 and len(set().union(*engines.values())) == 2


async def test_a_single_turn_task_is_tokenized_once_and_is_one_call_on_the_engine(rig, monkeypatch):
    started = await rig()
    await started.roll(tasks(1))  # The engine encodes some text of its own when it starts.
    calls, texts, submit, encode = [], [], EngineHost.submit, ByteTokenizer.encode
    monkeypatch.setattr(EngineHost, "submit", lambda *args: calls.append(len(args[2])) or submit(*args))
    monkeypatch.setattr(ByteTokenizer, "encode", lambda *args: texts.append(args[1]) or encode(*args))
    await started.roll([Task(prompt="Another prompt", n=8)])
    assert (calls, len(texts)) == ([8], 1)


async def test_auxiliary_models_reply_and_score_without_being_recorded(rig, tmp_path):
    user_file(
        tmp_path,
        """
        def solve(task, ctx):
            chat = ctx.chat(task.messages)
            chat.generate()
            chat.add("user", ctx.models["user"].reply(chat.messages))
            chat.generate()
            experience = chat.experience(0)
            experience.arrays["teacher"] = ctx.models["user"].score(experience.tokens)[experience.prompt_length - 1 :]
            return experience
        """,
    )
    started = await rig(workflow="user.py:solve", models={"user": {"kind": "sim", "args": {"replies": ["Why?"]}}})
    await started.roll(tasks(1))
    (experience,) = (await started.delivered())[0].experiences

    assert "Why?" in text_of(experience.response_ids[~experience.action_mask])
    (host,) = started.live("engine-user")
    scored = await host.target.score("test", experience.tokens[experience.prompt_length - 1 :])
    assert np.array_equal(experience.arrays["teacher"], scored)


async def test_a_tools_exit_is_not_swallowed_by_a_workflow_that_catches_exceptions(roll):
    source = """
        import sys

        def add(a: int, b: int = 0):
            sys.exit(3)

        async def solve(task, ctx):
            chat = ctx.chat(task.messages, tools=[add])
            reply = await chat.generate()
            try:
                await chat.run_tools(reply)
            except Exception:
                pass
            return chat.experience(1.0)
    """
    call = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    assert await roll(source, lambda prompt: call) == "SystemExit: 3 (3 attempts)"
