"""Blocking workflows, classes, concurrency and clean-up."""

import pytest

import rollstream as rs
from rollstream.cli.handlers.debug import run_here
from rollstream.errors import InputError
from rollstream.runners import cleanup, sample
from rollstream.runners.executor import Executor
from rollstream.store.tasks.cleanups import Cleanups
from tests.support.rig import tasks
from tests.support.scripted import user_file
from tests.support.waiting import eventually, until

ONE_RUNNER = {"count": 1, "slots": 64}


async def reasons(started, batch):
    return [outcome.reason async for outcome in (await started.run.submit(batch)).outcomes(timeout=60)]


async def test_blocking_workflows_run_side_by_side_beyond_any_pool(rig, tmp_path):
    user_file(
        tmp_path,
        """
        import threading
        everyone = threading.Barrier(48)

        def solve(task, ctx):
            chat = ctx.chat(task.messages)
            everyone.wait(60)
            return chat.experience(reward=len(chat.generate().text))
        """,
    )
    started = await rig(workflow="user.py:solve", runners=ONE_RUNNER)
    await started.roll(tasks(6, n=8))
    assert [one.reward for group in await started.delivered() for one in group.experiences] == [8] * 48


async def test_a_blocking_workflow_that_times_out_is_interrupted_in_its_call(rig, tmp_path):
    user = user_file(
        tmp_path,
        """
        ended = []

        def solve(task, ctx):
            try:
                while True:
                    try:
                        ctx.chat(task.messages).generate()
                    except Exception:
                        pass
            finally:
                ended.append(ctx.time_left)
        """,
    )
    config = {"engine": {"args": {"latency": 600}}, "scheduler": {"timeout": 0.1, "retries": 0}}
    started = await rig(workflow="user.py:solve", runners=ONE_RUNNER, **config)
    assert await reasons(started, tasks(1)) == ["timed out after 0.1 s"]
    assert user.ended == [0] and not started.live("runner")[0].target.leaving
    assert started.live("engine")[0].target.report()["requests"] == 0


async def test_a_stuck_thread_gets_its_runner_replaced(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "GRACE", 0.05)
    user = user_file(tmp_path, "import threading\nfree = threading.Event()\ndef solve(task, ctx): free.wait()")
    scheduler = {"timeout": 0.05, "retries": 0, "heartbeat": 2}
    started = await rig(workflow="user.py:solve", runners=ONE_RUNNER, scheduler=scheduler)
    assert await reasons(started, tasks(1)) == ["timed out after 0.05 s"]
    await eventually(lambda: started.live("runner-0.2"))
    user.free.set()


CLASS = """
    import sqlite3
    log = []

    class Solver:
        def __init__(self):
            self.database = sqlite3.connect(":memory:")  # Refuses any other thread.
            log.append("make")

        def reset(self):
            log.append("reset")

        def run(self, task, ctx, fail=False):
            self.database.execute("select 1 from nowhere" if fail else "select 1")
            chat = ctx.chat(task.messages)
            chat.generate()
            return chat.experience(1)

        def close(self):
            self.database.close()
            log.append("close")
"""


async def test_an_instance_is_reset_and_reused_until_a_sample_fails_on_it(rig, tmp_path):
    user = user_file(tmp_path, CLASS)
    started = await rig(workflow="user.py:Solver", concurrency=1, runners=ONE_RUNNER, scheduler={"retries": 0})
    assert (await started.roll(tasks(1, n=3))).outcomes["delivered"] == 1
    assert await reasons(started, tasks(1, workflow_args={"fail": True})) == [
        "OperationalError: no such table: nowhere"
    ]
    await started.roll(tasks(1))
    await started.actors.close()
    assert user.log == ["make", "reset", "reset", "reset", "close", "make", "close"]


@pytest.mark.parametrize("slow", ["setup", "cleanup"])
async def test_the_deadline_covers_set_up_and_teardown(rig, tmp_path, slow):
    user_file(
        tmp_path,
        f"""
        import asyncio

        class Solver:
            async def setup(self):
                await asyncio.sleep({600 * (slow == "setup")})

            async def run(self, task, ctx):
                chat = ctx.chat(task.messages)
                await chat.generate()
                return chat.experience(1)

        async def clean(attempt_id):
            await asyncio.sleep({600 * (slow == "cleanup")})
        """,
    )
    started = await rig(workflow="user.py:Solver", cleanup="user.py:clean", scheduler={"timeout": 0.1, "retries": 0})
    assert await reasons(started, tasks(1)) == ["timed out after 0.1 s"]


@pytest.mark.parametrize(("concurrency", "most"), [(1, 1), (2, 2), (None, 6)])
async def test_concurrency_bounds_a_tasks_samples_and_each_has_its_own_task(rig, tmp_path, concurrency, most):
    user = user_file(
        tmp_path,
        """
        running, counts = set(), []

        async def solve(task, ctx):
            running.add(ctx.attempt_id)
            counts.append(len(running))
            task.messages.append({"role": "user", "content": "mine"})
            chat = ctx.chat(task.messages)
            await chat.generate()
            running.remove(ctx.attempt_id)
            return chat.experience(len(task.messages))
        """,
    )
    started = await rig(workflow="user.py:solve", concurrency=concurrency)
    await started.roll(tasks(1, n=6))
    (group,) = await started.delivered()
    assert max(user.counts) == most
    assert [(one.reward, len(one.messages)) for one in group.experiences] == [(2, 3)] * 6


SANDBOX = """
    import asyncio
    made, cleaned, flaky = [], [], []

    async def solve(task, ctx):
        made.append(ctx.attempt_id)
        if len(made) == 1:
            await asyncio.sleep(task.data["sleep"])
            raise RuntimeError("once")
        chat = ctx.chat(task.messages)
        await chat.generate()
        return chat.experience(1)

    def clean(attempt_id):
        if flaky:
            raise flaky.pop()
        cleaned.append(attempt_id)
"""


@pytest.fixture
async def sandboxes(rig, tmp_path, monkeypatch):
    """Start a run with a clean-up hook. After the test, check that each of two attempts was cleaned up once."""
    monkeypatch.setattr(cleanup, "POLL_INTERVAL", 0.02)
    user = user_file(tmp_path, SANDBOX)
    started = await rig(workflow="user.py:solve", cleanup="user.py:clean")
    yield user, started
    await eventually(lambda: len(user.cleaned) == 2)
    assert sorted(user.cleaned) == sorted(set(user.made))

    async def none_on_record():
        return not await Cleanups(started.store.client).owners()

    await eventually(none_on_record)


async def test_cleanup_runs_after_each_attempt_and_once_more_if_it_fails(sandboxes):
    user, started = sandboxes
    user.flaky.append(OSError("the daemon is busy"))
    assert (await started.roll(tasks(1, data={"sleep": 0}))).outcomes["delivered"] == 1


async def test_cleanup_runs_after_the_runner_died_together_with_the_scheduler(sandboxes):
    user, started = sandboxes
    batch = await started.run.submit(tasks(1, data={"sleep": 600}))
    await eventually(lambda: user.made)
    (runner,) = [actor for actor in started.live("runner") if actor.target.report()["running"]]
    await started.kill_service("scheduler")
    # A real death runs no `finally`, as a plain object's would.
    runner.target._starting.result()._cleanups._hook = lambda attempt_id: 1 / 0
    await runner.kill()
    await started.start_scheduler("scheduler")
    assert (await batch.wait(timeout=60)).outcomes["delivered"] == 1


async def test_debug_shows_what_is_trained_on_and_cleans_up(make_config, tmp_path, capsys):
    user = user_file(tmp_path, CLASS + "\n    def clean(attempt_id): log.append(attempt_id)")
    config = make_config(workflow="user.py:Solver", cleanup="user.py:clean", engine={"args": {"replies": ["hi"]}})
    await run_here(config, tasks(1, n=2)[0])
    assert capsys.readouterr().out.count("trained     3 tokens  'hi\\x03'") == 2
    assert user.log == ["make", "debug-0", "reset", "debug-1", "close"]


@pytest.mark.slow
def test_cleanup_runs_after_a_real_runner_process_died(make_config, ray_address, tmp_path):
    source = """
        import os, pathlib
        here = pathlib.Path(__file__).parent

        def solve(task, ctx):
            (here / f"sandbox-{ctx.attempt_id}").touch()
            if not (here / "died").exists():
                (here / "died").touch()
                os._exit(1)
            chat = ctx.chat(task.messages)
            chat.generate()
            return chat.experience(1)

        def clean(attempt_id):
            (here / f"sandbox-{attempt_id}").rename(here / f"cleaned-{attempt_id}")
    """
    user_file(tmp_path, source)
    config = make_config(ray=ray_address, workflow="user.py:solve", cleanup="user.py:clean", runners={"count": 1})
    with rs.start(config) as run:
        assert run.submit(tasks(1)).wait(timeout=300).outcomes["delivered"] == 1
        until(lambda: len(list(tmp_path.glob("cleaned-*"))) == 2)
    assert not list(tmp_path.glob("sandbox-*"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"workflow": "user.py:number"}, "neither a function nor a class"),
        ({"workflow": "user.py:one"}, r"must take \(task, ctx\)"),
        ({"workflow": "user.py:Empty"}, "no method run"),
        ({"workflow": "tools"}, "needs functions"),
        ({"cleanup": "user.py:number"}, r"must be a function of \(attempt_id\)"),
        ({"tools": ["user.py:one", "user.py:one"]}, "the same name"),
        ({"tools": ["user.py:odd"]}, "tool 'odd' have no JSON schema"),
    ],
)
def test_code_that_cannot_work_is_refused_before_the_run(make_config, tmp_path, config, message):
    user_file(tmp_path, "number = 1\ndef one(task): ...\nclass Empty: ...\ndef odd(it: Empty): ...")
    with pytest.raises(InputError, match=message):
        Executor(make_config(**config))


async def test_arguments_that_do_not_fit_are_not_retried(rig):
    (reason,) = await reasons(await rig(), tasks(1, workflow_args={"turns": 3}))
    assert reason == "the task's workflow_args do not fit its workflow: got an unexpected keyword argument 'turns'"
