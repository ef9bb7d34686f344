"""`ctx.run_agent`, with scripts as agents. Most use only the standard library, which starts faster than a client."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import textwrap
from urllib.parse import urlsplit

import psutil
import pytest

from rollstream.errors import PermanentError
from tests.support.command_agents import OFFICIAL_CLIENTS, PRELUDE
from tests.support.crashes import kill_runners, recovery, saved
from tests.support.processes import alive
from tests.support.rig import tasks
from tests.support.scripted import assert_exact, call_then_answer, script, user_file
from tests.support.waiting import eventually, until

WORKFLOWS = """
import asyncio, contextlib, os, pathlib, sys

HERE, RESULTS = pathlib.Path(__file__).parent, []
COMMAND = [sys.executable, "-S", HERE / "agent.py"]

async def flow(task, ctx, command=COMMAND, **options):
    RESULTS.append(result := await ctx.run_agent(command, **{"cwd": HERE} | options))
    return result.experiences(1.0)

def blocking(task, ctx):
    RESULTS.append(result := ctx.run_agent(
        lambda given: [*COMMAND, given["OPENAI_BASE_URL"]],
        cwd=HERE, env=lambda given: {"LLM_KEY": given["OPENAI_API_KEY"]}, input="é" * 100_000,
    ))
    return result.experiences(1.0)

async def copying(task, ctx):
    await ctx.run_agent(COMMAND, env=os.environ | {"A": "b"})

async def in_process(task, ctx):
    recording = ctx.openai()
    for text in ("Hello", "Again"):
        with contextlib.suppress(Exception):
            await recording.async_client.responses.create(model="any", input=text)
    return recording.experiences(0.0)

async def in_step(task, ctx):
    await ctx.step(ctx.run_agent, COMMAND)
"""
# One child leaves the session and ignores SIGTERM, as a daemon may.
SPAWNING = """
import subprocess
child = subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600 & echo $!; wait"], stdout=-1, start_new_session=True)
with open("pids.tmp", "w") as file:
    json.dump([os.getpid(), child.pid, int(child.stdout.readline())], file)
os.rename("pids.tmp", "pids")
"""


class Agents:
    """A rig whose workflows run `agent.py`."""

    def __init__(self, rig, folder):
        self.rig, self.folder, self.results = rig, folder, user_file(folder, WORKFLOWS).RESULTS

    async def submit(self, source, workflow="flow", **args):
        (self.folder / "agent.py").write_text(PRELUDE + textwrap.dedent(source))
        return await self.rig.run.submit(tasks(1, workflow=workflow, workflow_args=args))

    async def failure(self, *given, **args):
        """Run an agent, and return the reason why its task is dead."""
        (outcome,) = [each async for each in (await self.submit(*given, **args)).outcomes(120)]
        assert outcome.outcome == "dead"
        return outcome.reason

    async def experiences(self, batch):
        assert [each.reason async for each in batch.outcomes(120)] == [""]
        return (await self.rig.delivered())[-1].experiences

    async def run(self, *given, **args):
        return await self.experiences(await self.submit(*given, **args))

    async def processes(self):
        await eventually((self.folder / "pids").exists)
        return [psutil.Process(pid) for pid in json.loads((self.folder / "pids").read_text())]


@pytest.fixture
async def agents(rig, tmp_path, quick_journals):
    workflows = {name: f"user.py:{name}" for name in ("flow", "blocking", "copying", "in_process", "in_step")}
    user_file(tmp_path, WORKFLOWS)
    settings = {"runners": {"count": 1}, "scheduler": {"retries": 0}, "sampling": {"max_tokens": 200}}
    return Agents(await rig(workflow=workflows, **settings), tmp_path)


@pytest.mark.system
async def test_the_official_clients_play_a_tool_episode_in_each_api(agents, monkeypatch):
    served = script(monkeypatch, call_then_answer)
    experiences = await agents.run(OFFICIAL_CLIENTS, command=[sys.executable, "agent.py"])
    assert agents.results[0].stdout.splitlines() == ["It is 5."] * 3
    assert len(experiences) == 3 and len(served) == 6 and experiences[-1].metrics["refused_calls"] == 0
    assert_exact(experiences, served)


async def test_a_blocking_workflows_agent_gets_a_private_endpoint_and_none_of_the_runners_keys(agents, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "HF_TOKEN"):
        monkeypatch.setenv(name, "the-real-one")
    served = script(monkeypatch, lambda prompt: "hi")
    source = """
        statuses = [post("/v1/messages", {}, key="guess")[0], post("/v1/chat/completions", {"n": 2})[0]]
        print(json.dumps([sys.argv[1], dict(os.environ), len(sys.stdin.buffer.read()), statuses, ask("Hello")]))
    """
    experiences = await agents.run(source, "blocking")
    url, env, *rest = json.loads(agents.results[0].stdout)
    assert rest == [200_000, [401, 400], "hi"] and experiences[0].metrics["refused_calls"] == 2
    assert url == env["OPENAI_BASE_URL"] == f"{env['ANTHROPIC_BASE_URL']}/v1" and urlsplit(url).hostname == "127.0.0.1"
    assert env["LLM_KEY"] == env["ANTHROPIC_API_KEY"] and "the-real-one" not in env.values()
    assert_exact(experiences, served)
    assert urlsplit(url).port not in [
        end.laddr.port for end in psutil.Process().net_connections() if end.status == "LISTEN"
    ]


async def test_an_agent_that_fails_or_gets_no_reply_is_an_error(agents):
    reason = await agents.failure("ask('Hello'); sys.exit('x' * 100_000 + ' out of ideas')")
    assert "exited with status 1" in reason and reason.endswith("out of ideas") and len(reason) < 3000
    assert "status 0 and never called the model" in await agents.failure("print(4)", check=False)
    assert "refused: /v1/embeddings with 404" in await agents.failure("post('/v1/embeddings', {})")
    assert "cannot run no-such-agent" in await agents.failure("", command=["no-such-agent"])
    await agents.run("ask('Hello'); print('x' * 3_000_000, 'end', flush=True); os.kill(os.getpid(), 9)", check=False)
    (result,) = agents.results
    assert (result.returncode, len(result.stdout), result.stdout[-4:], result.truncated) == (
        137,
        1 << 20,
        "end\n",
        True,
    )


async def test_a_call_that_cannot_work_is_named(agents):
    for args, message in [
        ({"command": "agent --help"}, "takes a list of strings"),
        ({"command": ["agent", "x" * 200_000]}, "give the text as `input`"),
        ({"cwd": "/no/such/folder"}, "is not a folder"),
        ({"env": {"OPENAI_API_KEY": "mine"}}, "sets OPENAI_API_KEY itself"),
        ({"workflow": "copying"}, "the runner's whole environment"),
        ({"workflow": "in_step"}, "a recorded step cannot generate"),
    ]:
        assert message in await agents.failure("ask('Hello')", **args)


@pytest.mark.parametrize("error", [RuntimeError, PermanentError])
async def test_an_engines_failure_is_not_hidden_by_an_agent_that_goes_on(agents, monkeypatch, error):
    def reply_to(prompt):
        if "Again" in prompt:
            raise error("the engine broke")
        return "hi"

    script(monkeypatch, reply_to)
    for workflow in ("flow", "in_process"):
        assert "the engine broke" in await agents.failure("ask('Hello'); ask('Again')", workflow)


async def test_a_retry_gets_the_recorded_reply_and_an_abandoned_call_is_not_trained_on(agents, monkeypatch, tmp_path):
    async def reply_to(prompt):
        if "Slow" in prompt:
            (tmp_path / "generating").touch()
            await asyncio.Future()
        return "hi"

    served = script(monkeypatch, reply_to)
    source = """
        import threading
        assert ask("Hello") == ask("Hello", retry=1)
        threading.Thread(target=ask, args=["Slow"], daemon=True).start()
        wait_for_file("generating")
    """
    experiences = await agents.run(source)
    assert len(served) == 1
    assert_exact(experiences, served)


@pytest.mark.parametrize("workflow", ["flow", "blocking"])
async def test_the_deadline_ends_the_whole_tree(agents, workflow):
    batch = await agents.submit(SPAWNING + "time.sleep(600)", workflow)
    processes = await agents.processes()
    (attempt,) = agents.rig.live("runner")[0].target._attempts.values()
    attempt._samples[0].expire()
    assert ["timed out" in each.reason async for each in batch.outcomes(120)] == [True]
    await eventually(lambda: not alive(processes))


async def test_an_agents_own_exit_ends_what_it_left_running(agents, tmp_path):
    await agents.run(SPAWNING + "ask('Hello')")
    assert not any(map(psutil.pid_exists, json.loads((tmp_path / "pids").read_text())))


@pytest.mark.parametrize("victim", ["parent", "guard"])
def test_the_tree_ends_if_its_parent_or_its_guard_gets_sigkill(tmp_path, victim):
    (tmp_path / "agent.py").write_text(PRELUDE + SPAWNING + "time.sleep(600)")
    source = "import subprocess, sys; from rollstream.util.commands import guarded; "
    source += "subprocess.run(guarded([sys.executable, '-S', 'agent.py']), start_new_session=True)"
    with subprocess.Popen([sys.executable, "-c", source], cwd=tmp_path) as parent:
        try:
            until((tmp_path / "pids").exists)
            tree = psutil.Process(parent.pid).children(recursive=True)
            assert len(tree) == 5
            os.kill(parent.pid if victim == "parent" else tree[0].pid, signal.SIGKILL)
            until(lambda: not alive(tree))
        finally:
            parent.kill()


async def test_after_a_killed_runner_the_command_runs_again_and_no_token_is_generated_twice(
    agents, monkeypatch, tmp_path
):
    served = script(monkeypatch, lambda prompt: f"reply {len(served)}")
    source = """
        first = ask("One")
        second = ask("One", first, "Two")
        if not os.path.exists("held"):
            open("held", "w")
            time.sleep(600)
        print(first, second, ask("One", first, "Two", second, "Three"))
    """
    batch = await agents.submit(source)
    await eventually((tmp_path / "held").exists)
    await saved(agents.rig)
    await kill_runners(agents.rig)
    experiences = await agents.experiences(batch)
    assert agents.results[0].stdout == "reply 0 reply 1 reply 2\n" and len(experiences) == 1
    assert recovery(experiences) == {"tokens_resumed": 16}
    assert_exact(experiences, served)
