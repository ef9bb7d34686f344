"""Slow and unsafe rewards on real RQ workers."""

import asyncio
import json
from functools import partial

import psutil
import pytest
import redis
from rq import Callback

from rollstream.pipeline.scoring import rewards, scorer_client
from rollstream.pipeline.scoring.scorer import run_scorer
from rollstream.pipeline.service import run_pipeline
from rollstream.store.tasks.scoring_queue import ScoringQueue
from rollstream.wire import Task
from tests.support.command import in_background
from tests.support.rig import tasks
from tests.support.waiting import eventually, until

pytestmark = pytest.mark.slow

GRADE = """
    def grade(response, task, experience, bonus=0):
        if task.id.startswith("hang"):
            (HERE / f"{task.id}.pid").write_text(str(os.getpid()))
            while not (HERE / "go").exists():
                try:
                    time.sleep(0.01)
                except BaseException:
                    pass
        if task.id == "power":
            return 9**9**9**9
        if task.id == "hog":
            return len(bytearray(1 << 30))
        if task.id == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if task.id == "flaky" and calls("flaky") < 3:
            raise OSError("not yet")
        signal.signal(signal.SIGALRM, signal.SIG_IGN)  # Only a main thread may.
        experience.metrics["pid"] = os.getpid()
        return {"messages": len(experience.messages), "rest": experience.sample + bonus}
"""


def slow(**settings):
    return {"use": "mine.py:grade", "where": "scorer"} | settings


def named(*ids, **fields):
    return [Task(id=name, prompt="?", **fields) for name in ids]


@pytest.fixture
def scored(rig, user_code):
    async def start(scorers=1, **config):
        user_code(GRADE)
        started = await rig(**{"reward": slow()} | config)
        for index in range(scorers):
            await started.start_service(f"scorer-{index}", run_scorer)
        return started

    return start


async def hung(folder, name="hang"):
    """Wait until the reward of the named task hangs, and return its process."""
    path = folder / f"{name}.pid"
    return psutil.Process(int(await eventually(lambda: path.exists() and path.read_text())))


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_a_scorer_sees_the_whole_experience_and_its_parts_add_up(scored):
    started = await scored(reward=[slow(weight=2, args={"bonus": 10}), {"use": "length", "weight": 0.5}])
    await started.roll(tasks(1, n=3) + named("own", reward_args={"grade": {"bonus": 20}}))
    groups = {group.task_id: group.experiences for group in await started.delivered()}

    assert [experience.reward for experience in groups["q0"]] == [23.5, 25.5, 27.5]
    assert [experience.advantage for experience in groups["q0"]] == pytest.approx([-1, 0, 1], abs=1e-5)
    metrics = groups["own"][0].metrics
    assert metrics.pop("pid") != psutil.Process().pid
    assert metrics == {"messages": 2, "rest": 20, "grade": 22, "length": -1}
    assert "scorer" in {process.role for process in await started.store.registry.processes()}
    with redis.Redis.from_url(started.config.redis) as client:
        await eventually(lambda: not client.keys("rq:job:*") and not client.keys("rq:results:*"))


async def test_two_scorers_kill_three_hangs_and_then_score_a_good_input(scored, tmp_path):
    rewards = {"strict": slow(timeout=0.3, retries=0), "patient": slow()}
    started = await scored(scorers=2, reward=rewards)
    status = await started.roll(named("hang", "hang2", "power") + named("good", reward="patient"))

    assert (status.outcomes["dead"], [group.task_id for group in await started.delivered()]) == (3, ["good"])
    for dead in await started.store.batches.dead():
        assert dead.reason == "reward 'grade' failed on sample 0: timed out after 0.3 s"
    assert status.metrics["reward"] == 2  # The failures are not counted as zeros.


async def test_a_call_that_raises_is_retried_and_one_that_cannot_pass_is_dead(scored):
    started = await scored(reward=slow(memory="100MiB"))
    await started.roll(named("flaky", "hog", "crash"))
    reasons = {dead.task_id: dead.reason.partition(": ")[2] for dead in await started.store.batches.dead()}

    assert [group.task_id for group in await started.delivered()] == ["flaky"]
    assert reasons == {"hog": "it ran out of its 100.0MiB of memory", "crash": "its process was killed by SIGKILL"}


async def test_groups_that_wait_for_a_scorer_delay_no_others_and_few_are_in_memory(scored):
    started = await scored(scorers=0, reward={"slow": slow(), "quick": "length"}, pipeline={"max_groups": 2})
    waiting = await started.run.submit(tasks(5))
    assert (await started.roll(tasks(5, reward="quick"))).outcomes["delivered"] == 5

    jobs = ScoringQueue(started.store.client)
    await eventually(lambda: jobs.queue.count >= 2)
    assert (jobs.queue.count, (await started.store.ledger()).scoring) == (2, 5)
    assert json.loads(jobs.queue.jobs[0].data)[0] == "rollstream.score"
    await started.start_service("scorer", run_scorer)
    assert (await waiting.wait(timeout=120)).outcomes["delivered"] == 5


async def test_a_dead_group_withdraws_its_other_jobs_and_its_retry_generates_nothing(scored, tmp_path):
    started = await scored(reward=slow(timeout=0.3, retries=0))
    batch = await started.run.submit(named("hang", n=64))
    await batch.wait(timeout=120)
    # Running all the jobs would take 19 s.
    await eventually(lambda: ScoringQueue(started.store.client).queue.count == 0, limit=10)
    (tmp_path / "go").touch()
    await started.kill_service("scorer-0")
    await started.store.batches.retry([dead.seq for dead in await started.store.batches.dead()])

    await eventually(lambda: ScoringQueue(started.store.client).queue.count == 64)
    assert (await started.store.client.counter("slices")) == 8  # Each slice has 8 samples.


async def test_another_worker_takes_over_a_group_that_was_being_scored(scored, fast_takeover, tmp_path):
    started = await scored()
    batch = await started.run.submit(named("hang"))
    await hung(tmp_path)
    await started.kill_service("pipeline")
    (tmp_path / "go").touch()
    await started.start_service("pipeline", run_pipeline)

    assert (await batch.wait(timeout=120)).outcomes["delivered"] == 1


async def test_a_scorer_runs_no_other_function_and_no_job_of_another_run(scored, rig, tmp_path):
    started = await scored(scorers=0)
    other = await rig(name=started.config.name + "x", dir=tmp_path / "other", reward=slow())
    await other.run.submit(tasks(1))
    queue, theirs = ScoringQueue(started.store.client).queue, ScoringQueue(other.store.client).queue
    await eventually(lambda: theirs.count == 1)
    job = queue.enqueue("os.mkdir", str(tmp_path / "made"), on_failure=Callback("mine.never"))
    await started.start_service("scorer", run_scorer)

    assert (await started.roll(tasks(1))).outcomes["delivered"] == 1
    assert job.get_status() == "failed" and "a scorer runs only" in job.latest_result().exc_string
    assert not (tmp_path / "made").exists() and theirs.count == 1
    await asyncio.to_thread(theirs.empty)


@pytest.mark.parametrize("fault", ["kill", "suspend"])
async def test_the_loss_of_a_scorer_costs_a_retry_and_no_attempt(scored, tmp_path, fault):
    started = await scored(scorers=0, reward=slow(retries=0))
    (tmp_path / "run.yaml").write_text(started.config.model_dump_json())
    scorer = in_background("scorer", tmp_path / "run.yaml", log=tmp_path / "log")
    try:
        batch = await started.run.submit(named("hang"))
        child = await hung(tmp_path)
        getattr(psutil.Process(scorer.pid), fault)()
        if fault == "kill":
            await eventually(partial(gone, child))
        (tmp_path / "go").touch()
        await started.start_service("scorer", run_scorer)
        assert (await batch.wait(timeout=120)).outcomes["delivered"] == 1
    finally:
        scorer.kill()
        scorer.wait()


async def test_scoring_goes_on_after_redis_restarts(scored, own_redis, tmp_path):
    started = await scored(redis=own_redis.url, reward=slow(retries=0))
    batch = await started.run.submit(named("hang") + tasks(3))
    child = await hung(tmp_path)
    own_redis.kill()
    (tmp_path / "go").touch()
    await eventually(partial(gone, child))
    await asyncio.to_thread(own_redis.start)

    assert (await batch.wait(timeout=120)).outcomes["delivered"] == 4


async def test_a_job_that_takes_long_to_send_is_not_taken_for_lost(scored, monkeypatch, caplog):
    send, queued, audits = ScoringQueue.send, ScoringQueue.queued, []

    def send_slowly(self, asker, requests, withdrawn):
        until(lambda: not requests or len(audits) > 2 * scorer_client._LOST_AFTER_AUDITS)
        monkeypatch.undo()
        send(self, asker, requests, withdrawn)

    monkeypatch.setattr(scorer_client, "_AUDIT_INTERVAL", 0.01)
    monkeypatch.setattr(ScoringQueue, "send", send_slowly)
    monkeypatch.setattr(ScoringQueue, "queued", lambda self: audits.append(None) or queued(self))
    started = await scored()
    assert (await started.roll(tasks(1))).outcomes["delivered"] == 1
    assert "was lost" not in caplog.text


async def test_a_group_has_only_so_many_bytes_of_jobs_under_way(scored, monkeypatch):
    monkeypatch.setattr(rewards, "_LEAST_JOB_BYTES", 0)
    score, under_way, counts = scorer_client.ScorerClient.score, [], []

    async def counting(*arguments):
        under_way.append(None)
        counts.append(len(under_way))
        try:
            return await score(*arguments)
        finally:
            under_way.pop()

    monkeypatch.setattr(scorer_client.ScorerClient, "score", counting)
    started = await scored(scheduler={"slice_size": 12})
    await started.roll([Task(id="long", prompt="?", n=12, data={"text": "x" * 100_000})])
    (group,) = await started.delivered()
    assert [experience.reward for experience in group.experiences] == [2 + sample for sample in range(12)]
    assert len(counts) == 12 and 2 <= max(counts) <= 3
