"""MCP servers as tools, in whole runs. `make test-vllm` runs this folder again, under release 2 of mcp."""

import asyncio
import base64
import json
import os
import signal
import sys

import psutil
import pytest

import rollstream as rs
from rollstream.check.full import check
from rollstream.cli.handlers.debug import run_here
from rollstream.errors import InputError, PermanentError, RollstreamError
from rollstream.rendering.tool_calls import ToolCall
from rollstream.stack.preflight import preflight
from rollstream.store.recovery.config_changes import public_copy
from rollstream.util.bridge import Bridge
from rollstream.workflows.configured_tools import ConfiguredTools
from rollstream.workflows.tools import Toolbox
from tests.support.mcp_server import HINTS, SCHEMA
from tests.support.rig import tasks
from tests.support.scripted import assert_exact, script, text_of, user_file
from tests.support.vision import png
from tests.support.waiting import eventually

LONG = {"max_tokens": 200}


def calling(*calls):
    """Return a model that makes these calls, one a turn, and then repeats the last result."""

    def reply_to(prompt):
        if (turn := prompt.count("</tool_response>")) < len(calls):
            return f"<tool_call>{json.dumps(dict(zip(('name', 'arguments'), calls[turn], strict=True)))}</tool_call>"
        return prompt.rpartition("<tool_response>")[2].partition("<")[0].strip()

    return reply_to


async def outcomes(started, batch):
    return [(each.outcome, each.reason) async for each in (await started.run.submit(batch)).outcomes(120)]


def text(value):
    return {"type": "text", "text": value}


@pytest.fixture
async def episodes(make_config):
    """Return a function that loads one server, and returns a function that opens an episode's tools."""
    loaded = []

    class Ctx:
        _bridge = Bridge()

    def load(settings):
        loaded.append(ConfiguredTools(make_config(mcp_servers={"test": settings | {"record": "none"}})).servers)
        return lambda: loaded[-1].episode(Ctx)

    yield load
    for servers in loaded:
        await servers.close()


async def test_each_episode_has_a_process_of_its_own_and_the_model_sees_every_page_of_schemas(rig, server, monkeypatch):
    served = script(monkeypatch, calling(("add", {"n": 2}), ("add", {"n": 3})))
    settings = {"workflow": "tools", "reward": "math", "sampling": LONG, "runners": {"count": 1}}
    started = await rig(mcp_servers={"test": server.stdio()}, **settings)
    assert await outcomes(started, tasks(1, n=3, reference="5")) == [("delivered", "")]
    (group,) = await started.delivered()
    assert [(one.response, one.reward) for one in group.experiences] == [("5", 1)] * 3
    assert_exact(group.experiences, served)
    prompt = text_of(served[0][1].prompt)
    assert all(f"Do {name}." in prompt for name in HINTS) and prompt.count(json.dumps(SCHEMA)) == len(HINTS)
    assert len({pid for pid, event in server.events() if event == "add"}) == 3
    assert not server.living()


WORKFLOWS = """
import rollstream as rs

def blocking(task, ctx):
    ctx.tools["add"](n=10)
    chat = ctx.chat(task.messages, tools=[rs.recorded(ctx.tools["add"])])
    chat.run_tools(chat.generate())
    chat.generate()
    return chat.experience()

async def asynchronous(task, ctx):
    await ctx.tools["add"](n=100)
    chat = ctx.chat(task.messages)
    await chat.run_tools(await chat.generate())
    await chat.generate()
    return chat.experience()
"""


async def test_workflows_of_both_kinds_and_a_tasks_own_tools_reach_one_shared_server(
    rig, server, tmp_path, monkeypatch
):
    served = script(monkeypatch, calling(("add", {"n": 1})))
    user_file(tmp_path, WORKFLOWS)
    workflows = {"blocking": "user.py:blocking", "async": "user.py:asynchronous", "tools": "tools"}
    settings = {"workflow": workflows, "reward": "math", "sampling": LONG, "runners": {"count": 1}}
    started = await rig(mcp_servers={"test": server.stdio(shared=True)}, **settings)
    own = [{"type": "function", "function": {"name": "add", "description": "The task's."}}]
    for name in workflows:
        assert await outcomes(started, tasks(1, workflow=name, tools=own, reference="0")) == [("delivered", "")]
    assert [group.experiences[0].response for group in await started.delivered()] == ["11", "112", "113"]
    assert json.dumps(SCHEMA) in text_of(served[0][1].prompt) and "The task's." in text_of(served[-1][1].prompt)
    assert len(set(server.living())) == 1
    await started.actors.close()
    assert not server.living()


async def test_results_and_errors_reach_the_model_whole(episodes, server):
    picture = {"type": "image", "mimeType": "image/png", "data": base64.b64encode(png()).decode()}
    image = {"type": "image", "image": rs.image(png())}
    cases = [
        ({"content": [text("a"), text("é")]}, "a\né"),
        ({"content": [text("a"), picture, text("b")]}, [text("a"), image, text("b")]),
        ({"content": [], "structuredContent": {"a": None}}, '{"a": null}'),
        ({"content": [text("Found 1")], "structuredContent": {"ids": [7]}}, 'Found 1\n{"ids": [7]}'),
        ({"content": [text('{ "a": 1 }')], "structuredContent": {"a": 1}}, '{ "a": 1 }'),
        ({"content": [text("1"), text("b")], "structuredContent": {"result": [1, "b"]}}, "1\nb"),
        ({"content": [text("no such page")], "isError": True}, "Error: no such page"),
        ({"content": [text("see"), picture], "isError": True}, [text("Error: see"), image]),
    ]
    async with episodes(server.stdio())() as tools:
        toolbox = Toolbox([tools["echo"]])

        def echo(**reply):
            return toolbox.run(ToolCall(id="1", name="echo", arguments=reply))

        for result, shown in cases:
            assert await echo(result=result) == shown
        assert await echo(error={"code": -32602, "message": "n is no number"}) == "Error: n is no number"
        assert toolbox.metrics()["tool_error_rate/echo"] == 3 / 9


@pytest.mark.parametrize(
    "block",
    [
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "file:///a", "text": "a"}},
    ],
)
async def test_other_content_is_refused_by_name(episodes, server, block):
    with pytest.raises(PermanentError, match=f"tool 'echo' returned content of type '{block['type']}'"):
        async with episodes(server.stdio())() as tools:
            await tools["echo"](result={"content": [block]})


SWALLOWING = """
async def flow(task, ctx):
    chat = ctx.chat(task.messages)
    await chat.generate()
    try:
        await ctx.tools["act"](do="die")
    except Exception:
        return chat.experience(0.0)
"""


async def test_a_dead_server_fails_the_attempt_even_if_the_workflow_catches_that(rig, server, tmp_path, monkeypatch):
    script(monkeypatch, calling(("act", {"do": "die"})))
    user_file(tmp_path, SWALLOWING)
    servers = {"test": server.stdio(env={"TOKEN": "${TEST_TOKEN}"})}
    settings = {"sampling": LONG, "runners": {"count": 1}, "scheduler": {"retries": 1}, "reward": "math"}
    started = await rig(mcp_servers=servers, workflow={"tools": "tools", "own": "user.py:flow"}, **settings)
    for name in ("tools", "own"):
        ((outcome, reason),) = await outcomes(started, tasks(1, workflow=name, reference="0"))
        assert outcome == "dead" and "the MCP server 'test' failed in a call of 'act'" in reason
        assert "giving up, with ***" in reason
    assert server.calls() == ["act"] * 4


async def test_a_shared_server_that_died_is_started_again_but_not_for_an_episode_that_had_changed_it(episodes, server):
    episode = episodes(server.stdio(shared=True))
    async with episode() as reader:
        with pytest.raises(RollstreamError, match="'test' closed the connection"):
            async with episode() as writer:
                assert (await writer["add"](n=4), await reader["total"]()) == ("4", "4")
                (connection,) = reader["total"].run.func.__self__.server.connections
                os.kill(server.living()[0], signal.SIGKILL)
                await connection.task
                assert await reader["total"]() == "0"
                await writer["total"]()


@pytest.mark.slow
@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_shared_server_that_hangs_is_replaced(episodes, server, monkeypatch, cancelled):
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.01)
    episode = episodes(server.stdio(shared=True))
    with pytest.raises(asyncio.CancelledError if cancelled else RollstreamError) as raised:
        async with episode() as tools:
            await tools["add"](n=1)
            # Only now is the timeout short, since a loaded machine may take long to start a process.
            transport = tools["add"].run.func.__self__.server._transport
            transport.timeout = 60 if cancelled else 0.1
            call = asyncio.create_task(tools["act"](do="hang"))
            await eventually(lambda: "act" in server.calls())
            if cancelled:
                transport.timeout = 0.1
                call.cancel()
            await call
    assert cancelled or "failed in a call of 'act': no answer within 0.1 s" in str(raised.value)
    hung = server.events()[-1][0]
    await eventually(lambda: hung not in server.living())
    transport.timeout = 60
    async with episode() as tools:
        assert await tools["total"]() == "0"


async def test_a_server_gets_only_its_own_environment_and_leaves_no_process(episodes, server, tmp_path, make_config):
    (tmp_path / "inner").mkdir()
    settings = server.stdio(env={"TOKEN": "is ${TEST_TOKEN}", "PLAIN": "typed-in"}, cwd="inner")
    async with episodes(settings)() as tools:
        seen = json.loads(await tools["act"](do="report"))
        daemon = int(await tools["act"](do="spawn"))
    assert seen["cwd"] == str(tmp_path / "inner") and seen["env"]["TOKEN"] == "is open-sesame"
    assert "TEST_TOKEN" not in seen["env"] and not psutil.pid_exists(daemon)
    config = make_config(mcp_servers={"test": settings})
    assert "open-sesame" not in config.model_dump_json() and "typed-in" not in f"{config!r} {public_copy(config)}"
    with pytest.raises(RollstreamError, match="belongs to an episode that is over"):
        await tools["total"]()


async def test_an_http_error_or_an_unreachable_server_is_never_an_observation(episodes, server):
    episode = episodes(server.http(shared=True))
    for status in (500, 404):
        with pytest.raises(RollstreamError, match=f"HTTP status {status}"):
            async with episode() as tools:
                await Toolbox([tools["add"]]).run(ToolCall(id="1", name="add", arguments={"status": status}))
    with pytest.raises(RollstreamError, match="ConnectError"):
        async with episode() as tools:
            assert await tools["add"](n=1) == "1"
            server.stop()
            await tools["add"](n=1)


async def test_a_tool_that_the_server_has_dropped_since_the_start_fails_the_attempt(episodes, server, tmp_path):
    episode = episodes(server.stdio())
    (tmp_path / "server.log.drop").touch()
    with pytest.raises(RollstreamError, match="has changed or dropped its tool 'add'"):
        async with episode() as tools:
            await tools["add"](n=1)


def test_what_is_wrong_with_a_server_is_named_at_the_start(make_config, server, tmp_path):
    user_file(tmp_path, "def add(n: int): ...")
    http = server.http()
    for servers, message in [
        ({"a": server.stdio(), "b": server.stdio()}, "server 'a' and the MCP server 'b' both have a tool named 'add'"),
        ({"a": server.stdio(only=["serch"])}, "has no tool 'serch': did you mean 'search'"),
        ({"a": {"command": "no-such-program"}}, "(?s)server 'a' .*cannot run no-such-program"),
        ({"a": server.stdio(cwd="nowhere")}, "nowhere is not a folder"),
        ({"a": {"command": "sh", "args": ["-c", "cat >/dev/null"], "timeout": 0.1}}, "did not list its tools within"),
        ({"a": server.stdio(env={"A": "${UNSET_HERE}"})}, "variable UNSET_HERE is not set"),
        ({"a": server.stdio(env={"A": "${env:HOME}"})}, "with no prefix and no default"),
        ({"a": http | {"headers": {}}}, "HTTP status 401"),
        ({"a": http | {"cwd": "."}}, "`cwd` has no meaning"),
        ({"a": http | {"type": "stdio"}}, "cannot have `type: stdio`"),
        ({"a": {}}, "either `command` or `url`"),
    ]:
        with pytest.raises(InputError, match=message):
            ConfiguredTools(make_config(mcp_servers=servers))
    with pytest.raises(InputError, match="config's `tools` and the MCP server 'a' both have a tool named 'add'"):
        ConfiguredTools(make_config(mcp_servers={"a": server.stdio()}, tools=["user.py:add"]))
    both = make_config(mcp_servers={"a": server.stdio(only=["total"])}, tools=["user.py:add"])
    assert [schema["function"]["name"] for schema in ConfiguredTools(both).schemas] == ["add", "total"]


async def test_a_missing_extra_is_named_by_check_and_at_the_start(make_config, server, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("rollstream.integrations.mcp.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "mcp", None)
    config = make_config(workflow="tools", mcp_servers={"test": server.stdio()})
    (error,) = (finding for finding in await check(config) if finding.status == "error")
    assert "pip install 'rollstream[mcp]'" in error.message
    with pytest.raises(InputError, match=r"rollstream\[mcp\]"):
        preflight(config)


async def test_check_and_debug_use_the_servers_tools(make_config, server, tmp_path, monkeypatch, capsys):
    script(monkeypatch, calling(("add", {"n": 5})))
    (tmp_path / "tasks.jsonl").write_text('{"question": "Add 5.", "answer": "5"}\n')
    taskset = {"path": str(tmp_path / "tasks.jsonl"), "workflow_args": {"only": ["ad"]}}
    settings = {"workflow": "tools", "reward": "math", "sampling": LONG, "tasks": taskset}
    config = make_config(mcp_servers={"test": server.stdio(shared=True)}, **settings)
    (error,) = (finding for finding in await check(config) if finding.status == "error")
    assert "did you mean 'add'" in error.example
    await run_here(config, tasks(1, reference="5")[0])
    assert "reward 1" in capsys.readouterr().out and not server.living()


EPISODE = """
async def flow(task, ctx):
    chat = ctx.chat(task.messages, tools=list(ctx.tools.values()))
    for turn in range(4):
        if turn == 3 and not task.data:
            await crash_point()
        await chat.run_tools(await chat.generate())
    await chat.generate()
    return chat.experience(1.0)
"""
BEFORE = ["add", "search", "total"]


@pytest.mark.parametrize(
    ("transport", "settings", "repeated"),
    [
        ("stdio", {}, BEFORE),
        ("stdio", {"shared": True, "record": "reads"}, ["add", "total"]),
        ("http", {"sessions": True, "shared": True}, []),
        ("http", {}, []),
    ],
)
async def test_after_a_crash_the_state_is_that_of_the_transcript(
    crashing, server, monkeypatch, transport, settings, repeated
):
    served = script(monkeypatch, calling(("add", {"n": 2}), ("search", {}), ("total", {}), ("add", {"n": 3})))
    run = await crashing(EPISODE, mcp_servers={"test": getattr(server, transport)(**settings)}, sampling=LONG)
    (experience,) = await run.through_a_crash(tasks(1))
    assert experience.response == "5" and server.calls() == [*BEFORE, *repeated, "add"]
    assert_exact([experience], served)


def test_by_default_reads_are_recorded_only_where_no_call_changes_a_state_that_dies(make_config, server):
    for settings, recorded in [
        (server.http(sessions=True), []),
        (server.stdio(only=["search", "total"]), ["search"]),
        (server.stdio(only=["search"], record="none"), []),
    ]:
        (loaded,) = ConfiguredTools(make_config(mcp_servers={"test": settings})).servers._servers
        assert list(filter(loaded.is_recorded, loaded.tools)) == recorded


SWALLOWING_BEFORE_A_CRASH = """
async def flow(task, ctx):
    chat = ctx.chat(task.messages)
    try:
        await ctx.tools["add"](status=500)
    except Exception as error:
        chat.add("user", str(error))
    await chat.generate()
    await crash_point()
    return chat.experience(0.0)
"""


async def test_a_servers_failure_that_the_journal_repeats_fails_the_attempt_too(crashing, server):
    run = await crashing(SWALLOWING_BEFORE_A_CRASH, mcp_servers={"test": server.http(shared=True)})
    batch = await run.rig.run.submit(tasks(1))
    await run.crash()
    (outcome,) = [each async for each in batch.outcomes(120)]
    assert outcome.outcome == "dead" and "HTTP status 500" in outcome.reason


@pytest.mark.parametrize(("tool", "restarts"), [("wait", 1), ("wait_idempotent", 0)])
async def test_a_write_that_a_crash_interrupts_is_repeated_only_if_it_is_idempotent(
    crashing, server, tmp_path, monkeypatch, tool, restarts
):
    script(monkeypatch, calling(("search", {}), (tool, {})))
    run = await crashing(EPISODE, mcp_servers={"test": server.http(shared=True)}, sampling=LONG)
    batch = await run.rig.run.submit(tasks(1, data={"no_crash_point": True}))
    await eventually(lambda: tool in server.calls())
    await run.crash(held=0)
    (tmp_path / "server.log.go").touch()
    (experience,) = await run.result(batch)
    assert experience.metrics.get("episodes_restarted:sum", 0) == restarts
    assert server.calls() == ["search", tool, *["search"] * restarts, tool]
