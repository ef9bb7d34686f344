"""A copy of a live run's folder is a stopped run. Nothing that is done to it reaches the original."""

import asyncio
import json
import os
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import psutil
import pytest

import rollstream as rs
from rollstream.client.connect import open_store
from rollstream.cluster import identity
from rollstream.cluster.address import Address, read_address, write_address
from rollstream.errors import InputError, UnavailableError
from rollstream.stack import folder, listening
from rollstream.stack.folder import in_use, locked
from rollstream.stack.open_run import open_run
from rollstream.stack.stack import open_stack
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.store.registry import this_process
from tests.support.command import read_jsonl, rollstream, write_jsonl
from tests.support.processes import alive
from tests.support.rig import tasks
from tests.support.staged_run import pass_stage, staged_config
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(folder, "HEARTBEAT_INTERVAL", 0.02)


def copy_of(config, path, how="-r"):
    # `cp` fails if a temporary file goes while it copies, and has copied all else by then.
    subprocess.run(["cp", how, config.dir, path], capture_output=True)
    return config.model_copy(update={"dir": path})


@pytest.mark.parametrize("how", ["-r", "-al"])
async def test_a_copy_has_its_own_redis_and_secrets_beside_the_live_original(how, make_config, tmp_path):
    config = make_config(redis="embedded")
    async with open_stack(config) as original:
        write_address(config, Address(redis=original.store.client.url, ray="here:1"))
        secrets = listening.prepare(config.dir, "127.0.0.1")
        await original.store.batches.submit("before", tasks(1))
        await Checkpoint(original.store.client, config.dir, "server").save({"url": "http://127.0.0.1:1"})
        server, copy = original.supervisor.services[0].process, copy_of(config, tmp_path / "copy", how)

        assert read_address(config).ray == "here:1" and not read_address(copy).ray
        with pytest.raises(UnavailableError, match="is not up"):
            await rs.connect_async(copy, timeout=0)
        async with open_run(copy) as viewed:
            assert viewed.stopped and (await viewed.store.ledger()).submitted == 1
        async with open_stack(copy) as second:
            await second.store.batches.submit("only-in-the-copy", tasks(2))
            assert (await second.store.ledger()).submitted == 3
            assert second.store.id == original.store.id and second.store.cluster_id != original.store.cluster_id
            assert listening.prepare(copy.dir, "127.0.0.1").password != secrets.password
            assert not await Checkpoint(second.store.client, copy.dir, "server").load()

        assert server.poll() is None and in_use(config.dir) and not original.supervisor.failure
        async with await rs.connect_async(config) as run:
            assert (await run.status())["submitted"] == 1
    assert not any(b"only-in-the-copy" in file.read_bytes() for file in config.dir.glob("redis/*/*"))


async def test_a_link_reaches_the_live_run_and_a_rename_stops_it_and_keeps_its_identity(make_config, tmp_path):
    config, errors = make_config(), []
    (tmp_path / "link").symlink_to(config.dir)
    async with locked(config.dir) as lock:
        lock.on_loss = errors.append
        write_address(config, Address(ray="here:1"))
        secrets = listening.prepare(config.dir, "127.0.0.1")
        assert read_address(config.model_copy(update={"dir": tmp_path / "link"})).ray and in_use(tmp_path / "link")
        config.dir.rename(tmp_path / "renamed")
        await eventually(lambda: errors)
        assert "was moved" in str(errors[0]) and in_use(tmp_path / "renamed")
    async with locked(tmp_path / "renamed"):
        assert listening.prepare(tmp_path / "renamed", "127.0.0.1").password == secrets.password
        assert not identity.read_stamp(tmp_path / "renamed").copy_id


async def test_redis_keeps_what_was_archived_to_the_old_path_of_a_moved_folder(rig, tmp_path):
    started = await rig()
    await started.roll(tasks(1))
    await started.history.flush(timeout=60)
    archived = await started.store.log.archived()
    started.config.dir.rename(tmp_path / "moved")
    await started.roll(tasks(1))
    await started.store.log.request_archive()

    async def has_noticed():
        assert await started.store.log.archived() == archived
        return "has been moved" in str(await started.run.status())

    await eventually(has_noticed)


@pytest.mark.parametrize("seen_as", [{"machine": "other"}, {"machine": "other", "inode": 1}, {"device": 1}])
async def test_another_machine_or_mount_tells_the_live_folder_from_its_copies(
    seen_as, make_config, tmp_path, monkeypatch
):
    config = make_config()
    async with locked(config.dir):
        stamp = config.dir / "folder.json"
        stamp.write_text(json.dumps(json.loads(stamp.read_text()) | seen_as))
        write_address(config, Address(ray="here:1"))
        monkeypatch.setattr(identity, "_HEARTBEAT_WAIT", 60)
        assert read_address(config).ray == "here:1" and in_use(config.dir)
        monkeypatch.setattr(identity, "_HEARTBEAT_WAIT", 0.05)
        for how in ("-r", "-al"):
            copy = copy_of(config, tmp_path / f"copy{how}", how)
            assert read_address(copy).ray is None and not in_use(copy.dir)


async def test_another_machine_does_not_take_a_live_folder_for_a_copy_when_heartbeats_are_late(
    make_config, monkeypatch
):
    monkeypatch.setattr(identity, "_HEARTBEAT_WAIT", 0)
    monkeypatch.setattr(folder, "HEARTBEAT_INTERVAL", 0.5)
    config = make_config()
    async with locked(config.dir):
        stamp = config.dir / "folder.json"
        stamp.write_text(json.dumps(json.loads(stamp.read_text()) | {"machine": "other", "inode": 1}))
        write_address(config, Address(ray="here:1"))
        await asyncio.to_thread(identity.detach, config.dir)
        assert read_address(config).ray == "here:1" and not identity.read_stamp(config.dir).copy_id


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a second file system")
async def test_a_copy_on_another_disk_is_taken_without_waiting_out_the_owner(make_config, monkeypatch):
    monkeypatch.setattr(identity, "_HEARTBEAT_WAIT", 0.05)
    monkeypatch.setattr(folder, "HEARTBEAT_TIMEOUT", 10_000)
    config = make_config()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as disk:
        async with locked(config.dir) as lock, asyncio.timeout(60), locked(copy_of(config, Path(disk, "copy")).dir):
            assert identity.read_stamp(Path(disk, "copy")).copy_id and not lock.lost


async def test_a_copy_may_not_use_the_originals_external_redis_until_the_original_is_gone(make_config, tmp_path):
    config = make_config()
    store = await open_store(config.redis, config.name, 10, config, owns_folder=True)
    await store.batches.submit("a", tasks(1))
    copy = copy_of(config, tmp_path / "copy")

    async def enter(context):
        async with context:
            pass

    attempts = [
        lambda: rs.connect_async(copy),
        lambda: enter(open_run(copy)),
        lambda: enter(open_run(copy, write=True)),
        lambda: open_store(copy.redis, copy.name, 10, copy),
        lambda: enter(open_stack(copy)),
        lambda: rs.connect_async(copy),  # By now the copy has a stamp of its own.
    ]
    for attempt in attempts:
        with pytest.raises(InputError, match=rf"is a copy, .* belongs to {config.dir}, which is still there"):
            await attempt()
    await enter(open_stack(config))

    # From another machine the original cannot be seen, but its heartbeats can.
    shutil.rmtree(config.dir)
    await store.registry.heartbeat([this_process("scheduler")])
    with pytest.raises(InputError, match="still running"):
        await enter(open_stack(copy))
    await store.registry.forget_processes()
    await enter(open_stack(copy))
    async with await rs.connect_async(copy) as run:
        assert (await run.status())["submitted"] == 1
    await store.close()


@pytest.mark.system
async def test_a_copy_whose_files_are_from_different_moments_delivers_every_task_once(rig, make_config, tmp_path):
    path = write_jsonl(tmp_path / "tasks.jsonl", [{"prompt": f"question {i}"} for i in range(16)])

    async def feed(stack, limit):
        source = {"path": str(path), "limit": limit, "batch_size": 2}
        started = await rig(redis=stack.store.client.url, dir=stack.config.dir, tasks=source)
        await started.services["feeder"]
        delivered = sorted(int(group.task.id) for group in await started.delivered())
        await started.stop()
        started.services.clear()
        return delivered

    config = make_config(redis="embedded", tasks={"path": str(path), "batch_size": 2})
    async with open_stack(config) as original:
        await feed(original, 4)
        early = copy_of(config, tmp_path / "early").dir
        await feed(original, 8)
        await feed(original, 12)
        for case, older in enumerate(
            ["redis", "archive", "archive journal", "explorer_meta.json", "a gap", "no manifest"]
        ):
            copy = copy_of(config, tmp_path / f"copy{case}")
            if older == "a gap":
                sorted(copy.dir.glob("archive/*.seg"))[-2].unlink()
            elif older == "no manifest":
                next(copy.dir.glob("redis/*/*.manifest")).unlink()
            else:
                for name in older.split():
                    subprocess.run(["rm", "-r", copy.dir / name], check=True)
                    subprocess.run(["cp", "-r", early / name, copy.dir], check=True)
            async with open_run(copy) as viewed:
                assert not await viewed.store.control.fatal_error.get(), older
            async with open_stack(copy) as resumed:
                assert await feed(resumed, 16) == list(range(16)), older
            assert not identity.is_torn(copy.dir)


@pytest.mark.system
def test_a_copy_and_its_live_original_both_deliver_every_task_once_on_one_ray_cluster(tmp_path, launch, ray_address):
    (tmp_path / "original").mkdir()
    config, copy = staged_config(tmp_path / "original", stages=2, ray=ray_address), tmp_path / "copy/run.yaml"
    command = launch("run", config)
    before = [psutil.Process(process["pid"]) for process in pass_stage(config, 0)["processes"]]
    subprocess.run(["cp", "-al", config.parent, copy.parent], capture_output=True)

    assert json.loads(rollstream("status", copy, "--json").stdout)["processes"] == []
    (copy.parent / "stage1").touch()
    assert "16 delivered" in rollstream("run", copy).stdout
    with rs.connect(config) as run:
        assert run.status()["outcomes"]["delivered"] == 8 and alive(before) == before
    (config.parent / "stage1").touch()
    assert command.wait(300) == 0
    for path in (config, copy):
        rollstream("export", path, path.with_name("out.jsonl"))
        found = Counter((row["task_id"], row["sample"]) for row in read_jsonl(path.with_name("out.jsonl")))
        assert found == {(f"q{i}", sample): 1 for i in range(16) for sample in (0, 1)}
