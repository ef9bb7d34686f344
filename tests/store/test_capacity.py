"""A full disk, or a Redis out of memory, pauses the run with a message and loses nothing."""

import resource
import subprocess
import sys
from pathlib import Path

import pytest

from rollstream.client.connect import connect_async
from rollstream.errors import StoreFullError
from rollstream.producers.feeder import run_feeder
from rollstream.wire import Task
from tests.support.command import write_jsonl
from tests.support.rig import Rig, tasks
from tests.support.waiting import eventually


async def is_full(started):
    return (await started.store.ledger()).full


@pytest.mark.slow
async def test_out_of_memory_the_feeder_waits_and_every_task_arrives(rig, own_redis, tmp_path):
    rows = [{"prompt": f"question {i}", "filler": "x" * 50_000} for i in range(80)]
    path = write_jsonl(tmp_path / "tasks.jsonl", rows)
    with own_redis.client() as client:
        client.config_set("appendfsync", "no")
        client.config_set("maxmemory", client.info("memory")["used_memory"] + (2 << 20))
    started = await rig(
        redis=own_redis.url, tasks={"path": str(path), "batch_size": 4}, training={"groups_per_step": 8}
    )

    # No one reads, so the groups fill Redis.
    await eventually(lambda: is_full(started))
    with own_redis.client() as client:
        # Memory use hovers about the limit, so the limit is lowered far below it for these checks.
        limit = client.config_get("maxmemory")["maxmemory"]
        client.config_set("maxmemory", 1 << 20)
        await eventually(lambda: is_full(started))
        assert "Redis is out of memory" in (await started.run.status())["waiting_for"]
        async with connect_async(started.config) as run:
            with pytest.raises(StoreFullError, match="out of memory"):
                await run.submit([Task(prompt="?")])
        assert (await started.store.ledger()).submitted < len(rows)
        client.config_set("maxmemory", limit)

    read = []
    async for step in started.run.reader().steps(timeout=120):
        read += [int(group.task_id) for group in step.groups]
        await step.ack()
    assert sorted(read) == list(range(len(rows)))
    await started.stop()
    started.services.clear()


@pytest.mark.slow
async def test_redis_counts_as_full_while_it_refuses_a_batch_that_does_not_fit(rig, own_redis):
    started = await rig(redis=own_redis.url, training={"groups_per_step": 1})
    await started.roll(tasks(1))
    with own_redis.client() as client:
        client.config_set("maxmemory", client.info("memory")["used_memory"] + (8 << 20))

    # The batch takes Redis past its limit only while Redis is reading it.
    async with connect_async(started.config) as run:
        with pytest.raises(StoreFullError):
            await run.submit([Task(prompt="?", data={"filler": "x" * (1 << 20)}) for _ in range(10)])
    assert "Redis is out of memory" in await eventually(lambda: is_full(started))

    async def has_room():
        return not await is_full(started)

    await eventually(has_room)


@pytest.mark.slow
async def test_an_archive_that_cannot_be_written_pauses_admission_until_it_can(rig):
    started = await rig(sampling={"max_tokens": 4000}, training={"groups_per_step": 4, "max_staleness": 0})
    batch = await started.run.submit(tasks(8, n=8))
    step = await anext(started.run.reader().steps())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        await started.store.log.request_archive()
        await eventually(lambda: is_full(started))
        await started.store.weights.publish(1)

        async def has_the_weights():
            return (await started.store.ledger()).weights_step == 1

        await eventually(has_the_weights)
        status = await started.run.status()
        assert "archive: File too large" in status["waiting_for"]
        assert (status["queued"], status["archived"]) == (4, 0)
        async with connect_async(started.config) as run:
            with pytest.raises(StoreFullError, match="File too large, so the run takes no new tasks"):
                await run.submit(tasks(1))
            await run.submit(tasks(8, n=8), batch.id)  # A repeat is still confirmed.
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert (await batch.wait(120)).outcomes["delivered"] == 8
    await started.history.flush(120)
    assert {group.task_id for group in step.groups} < {group.task_id for group in await started.delivered()}
    assert not list((started.config.dir / "archive").glob(".*"))


@pytest.fixture
def small_disk(tmp_path):
    """A tmpfs of 4 MiB, mounted in a namespace of its own and reached through the process that holds that."""
    script = 'mount -t tmpfs -o size=4m none "$0" && echo mounted && read _'
    (tmp_path / "disk").mkdir()
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, tmp_path / "disk"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user may not mount a tmpfs")
        yield f"/proc/{holder.pid}/root{tmp_path}/disk"


async def test_a_nearly_full_disk_pauses_the_run_until_space_is_freed(make_config, small_disk, tmp_path):
    ballast = Path(small_disk, "ballast")
    ballast.write_bytes(bytes(3_900_000))
    path = write_jsonl(tmp_path / "tasks.jsonl", [{"prompt": f"question {i}"} for i in range(20)])
    # `dir` bypasses the config's own path resolution, which would follow the link out of the namespace.
    started = await Rig(make_config().model_copy(update={"dir": Path(small_disk, "run")})).start()
    try:
        await eventually(lambda: is_full(started))
        assert "/run is full (less than 0.4 MiB free)" in (await started.run.status())["waiting_for"]
        started.config.tasks = make_config(tasks=str(path)).tasks
        await started.start_service("feeder", run_feeder)
        await eventually(lambda: (started.config.dir / "explorer_meta.json").exists())
        assert (await started.store.ledger()).submitted == 0

        ballast.unlink()
        await started.services["feeder"]
        assert sorted(int(group.task_id) for group in await started.delivered()) == list(range(20))
    finally:
        await started.stop()
