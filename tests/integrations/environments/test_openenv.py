"""OpenEnv's real clients, against its real server on loopback."""

import asyncio
import random
import runpy
import socket
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import yaml

from rollstream.wire import Task
from tests.support.crashes import runners
from tests.support.scripted import assert_exact, script, user_file
from tests.support.waiting import eventually, until

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("openenv")]  # Importing OpenEnv takes seconds.

EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "environment"

COUNTER = """
from openenv.core import Action, EnvClient, Environment, Observation, State, create_fastapi_app
from openenv.core.client_types import StepResult

CLIENTS, CLOSED = [], []

class Add(Action):
    amount: int

class Total(Observation):
    total: int
    secret: str = "hidden"

class Counter(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state, total = State(), 0

    def reset(self, seed=None, goal=10, **_):
        self.total, self.goal = seed, goal
        return Total(total=seed)

    def step(self, action, **_):
        self.total += action.amount
        return Total(total=self.total, reward=1.0, done=self.total >= getattr(self, "goal", 0))

    def close(self):
        CLOSED.append(self.total)

class Client(EnvClient[Add, Total, State]):
    def __init__(self, base_url):
        super().__init__(base_url)
        CLIENTS.append(self)

    def _step_payload(self, action):
        return action.model_dump()

    def _parse_result(self, payload):
        return StepResult(Total(**payload["observation"]), payload["reward"], payload["done"])

    def _parse_state(self, payload):
        return State(**payload)
"""


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.setenv("FASTMCP_CHECK_FOR_UPDATES", "off")


@contextmanager
def serving(app):
    import uvicorn

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=2))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(10)


@pytest.fixture
def counter(tmp_path):
    """Return a function that starts a server of `COUNTER`, and returns the settings of a client for it."""
    with ExitStack() as servers:

        def start(use="openenv", sessions=64):
            user = start.user = user_file(tmp_path, COUNTER)
            app = user.create_fastapi_app(user.Counter, user.Add, user.Total, max_concurrent_envs=sessions)
            url = servers.enter_context(serving(app))
            user.CLOSED.clear()
            return {"use": use, "args": {"base_url": url}, "action": "amount", "observation": "total"}

        yield start


def texts(experience):
    return [message["content"] for message in experience.messages]


@pytest.mark.parametrize("use", ["openenv", "user.py:Client"])
async def test_episodes_with_an_invalid_action(play, counter, monkeypatch, use):
    served = script(monkeypatch, lambda prompt: "3" if "Error" in prompt else "three")
    tasks = [Task(id="0", n=2, data={"seed": 1, "reset": {"goal": 7}})]
    (group,) = await play(COUNTER, tasks, **counter(use), invalid_action_reward=-0.5)
    for one in group:
        assert texts(one)[:2] + texts(one)[3:] == ["1", "three", "3", "4", "3"] and texts(one)[2].startswith("Error: ")
        assert (one.reward, one.finish_reason) == (1.5, "stop")
    assert_exact(group, served)
    await eventually(lambda: counter.user.CLOSED == [7, 7])


async def test_a_lost_connection_fails_the_attempt_and_the_retry_starts_afresh(play, counter, monkeypatch, caplog):
    async def reply_to(prompt):
        if len(counter.user.CLIENTS) == 1 and "4" in prompt:
            await counter.user.CLIENTS[0]._ws.close()
        return "3"

    script(monkeypatch, reply_to)
    tasks, config = [Task(id="0", data={"seed": 1})], {"scheduler": {"retries": 1}}
    ((one,),) = await play(COUNTER, tasks, config, **counter("user.py:Client"))
    assert texts(one)[::2] == ["1", "4", "7"] and one.reward == 3 and len(counter.user.CLIENTS) == 2
    assert "was lost in mid-episode" in caplog.text


async def test_a_full_server_is_waited_for_past_the_deadline_and_uses_no_retry(play, counter, monkeypatch):
    from openenv.core import GenericEnvClient

    script(monkeypatch, lambda _: "5")
    monkeypatch.setattr("rollstream.integrations.environments.workflow._LONGEST_WAIT", 0.3)
    settings, timeout = counter(sessions=1), 4
    async with GenericEnvClient(**settings["args"]) as other:
        await other.reset(seed=0)
        config = {"scheduler": {"retries": 0, "timeout": timeout}}
        playing = asyncio.create_task(play(COUNTER, [Task(id="0", n=6, data={"seed": 0})], config, **settings))

        def has_waited():
            targets = [runner.target for runner in runners(play.rig)] if hasattr(play, "rig") else []
            reports = [attempt.report() for target in targets for attempt in target._attempts.values()]
            return [one["published"] for one in reports if one["seconds"] > timeout + 0.5] or playing.done()

        published = await eventually(has_waited)
    (group,) = await playing
    assert [one.reward for one in group] == [2] * 6
    assert published == [{"waiting_for": f"a free session on the OpenEnv server {settings['args']['base_url']}"}]


async def test_nothing_is_guessed_and_check_finds_a_wrong_field(problems, play, counter):
    settings = counter(sessions=1)
    assert await problems(settings) == []
    for change, expected in [
        ({"action": None}, "set `action` to the field"),
        ({"observation": None}, "`observation` to the fields"),
        ({"action": "amont"}, "did you mean 'amount'"),
        ({"action": "amont", "use": "user.py:Client"}, "did you mean 'amount'"),
        ({"observation": "totl"}, "did you mean 'total'"),
        ({"args": {"url": "x"}}, "unexpected keyword argument 'url'"),
        ({"use": "user.py:Counter", "args": {}}, "the server's side"),
    ]:
        (found,) = await problems(settings | change)
        assert found.startswith("error") and expected in found
    (reason,) = await play(COUNTER, **settings | {"action": "amont"}, invalid_action_reward=0)
    assert "did you mean 'amount'" in reason


async def test_the_example(play, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    script(monkeypatch, lambda prompt: str(prompt.count("It is higher") + 1))
    settings = yaml.safe_load((EXAMPLE / "openenv.yaml").read_text())["environment"]
    with serving(runpy.run_path(str(EXAMPLE / "server.py"))["app"]) as url:
        ((one,),) = await play(tasks=[Task(id="0", data={"seed": 1})], **settings | {"args": {"base_url": url}})
    assert one.response == str(random.Random(1).randint(1, 10)) and one.reward == pytest.approx(0.8)
