"""A fresh start sets the old run aside, whole, and nothing of it reaches the new one."""

import asyncio
import json
import os
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

import rollstream as rs
from rollstream.client.connect import open_store
from rollstream.config import load_config
from rollstream.errors import FencedError, InputError
from rollstream.stack.fresh import external_redis
from rollstream.stack.fresh.set_aside import set_aside
from rollstream.stack.fresh.settings import check_nothing_hidden
from rollstream.stack.open_run import open_run
from rollstream.stack.stack import open_stack, running
from rollstream.store.log.archive import Archive
from rollstream.store.registry import Process
from tests.compat.stored import RELEASES, copy_run, expected
from tests.support.command import read_jsonl, rollstream, write_config, write_jsonl
from tests.support.rig import tasks
from tests.support.stored_run import StoredRun
from tests.support.waiting import until

ROWS = [f"t{row}" for row in range(4)]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = StoredRun.new(tmp_path_factory.mktemp("finished"), 4, tasks={"path": "tasks.jsonl", "n": 2})
    asyncio.run(run.finish())
    return run


@pytest.fixture
def old(finished, tmp_path):
    """A finished run of four tasks, in a project that has been copied since."""
    return finished.copy(tmp_path / "project")


def names(folder):
    return {path.name for path in folder.iterdir() if not path.name.startswith(".lock")}


async def test_the_old_run_opens_and_resumes_under_its_own_settings_and_the_new_one_starts_empty(tmp_path, caplog):
    old = StoredRun.new(tmp_path, 4, tasks={"path": "tasks.jsonl", "n": 2})
    await old.finish()
    caplog.clear()
    (old.dir / "trainer.pt").write_text("weights")
    archived = {path: digest for path, digest in old.contents().items() if path.suffix == ".seg"}
    write_config(old.folder, dir="run", name="renamed", seed=7, tasks={"path": "tasks.jsonl", "n": 3})
    new = StoredRun(old.folder)

    earlier = StoredRun(await set_aside(new.config))
    command = f"rollstream status {old.dir}/earlier/1/run.yaml"
    assert caplog.messages == [f"The old run 'run' is now in {old.dir}/earlier/1. To open it: {command}"]
    assert names(old.dir) == {"earlier", "folder.json"}
    assert archived.items() <= earlier.contents().items() and (earlier.dir / "trainer.pt").exists()
    assert (await earlier.exported())[0] == ROWS
    assert (await earlier.finish("tasks.epochs=2")).samples["delivered"] == 16
    assert (await new.finish()).samples["delivered"] == 12

    assert await set_aside(new.config) == old.dir / "earlier/2"
    assert await set_aside(new.config) is None
    assert names(old.dir / "earlier") == {"1", "2"}


async def test_in_a_project_s_own_folder_only_the_run_s_files_move(old, caplog):
    for path in old.dir.iterdir():
        path.rename(old.folder / path.name)
    old.dir.rmdir()
    own = ["train.py", "logs/mine.log", "weights/base/model.bin", "evals/test.jsonl", "raw/dump.jsonl"]
    for name in [*own, "logs/scheduler.log", "weights/step-1-ab/model.bin"]:
        (old.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (old.folder / name).touch()
    (link := old.folder.with_name("link")).symlink_to(old.folder)

    target = await set_aside(load_config(old.path, [f"dir={link}"]))
    left = {str(path.relative_to(old.folder)) for path in old.folder.rglob("[!.]*") if path.is_file()}
    assert {name for name in left if not name.startswith("earlier")} == {*own, "run.yaml", "tasks.jsonl", "folder.json"}
    assert (target / "weights/step-1-ab/model.bin").exists() and (target / "logs/scheduler.log").exists()
    assert link.is_symlink() and "any trainer's checkpoint among them, stay in" in caplog.text
    assert (await StoredRun(target).exported())[0] == ROWS


async def test_inputs_and_other_runs_stay_and_so_does_all_else_where_the_folder_is_older_than_the_run(old):
    shutil.copy(old.folder / "tasks.jsonl", old.dir / "more-1.jsonl")
    for name in ("final/config.json", "other/folder.json", "checkpoints/5/model.pt"):
        (old.dir / name).parent.mkdir(parents=True)
        (old.dir / name).touch()
    shared = old.copy(old.folder.with_name("shared"))
    await set_aside(load_config(old.path, ["tasks.path=run/more-*.jsonl", "engine.model=run/final"]))
    assert names(old.dir) == {"earlier", "folder.json", "more-1.jsonl", "final", "other"}

    os.utime(shared.dir / "more-1.jsonl", (0, 0))
    await set_aside(shared.config)
    assert names(shared.dir) == {"earlier", "folder.json", "more-1.jsonl", "final", "other", "checkpoints"}


async def test_nothing_moves_for_a_bad_config_or_a_run_that_is_up(old):
    (old.folder / "bad.jsonl").write_text("{")
    (old.dir / "weights/step-3-ab").mkdir(parents=True)
    for override, message in [
        ("tasks.path=bad.jsonl", r"bad\.jsonl"),
        ("reward=gone.py:reward", r"gone\.py"),
        ("reward=math", "no task of .* can be graded"),
        ("engine.model=run/weights/step-3-ab", "is one of the old run's files"),
    ]:
        with pytest.raises(InputError, match=message):
            async with running(load_config(old.path, [override]), fresh=True):
                pass
    async with open_stack(old.config):
        with pytest.raises(InputError, match="is in use by a run that is up"):
            await set_aside(old.config)
    assert "earlier" not in names(old.dir) and (await old.exported())[0] == ROWS


async def test_a_move_that_is_cut_short_anywhere_opens_for_nothing_and_is_finished_later(old, monkeypatch):
    rename, cuts = Path.rename, 0

    def one_rename_each_time(path, target):
        monkeypatch.setattr(Path, "rename", lambda *_: sys.exit("killed"))
        return rename(path, target)

    while not (old.dir / "earlier/1").exists():
        monkeypatch.setattr(Path, "rename", one_rename_each_time)
        try:
            await set_aside(old.config)
        except SystemExit:
            cuts += 1
            with pytest.raises(InputError, match="is being set aside"):
                await old.exported()
            with pytest.raises(InputError, match="is being set aside"):
                await open_store("unix:///nowhere", "run", 1, old.config, owns_folder=True)
    monkeypatch.undo()
    assert cuts > 4 and names(old.dir) == {"earlier", "folder.json"} and names(old.dir / "earlier") == {"1"}
    earlier = StoredRun(old.dir / "earlier/1")
    assert (await earlier.exported())[0] == ROWS and earlier.config.tasks[0].path == str(old.folder / "tasks.jsonl")


@pytest.fixture
async def external(rig):
    """A stopped run in an external Redis, with groups that are in no file and tasks that wait for the trainer."""
    started = await rig(training={"groups_per_step": 2, "max_staleness": 0}, pipeline={"archive_every": 600})
    await started.run.submit(tasks(4, n=2, data={"large": "x" * 600_000}), "old")
    await anext(started.run.reader().steps())
    await started.stop()
    started.services.clear()
    await started.store.registry.forget_processes()
    assert not Archive(started.config.dir).starts()
    return started


@pytest.mark.parametrize("killed", [False, True])
async def test_the_keys_in_an_external_redis_go_with_the_old_run(external, rig, monkeypatch, killed):
    config, store = external.config, external.store
    if killed:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(external_redis, "delete_keys", lambda _: 1 / 0)
            await set_aside(config)
    await external.run.submit(tasks(1), "late")
    ledger = await store.ledger()

    earlier = StoredRun(await set_aside(config))
    assert await store.client.keys() == [] and earlier.config.redis == "embedded"
    async with open_run(earlier.config) as opened:
        assert replace(await opened.store.ledger(), now=ledger.now, leading=ledger.leading) == ledger
    async with earlier.up("scheduler.leader_ttl=0.5") as resumed:
        await resumed.run.end_of_data()
        trained = []
        async for step in resumed.run.reader().steps(60):
            trained += [(group.batch_id, group.task_id) for group in step.groups]
            await resumed.run.publish_weights(None, step=step.number)
            await step.ack()
    assert sorted(trained) == [("late", "q0"), *(("old", f"q{index}") for index in range(4))]

    new = await rig()
    for write in (
        external.run.submit(tasks(1)),
        external.run.end_of_data(),
        external.run.publish_weights(None, step=1),
    ):
        await new.roll(tasks(1), batch_id="new")
        with pytest.raises(FencedError, match="has been started over"):
            await write
    ledger = await new.store.ledger()
    assert (ledger.submitted, ledger.version, ledger.ended) == (1, 0, False)
    await store.close()


async def test_the_keys_of_a_run_that_is_up_or_is_another_folder_s_are_refused(external, make_config, tmp_path):
    config, store = external.config, external.store
    with pytest.raises(InputError, match=f"has another run named .* whose folder was {config.dir}"):
        await set_aside(make_config(dir=tmp_path / "elsewhere"))
    with pytest.raises(InputError, match="is a copy"):
        await set_aside(make_config(dir=shutil.copytree(config.dir, tmp_path / "copy")))

    async def elsewhere():
        while True:
            await store.registry.heartbeat([Process("scheduler", "scheduler@node-2", "node-2", 1)])

    heartbeats = asyncio.create_task(elsewhere())
    with pytest.raises(InputError, match=r"is up \(scheduler@node-2\)"):
        await set_aside(config)
    heartbeats.cancel()
    await asyncio.wait([heartbeats])
    await store.registry.forget_processes()

    shutil.rmtree(config.dir)
    async with open_run(load_config(await set_aside(config) / "run.yaml")) as opened:
        assert (await opened.store.ledger()).submitted == 4
    await store.close()


async def test_secrets_are_not_written_and_a_resume_asks_for_them(tmp_path):
    shape = {"use": "shape", "args": {"key": "response_tokens"}}
    settings = {"cluster": {"env": ["HOME", "KEY=hush"]}, "pipeline": {"operators": [shape]}}
    settings["sampling"] = {"stop": "***"}
    config = load_config(write_config(tmp_path, engine={"kind": "sim", "args": {"api_key": "hush"}}, **settings))
    async with open_stack(config):
        pass
    path = await set_aside(config) / "run.yaml"
    assert "hush" not in path.read_text()
    with pytest.raises(InputError, match=r"the value of cluster\.env\.1, engine\.args\.api_key: give each again"):
        check_nothing_hidden(load_config(path))
    check_nothing_hidden(given := load_config(path, ["cluster.env.1=KEY=hush", "engine.args.api_key=hush"]))
    assert (given.cluster, given.pipeline) == (config.cluster, config.pipeline)


@pytest.mark.parametrize("scenario", ["finished", "training"])
async def test_a_run_of_the_first_release_is_set_aside_whole(tmp_path, scenario):
    config = load_config(copy_run(source := RELEASES[0] / scenario, tmp_path))
    async with open_run(load_config(await set_aside(config) / "run.yaml")) as opened:
        assert (await opened.store.ledger()).outcomes == expected(source, "status.json")["outcomes"]


@pytest.mark.system
def test_the_command_starts_over_and_every_command_opens_the_old_run(tmp_path, ray_address):
    write_jsonl(tmp_path / "my tasks.jsonl", [{"prompt": f"question {row}"} for row in range(4)])
    settings = {"dir": "my run", "ray": ray_address, "tasks": {"path": "my tasks.jsonl"}}
    path = write_config(tmp_path, **settings, eval={"tasks": "my tasks.jsonl", "at_start": True, "at_end": False})
    assert "old run" not in rollstream("run", path, "--fresh").stderr
    write_config(tmp_path, **settings)
    assert "nothing to run" in rollstream("run", path, "tasks=[]", "--fresh", expect=2).stderr

    refusal = rollstream("run", path, "tasks.n=3", expect=2).stderr
    said = rollstream(*shlex.split(refusal.splitlines()[-1])[1:]).stderr
    _, _, earlier = shlex.split(re.search("To open it: (.*)", said)[1])
    for config, samples in ((earlier, 4), (path, 12)):
        rollstream("export", config, tmp_path / "out.jsonl")
        assert len(read_jsonl(tmp_path / "out.jsonl")) == samples
    assert len(rollstream("eval", earlier, "--past", "--json").stdout.splitlines()) == 1
    assert "It resumes: 8 of its 8 tasks have ended" in rollstream("run", earlier, "tasks.epochs=2").stderr
    assert json.loads(rollstream("status", earlier, "--json").stdout)["outcomes"]["delivered"] == 8

    # The feeder finds this one, in a process of its own.
    write_jsonl(tmp_path / "my tasks.jsonl", [{"prompt": f"another {row}"} for row in range(4)])
    refusal = rollstream("run", path, "tasks.n=3", expect=2).stderr
    fork, fresh = re.findall(r"(?m)^  rollstream (.*)", refusal)
    assert shlex.split(fresh) == ["run", str(path), "tasks.n=3", "--fresh"]
    rollstream(*shlex.split(fork))


@pytest.mark.system
def test_a_killed_run_leaves_no_actor_on_a_shared_cluster(tmp_path, ray_address, redis_url, launch):
    path = write_config(tmp_path, name="killed", redis=redis_url, ray=ray_address, training={"groups_per_step": 2})
    command = launch("up", path)
    with rs.connect(path, timeout=120) as run:
        run.submit(tasks(2)).wait(120)
        until(lambda: {"runner", "engine"} <= {p["role"] for p in run.status()["processes"] if p["pid"]})
        actors = [psutil.Process(p["pid"]) for p in run.status()["processes"] if p["role"] in ("runner", "engine")]
    assert "is up" in rollstream("up", path, "--fresh", expect=2).stderr
    command.send_signal(signal.SIGKILL)
    command.wait()
    assert all(actor.is_running() for actor in actors)

    with rs.start(path, fresh=True) as run:
        assert run.status()["submitted"] == 0
        assert not any(actor.is_running() and actor.status() != psutil.STATUS_ZOMBIE for actor in actors)
    earlier = run.config.dir / "earlier/1/run.yaml"
    assert json.loads(rollstream("status", earlier, "--json").stdout)["outcomes"]["delivered"] == 2
