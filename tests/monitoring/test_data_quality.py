"""`status` and the log say when the data has gone bad, and say nothing of sound data."""

import pytest

from rollstream import Task
from rollstream.cli.display.pace import Pace
from rollstream.cli.display.progress import progress
from rollstream.cli.display.report import report
from rollstream.monitoring.prometheus import exposition
from tests.support.rig import tasks

WORKFLOW = """
async def solve(task, ctx):
    if task.data.get("fail"):
        raise ValueError(task.data["fail"])
    chat = ctx.chat(task.messages)
    await chat.generate()
    return chat.experience(task.data.get("reward", ctx.sample), metrics=task.data.get("metrics", {}))
"""


@pytest.fixture
def start(rig, tmp_path):
    (tmp_path / "flow.py").write_text(WORKFLOW)
    settings = {"workflow": "flow.py:solve", "engine": {"args": {"replies": ["four"]}}, "scheduler": {"retries": 0}}
    return lambda **more: rig(**settings | more)


async def warnings(started):
    return {warning["kind"]: warning["message"] for warning in (await started.run.status())["warnings"]}


async def test_each_kind_comes_with_bad_data_and_goes_with_sound_data(start):
    started = await start()
    sound = {"metrics": {"malformed_tool_calls": 0.2, "unclosed_thoughts": 0, "tool_error_rate/add": 0.6}}
    for kind, said, fields in [
        ("truncated", "100% of the samples of the last 64 tasks", {"sampling": {"max_tokens": 2}}),
        ("same_reward", "the last 64 tasks got the reward 0,", {"data": {"reward": 0}}),
        ("unclosed_thoughts", "1.0 thoughts per sample", {"data": {"metrics": {"unclosed_thoughts": 1}}}),
        ("malformed_tool_calls", "2.0 tool calls per sample", {"data": {"metrics": {"malformed_tool_calls": 2}}}),
        ("tool_errors", "'search' raised in 100%", {"data": {"metrics": {"tool_error_rate/search": 1}}}),
        ("tool_errors", "named an unknown tool", {"data": {"metrics": {"invalid_tool_call_rate": 1}}}),
        ("dead", "64 of the last 64 tasks died, the latest of: ValueError: no box", {"data": {"fail": "no box"}}),
    ]:
        await started.roll(tasks(64, n=2, **fields))
        found = await warnings(started)
        assert list(found) == [kind] and said in found[kind]
    await started.roll(tasks(64, n=2, data=sound))
    assert await warnings(started) == {}


async def test_replies_in_which_the_reward_finds_no_answer_are_warned_of(rig):
    started = await rig(reward="math", engine={"args": {"replies": ["No idea.", "Pass.", "Who knows?"]}})
    await started.roll(tasks(16, n=4, reference="4", sampling={"max_tokens": 20}))
    assert list(await warnings(started)) == ["unparsed"]


async def test_a_few_samples_prove_nothing_and_a_fixed_length_is_no_truncation(start):
    started = await start(sampling={"max_tokens": 2, "ignore_eos": True})
    await started.roll([*tasks(3, n=2, data={"reward": 0, "metrics": {"unclosed_thoughts": 1}})])
    assert await warnings(started) == {}
    await started.history.flush(timeout=60)
    assert (await started.roll(tasks(20, n=2, data={"reward": 0}))).metrics["truncated"] == 1
    assert await warnings(started) == {}


async def test_a_warning_reaches_the_text_the_log_the_terminal_and_prometheus_once(start, caplog, capsys):
    started = await start()
    for _ in range(2):
        await started.roll([Task(prompt="?", n=8, data={"metrics": {"tool_error_rate/\x1b[2J": 1}})])
        await started.history.flush(timeout=60)
    current = await started.run.status()
    with progress(Pace(await started.store.ledger())) as show:
        show(current)
        show(current)
    for text in (report(current), caplog.text, capsys.readouterr().err):
        assert text.count(r"tool '\x1b[2J' raised in 100% of its calls") == 1
    assert f'rollstream_warning{{kind="tool_errors",run="{current["name"]}"}} 1.0' in exposition(current).decode()
