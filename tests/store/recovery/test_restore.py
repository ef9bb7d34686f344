"""Redis is wiped, or goes back in time, and the run goes on from its folder."""

import asyncio
import shutil

import msgspec
import pytest

from rollstream.client.connect import open_store
from rollstream.errors import FencedError, FormatError, InputError
from rollstream.pipeline.archiver import Archiver
from rollstream.store import Store
from rollstream.store.log.archive import Archive
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.store.recovery.restore import restore_if_needed
from rollstream.wire import Task
from tests.support.command import write_jsonl
from tests.support.rig import tasks
from tests.support.waiting import eventually

# Tasks whose ids are listed in the file `slow` wait, and those in `broken` raise. Each start is noted.
WORKFLOW = """
import asyncio, pathlib
here = pathlib.Path(__file__).parent
def listed(name, task):
    return (here / name).exists() and task.id in (here / name).read_text().split()
async def flow(task, ctx):
    with (here / "starts").open("a") as file:
        print(task.id, file=file)
    while listed("slow", task):
        await asyncio.sleep(0.01)
    if listed("broken", task):
        raise ValueError("broken")
    chat = ctx.chat(task.messages)
    await chat.generate()
    return chat.experience(reward=len(task.id), metrics={"size": len(task.id)})
"""


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "flow.py").write_text(WORKFLOW)
    return {"workflow": "flow.py:flow", "scheduler": {"retries": 0, "leader_ttl": 0.5}}


async def wipe(store):
    await store.client.call("DEL", *await store.client.keys())


async def stop(started):
    await started.stop()
    started.services.clear()


async def reach(store, **counts):
    async def reached():
        return counts.items() <= (await store.ledger()).outcomes.items()

    await eventually(reached)


async def snapshot(store, *batches):
    """Return all the state that a restore must bring back as it was."""
    ledger = msgspec.structs.asdict(await store.ledger())
    transient = ("now", "leading", "bytes", "limit", "weights_step", "restored")
    records = [await store.batches.get(batch) for batch in batches]
    versions = await store.weights.versions(range(1, 4))
    return {k: v for k, v in ledger.items() if k not in transient}, records, await store.batches.dead(), versions


@pytest.mark.parametrize("groups_per_step", [4, None])
async def test_a_wiped_run_comes_back_with_the_same_ledger_and_steps(rig, settings, tmp_path, groups_per_step):
    (tmp_path / "broken").write_text("q3")
    settings["training"] = {"groups_per_step": groups_per_step}
    first = await rig(**settings)
    await first.roll(tasks(11, n=2), batch_id="a")
    await first.store.weights.publish(1)
    await first.roll(tasks(2), batch_id="test", kind="eval")

    async def loaded():
        return not (await first.store.weights.view()).loading

    await eventually(loaded)
    await first.history.flush(60)
    before, run_id = await snapshot(first.store, "a", "test"), first.store.id
    step = await anext(first.run.reader().steps())
    await stop(first)
    await wipe(first.store)

    store = await open_store(first.config.redis, first.config.name, 10, first.config, owns_folder=True)
    assert await snapshot(store, "a", "test") == before and store.id == run_id
    await store.close()

    (tmp_path / "broken").unlink()
    second = await rig(**settings)
    assert await second.store.batches.retry([dead.seq for dead in before[2]]) == 1
    await second.run.batch("a").wait(60)
    await second.roll([Task(id="new", prompt="?")])
    await second.run.end_of_data()
    steps = [[group.task_id for group in step.groups] async for step in second.run.reader().steps()]
    assert steps[0] == [group.task_id for group in step.groups]
    assert sorted(task for step in steps for task in step) == sorted(["new", *(f"q{i}" for i in range(11))])
    assert [len(step) for step in steps] == ([4, 4, 4] if groups_per_step else [10, 2])


async def test_a_producer_is_told_to_submit_again_and_only_the_unfinished_tasks_run(rig, settings, tmp_path):
    (tmp_path / "slow").write_text("q1 q4")
    started = await rig(**settings)
    batch, reader = await started.run.submit(tasks(6), "a"), started.run.reader().groups()
    await reach(started.store, delivered=4)
    await anext(reader)
    await started.history.flush(60)
    await wipe(started.store)

    run_status = await started.run.status()  # Waits for the restore.
    assert (run_status["submitted"], run_status["pending"], run_status["lost"]) == (4, 0, 2)
    assert run_status["waiting_for"].startswith("the run has lost 2 tasks: submit the same batches again")
    assert run_status["state"] == "stalled"
    with pytest.raises(InputError, match="lost 2 tasks of batch 'a': submit it again"):
        await batch.wait(60)
    with pytest.raises(FencedError, match="restored from the archive"):
        [group async for group in reader]
    with pytest.raises(InputError, match="other content"):
        await started.run.submit(tasks(5), "a")

    (tmp_path / "slow").unlink()
    status = await started.roll(tasks(6), batch_id="a")
    assert (status.outcomes["delivered"], status.closed, (await started.store.ledger()).lost) == (6, "complete", 0)
    assert sorted(group.task_id for group in await started.delivered()) == [f"q{i}" for i in range(6)]
    assert [(tmp_path / "starts").read_text().split().count(f"q{i}") for i in (0, 2, 3, 5)] == [1, 1, 1, 1]


async def test_a_dead_task_that_was_being_retried_is_queued_again(rig, settings, tmp_path):
    (tmp_path / "broken").write_text("q0")
    started = await rig(**settings)
    await started.roll(tasks(1, n=3), batch_id="a")
    (tmp_path / "broken").rename(tmp_path / "slow")
    await started.store.batches.retry([1])
    await started.history.flush(60)
    await wipe(started.store)
    assert (await started.store.ledger()).pending == 1

    (tmp_path / "slow").unlink()
    assert (await started.run.batch("a").wait(60)).outcomes["delivered"] == 1
    assert len((await started.delivered())[0].experiences) == 3


@pytest.mark.parametrize("fault", ["wiped while stopped", "wiped while running", "rolled back"])
async def test_no_task_of_the_files_is_skipped_or_repeated(rig, settings, own_redis, tmp_path, fault):
    write_jsonl(tmp_path / "tasks.jsonl", [{"prompt": f"question {i}"} for i in range(40)])
    (tmp_path / "slow").write_text(" ".join(map(str, range(10, 40))))
    settings |= {"redis": own_redis.url, "tasks": {"path": str(tmp_path / "tasks.jsonl"), "batch_size": 4}}
    started = await rig(**settings, runners={"slots": 32}, pipeline={"archive_every": 3600})
    await reach(started.store, delivered=10)
    shutil.copytree(own_redis.folder / "data", tmp_path / "backup")
    (tmp_path / "slow").write_text("13 22 23 39")
    await reach(started.store, delivered=36)
    await started.history.flush(60)
    archived = [group.task_id for group in await started.delivered()]
    (tmp_path / "slow").write_text("13 39")
    await reach(started.store, delivered=38)  # Two that only Redis knows of.

    if fault == "wiped while stopped":
        await stop(started)
    own_redis.kill()
    shutil.rmtree(own_redis.folder / "data")
    shutil.copytree(tmp_path / "backup", own_redis.folder / "data") if fault == "rolled back" else None
    (own_redis.folder / "data").mkdir(exist_ok=True)
    (tmp_path / "slow").unlink()
    await asyncio.to_thread(own_redis.start)
    if fault == "wiped while stopped":
        await (await open_store(own_redis.url, started.config.name, 10, started.config)).close()
        started = await rig(**settings)

    async def done():
        ledger = await started.store.ledger()
        return ledger.restored and ledger.ended and not ledger.pending

    await eventually(done)
    delivered = [group.task_id for group in await started.delivered()]
    assert delivered[:36] == archived and sorted(delivered, key=int) == [str(i) for i in range(40)]
    await stop(started)


async def test_processes_share_a_restore_and_one_that_dies_halfway_does_no_harm(rig, settings, monkeypatch):
    started = await rig(**settings)
    for name in "abc":
        await started.roll(tasks(3), batch_id=name)
        await started.history.flush(60)
    config, before = started.config, await snapshot(started.store, *"abc")
    await stop(started)
    await wipe(started.store)

    stores = [Store(config.redis, config.name) for _ in range(4)]
    run = stores[0].client.run

    async def die_halfway(name, args, *rest, **more):
        if args.get("after"):
            raise KeyboardInterrupt
        return await run(name, args, *rest, **more)

    monkeypatch.setattr(stores[0].client, "run", die_halfway)
    with pytest.raises(KeyboardInterrupt):
        await restore_if_needed(stores[0], config, Archive(config.dir))
    await asyncio.gather(*(restore_if_needed(store, config, Archive(config.dir)) for store in stores[1:]))
    assert await snapshot(stores[1], *"abc") == before
    for store in stores:
        await store.close()


async def test_a_half_written_checkpoint_is_mended_from_redis_or_refused_by_name(rig, settings):
    started = await rig(**settings)
    await started.roll(tasks(2))
    config, state = started.config, {"latest_iteration": 7, "sample_strategy_state": {}}
    await Checkpoint(started.store.client, config.dir, "trainer").save(state)
    await started.history.flush(60)
    await stop(started)
    whole = {path: path.read_bytes() for path in (config.dir / "trainer_meta.json", config.dir / "config.json")}

    for path, data in whole.items():
        path.write_bytes(data[:20])
    await (await open_store(config.redis, config.name, 10, config, owns_folder=True)).close()
    assert {path: path.read_bytes() for path in whole} == whole

    await wipe(started.store)
    for path, data in whole.items():
        path.write_bytes(data[:20])
        with pytest.raises(FormatError, match=f"{path.name} is damaged"):
            await open_store(config.redis, config.name, 10, config, owns_folder=True)
        assert await started.store.client.keys() == []
        path.write_bytes(data)
    await started.store.close()


async def test_an_archive_with_a_file_missing_is_refused_by_name(rig, settings):
    started = await rig(**settings)
    for _ in range(2):
        await started.roll(tasks(1))
        await started.history.flush(60)
    await stop(started)
    await wipe(started.store)
    await started.store.close()
    first = min((started.config.dir / "archive").iterdir())
    first.unlink()
    with pytest.raises(FormatError, match=f"lacks the file .*{first.name}"):
        await open_store(started.config.redis, started.config.name, 10, started.config)


async def test_a_file_that_redis_has_not_been_told_of_is_no_rollback(make_config, monkeypatch):
    config = make_config()
    store = await open_store(config.redis, config.name, 10, config, owns_folder=True)
    await store.batches.submit("a", tasks(3))
    with monkeypatch.context() as patch:
        patch.setattr(store.log, "mark_archived", lambda *_: asyncio.sleep(0))  # As if it died just there.
        await Archiver(config, store).write_one()

    assert not await restore_if_needed(store, config, Archive(config.dir))
    await Archiver(config, store).write_one()
    ledger = await store.ledger()
    assert (ledger.pending, ledger.archived, len(list(Archive(config.dir).segments()))) == (3, 1, 1)
    await store.close()


async def test_after_a_restore_the_engines_serve_the_last_weights_and_a_trainer_goes_on(rig, settings):
    started = await rig(**settings, training={"groups_per_step": 2, "max_staleness": 0})
    await started.run.submit(tasks(6), "a")
    reader, seen = started.run.reader(), []
    steps = reader.steps(timeout=60)
    seen += (await anext(steps)).groups
    await started.store.weights.publish(1)
    seen += (await anext(steps)).groups
    await started.store.weights.publish(2)
    state = await reader.state_dict()
    await wipe(started.store)

    await started.run.submit(tasks(6), "a")
    await started.run.end_of_data()
    reader = started.run.reader()
    await reader.load_state_dict(state)
    (last,) = [step async for step in reader.steps(timeout=60)]
    assert last.number == 3 and {int(v) for e in last.experiences for v in e.versions} == {2}
    assert sorted(group.task_id for group in seen + last.groups) == [f"q{i}" for i in range(6)]


async def test_a_trainer_is_stopped_when_a_failover_loses_a_step_that_it_has_had(rig, own_redis, tmp_path):
    started = await rig(redis=own_redis.url, training={"groups_per_step": 2}, pipeline={"archive_every": 3600})
    reader = started.run.reader()
    steps = reader.steps(timeout=60)
    await started.roll(tasks(2), batch_id="a")
    await anext(steps)
    state = await reader.state_dict()
    shutil.copytree(own_redis.folder / "data", tmp_path / "replica")
    await started.roll(tasks(2), batch_id="b")
    await anext(steps)

    own_redis.kill()
    shutil.rmtree(own_redis.folder / "data")
    shutil.copytree(tmp_path / "replica", own_redis.folder / "data")
    await asyncio.to_thread(own_redis.start)
    await started.roll(tasks(4), batch_id="c")
    with pytest.raises(FencedError, match="gone back in time and lost step 2"):
        await anext(steps)
    await reader.load_state_dict(state)
    step = await anext(reader.steps(timeout=60))
    assert (step.number, {group.batch_id for group in step.groups}) == (2, {"c"})
    await stop(started)
