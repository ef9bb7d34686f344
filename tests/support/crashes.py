"""Fixtures for tests that kill a rig's runner in mid-episode."""

import textwrap

import pytest

from rollstream.wire.journal import RECOVERY
from tests.support.scripted import user_file
from tests.support.waiting import eventually

# A workflow calls `await crash_point()`, or `blocking_crash_point()`, where the test is to kill its runner.
_PRELUDE = """
import asyncio, collections, time
import rollstream as rs

HELD, RUNS, LOG = [], collections.Counter(), []
holding = True

async def crash_point():
    if holding:
        HELD.append(None)
        await asyncio.Future()

def blocking_crash_point(ctx):
    ctx._bridge.run(crash_point())
"""


@pytest.fixture
def quick_journals(monkeypatch):
    """Shorten the delays of journals, so that a test need not run for seconds to have one."""
    monkeypatch.setattr("rollstream.runners.runner.SAVE_AFTER", 0)
    monkeypatch.setattr("rollstream.runners.runner.SAVE_EVERY", 0.01)
    monkeypatch.setattr("rollstream.runners.cleanup.POLL_INTERVAL", 0.01)
    monkeypatch.setattr("rollstream.episodes.sampler.CHUNK_SECONDS", 0.01)
    monkeypatch.setattr("rollstream.engines.host._REPORT_SECONDS", 0.01)
    monkeypatch.setattr("rollstream.episodes.journal.journal.REPLAY_WAIT", 0.3)


def runners(rig):
    """List the living runners, the quarantine runner included."""
    return [actor for actor in rig.live("") if actor.id.replica.role == "runner"]


def journals(rig):
    """List the journals of the samples that are running."""
    attempts = [attempt for runner in runners(rig) for attempt in runner.target._attempts.values()]
    return [journal for attempt in attempts for journal in attempt._journals.values()]


async def saved(rig):
    """Wait until Redis has all that the runners have journalled or finished."""

    def is_saved():
        targets = [runner.target for runner in runners(rig)]
        finished = any(attempt._finished for runner in targets for attempt in runner._attempts.values())
        unwritten = any(journal._written < len(journal.entries) for journal in journals(rig))
        return not (finished or unwritten or any(runner._committing for runner in targets))

    await eventually(is_saved)


async def kill_runners(rig):
    for runner in runners(rig):
        await runner.kill()


class Crashing:
    """A rig that runs the workflow `flow` of a user's module, which is `user`."""

    def __init__(self, rig, user):
        self.rig, self.user = rig, user

    async def crash(self, held=1, *, again=False):
        """Kill the runner once this many crash points are reached. With `again`, the rerun is held at them too."""
        await eventually(lambda: len(self.user.HELD) >= held)
        await saved(self.rig)
        self.user.HELD.clear()
        self.user.holding = again
        await kill_runners(self.rig)

    async def through_a_crash(self, tasks, held=1):
        """Run one task with one crash, and return its experiences."""
        batch = await self.rig.run.submit(tasks)
        await self.crash(held)
        return await self.result(batch)

    async def result(self, batch):
        outcomes = [(each.outcome, each.reason) async for each in batch.outcomes(120)]
        assert outcomes == [("delivered", "")]
        return (await self.rig.delivered())[-1].experiences


@pytest.fixture
def crashing(rig, tmp_path, quick_journals):
    """Return a function that starts a rig of one runner and no retries on a user's source."""

    async def start(source, **config):
        user = user_file(tmp_path, _PRELUDE + textwrap.dedent(source))
        defaults = {"workflow": "user.py:flow", "runners": {"count": 1}, "scheduler": {"retries": 0}}
        return Crashing(await rig(**defaults | config), user)

    return start


def recovery(experiences):
    """Return the counts of recovery that a group's samples report, without those that are 0."""
    names = [f"{name}:sum" for name in RECOVERY]
    totals = {name: sum(experience.metrics.get(name, 0) for experience in experiences) for name in names}
    return {name.removesuffix(":sum"): total for name, total in totals.items() if total}
