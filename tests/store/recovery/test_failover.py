"""A run goes through failovers of a real primary to its replica, while a trainer reads."""

import asyncio
from collections import Counter
from unittest.mock import Mock

import pytest

import rollstream as rs
from rollstream.client.connect import connect_async
from rollstream.client.reading.rollback import is_archived
from rollstream.errors import FencedError, UnavailableError
from rollstream.pipeline.service import run_pipeline
from rollstream.store.log.archive import Archive
from tests.support.command import write_config, write_jsonl
from tests.support.replication import ReplicatedRedis
from tests.support.rig import tasks
from tests.support.waiting import eventually

pytestmark = pytest.mark.system

REWARD = "def reward(response, task):\n    return float(task.id)\n"


@pytest.fixture
def pair():
    with ReplicatedRedis() as servers:
        yield servers


class Trainer:
    """A trainer that follows the docs: it publishes each step, and goes back to its checkpoint when it is told to."""

    def __init__(self, run):
        self.run, self.reader = run, run.reader()
        self.model, self.restores = [], 0
        self.checkpoint = [], None

    def save(self):
        self.checkpoint = list(self.model), self.reader.state_dict(timeout=120)

    def train(self, steps=None):
        """Train until the model has that many steps, or else to the end of the data."""
        restoring = False
        while True:
            try:
                if restoring:
                    self.model = list(self.checkpoint[0])
                    self.reader.load_state_dict(self.checkpoint[1])
                    self.run.publish_weights(None, step=len(self.model), timeout=120)
                for step in self.reader.steps(timeout=120):
                    assert all(e.reward == float(group.task_id) for group in step.groups for e in group.experiences)
                    self.model.append([group.task_id for group in step.groups])
                    self.run.publish_weights(None, step=step.number, timeout=120)
                    step.ack()
                    if len(self.model) == steps:
                        break
                return
            except (FencedError, UnavailableError):
                self.restores, restoring = self.restores + 1, True
                assert self.restores < 10


def test_a_trainer_gets_every_task_once_through_a_planned_failover_and_two_crashes(pair, ray_address, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    write_jsonl(tmp_path / "tasks.jsonl", [{"id": str(i), "prompt": f"question {i}"} for i in range(120)])
    config = write_config(
        tmp_path,
        name="failover",
        redis=pair.url,
        ray=ray_address,
        engine={"kind": "sim", "args": {"latency": 0.1}},
        sampling={"max_tokens": 8},
        tasks={"path": "tasks.jsonl", "n": 2, "batch_size": 4},
        reward={"use": "reward.py:reward", "where": "scorer"},
        scorers={"count": 1},
        pipeline={"archive_every": 3600},
        training={"groups_per_step": 4, "max_staleness": 2},
    )
    with rs.start(config) as run:
        trainer = Trainer(run)
        trainer.train(3)
        pair.switch_over()
        trainer.train(10)
        assert trainer.restores == 0
        assert pair.replica.call("INFO", "errorstats")["errorstat_READONLY"]["count"]

        # The replica has all that is archived, and lacks steps that the trainer has had since.
        trainer.save()
        pair.stop_replication()
        trainer.train(15)
        pair.crash()
        trainer.train(18)
        assert trainer.restores == 1

        # The replica lacks steps that are archived, and that the trainer's checkpoint covers.
        pair.stop_replication()
        trainer.train(23)
        trainer.save()
        pair.crash()
        trainer.train()
        assert trainer.restores > 1

    assert Counter(task for step in trainer.model for task in step) == Counter(map(str, range(120)))
    assert "is restored from" in (run.config.dir / "logs" / "pipeline.log").read_text()


@pytest.fixture
async def started(rig, pair):
    """A rig on the pair, with one step that the replica has and the archive too."""
    made = await rig(redis=pair.url, training={"groups_per_step": 2}, pipeline={"archive_every": 3600})
    await made.roll(tasks(2), batch_id="first")
    await made.history.flush(60)
    yield made
    await made.stop()
    made.services.clear()


@pytest.mark.parametrize("sealed_again", [False, True])
async def test_no_checkpoint_can_cover_a_step_that_the_failover_lost(started, pair, sealed_again):
    reader = started.run.reader()
    steps = reader.steps(timeout=60)
    await anext(steps)
    state = await reader.state_dict()
    await asyncio.to_thread(pair.stop_replication)
    await started.roll(tasks(2), batch_id="lost")
    await anext(steps)
    await asyncio.to_thread(pair.crash)
    if sealed_again:
        await started.roll(tasks(2), batch_id="other")

    with pytest.raises(FencedError, match="lost step 2"):
        await reader.state_dict()
    await reader.load_state_dict(state)
    await started.roll(tasks(2), batch_id="other")
    step = await anext(reader.steps(timeout=60))
    assert (step.number, {group.batch_id for group in step.groups}) == (2, {"other"})


async def test_a_checkpoint_does_not_wait_for_records_that_the_failover_lost(started, pair):
    reader = started.run.reader()
    await anext(reader.steps(timeout=60))
    await asyncio.to_thread(pair.stop_replication)
    await started.roll(tasks(2), batch_id="lost")
    await started.kill_service("pipeline")
    saving = asyncio.create_task(reader.state_dict(timeout=30))

    async def requested():
        return (await started.store.log.archive_due())[0]

    await eventually(requested)
    await asyncio.to_thread(pair.crash)
    assert (await saving)["step"] == 1


async def fall_behind_the_archive(started, pair, reader):
    """Fail over to a replica that lacks the archived step 2, with no pipeline to restore it. Returns a state there."""
    steps = reader.steps(timeout=60)
    await anext(steps)
    await asyncio.to_thread(pair.stop_replication)
    await started.roll(tasks(2), batch_id="second")
    await anext(steps)
    state = await reader.state_dict()
    await started.kill_service("pipeline")
    await asyncio.to_thread(pair.crash)
    assert (await started.store.log.head()).step == 1 < Archive(started.config.dir).end().step
    return state


async def test_a_state_that_is_ahead_of_the_new_primary_loads_once_that_is_restored(started, pair, monkeypatch):
    monkeypatch.setattr("rollstream.client.reader.is_archived", found_behind := Mock(wraps=is_archived))
    state = await fall_behind_the_archive(started, pair, started.run.reader())
    async with connect_async(pair.url, name=started.config.name, dir=started.config.dir) as run:
        reader = run.reader()
        loading = asyncio.create_task(reader.load_state_dict(state))
        await eventually(lambda: loading.done() or found_behind.called)
        await started.start_service("pipeline", run_pipeline)
        await loading
        await started.roll(tasks(2), batch_id="third")
        step = await anext(reader.steps(timeout=60))
    assert (step.number, {group.batch_id for group in step.groups}) == (3, {"third"})


async def test_a_reader_of_groups_is_stopped_when_the_failover_lost_one_that_it_has_had(started, pair):
    reader = started.run.reader()
    groups = reader.groups(timeout=60)
    assert [(await anext(groups)).batch_id for _ in range(2)] == ["first"] * 2
    state = await reader.state_dict()
    await asyncio.to_thread(pair.stop_replication)
    await started.roll(tasks(2), batch_id="lost")
    assert [(await anext(groups)).batch_id for _ in range(2)] == ["lost"] * 2
    await asyncio.to_thread(pair.crash)
    await started.roll(tasks(4), batch_id="other")

    with pytest.raises(FencedError, match="gone back in time"):
        await reader.state_dict()
    with pytest.raises(FencedError, match="gone back in time"):
        await anext(groups)
    await reader.load_state_dict(state)
    groups = reader.groups(timeout=60)
    assert [(await anext(groups)).batch_id for _ in range(4)] == ["other"] * 4
