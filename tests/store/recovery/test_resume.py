"""What a resumed run accepts of its config, its folder and its Redis."""

import json
import os
import re
import shlex
import shutil

import pytest

from rollstream.client.connect import open_store
from rollstream.config import load_config
from rollstream.errors import InputError
from rollstream.store.keys import Key
from rollstream.store.log.archive import Archive
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.store.recovery.model_folders import fingerprints
from tests.support.command import rollstream, write_config, write_jsonl
from tests.support.rig import tasks
from tests.support.waiting import eventually


async def resume(config, owns_folder=True):
    await (await open_store(config.redis, config.name, 10, config, owns_folder=owns_folder)).close()


@pytest.fixture
async def finished(rig, tmp_path):
    """A stopped run that has archived all of its file, and the settings that it had."""
    path = write_jsonl(tmp_path / "tasks.jsonl", [{"prompt": f"question {i}"} for i in range(4)])
    settings = {"tasks": {"path": str(path), "n": 2}, "engine": {"model": "small"}}
    started = await rig(**settings)
    await started.services["feeder"]
    await started.stop()
    started.services.clear()
    return started, settings


@pytest.mark.parametrize("wiped", [False, True])
async def test_a_change_of_meaning_is_refused_with_each_difference(finished, make_config, wiped):
    started, settings = finished
    if wiped:
        await started.store.client.call("DEL", *await started.store.client.keys())
        await started.store.close()
    changed = make_config(tasks=settings["tasks"] | {"n": 8}, engine={"model": "large", "routed_experts": True}, seed=1)
    for owns_folder in (True, False):
        with pytest.raises(InputError) as refusal:
            await resume(changed, owns_folder)
        for difference in ("seed was 0 and is now 1", 'engine.model was "small" and is now "large"', "tasks.n was 2"):
            assert difference in str(refusal.value)
        assert "engine.routed_experts was false and is now true" in str(refusal.value)
    with pytest.raises(InputError, match=r'engine.processor_kwargs was \{\} and is now \{"max_pixels": 9\}'):
        await resume(make_config(**settings | {"engine": {"model": "small", "processor_kwargs": {"max_pixels": 9}}}))
    await resume(started.config)


@pytest.mark.parametrize("by_release_0_1", [False, True])
async def test_another_tokenizer_or_prompt_is_refused_also_where_the_stored_config_lacks_the_key(
    finished, make_config, by_release_0_1
):
    started, settings = finished
    if by_release_0_1:
        checkpoint = Checkpoint(started.store.client, started.config.dir, "config")
        saved = await checkpoint.load()
        (taskset,) = saved["tasks"]
        del saved["engine"]["tokenizer"], taskset["chat_template_kwargs"], taskset["columns"]["tools"]
        del taskset["columns"]["images"], taskset["reading"], saved["engine"]["routed_experts"]
        await checkpoint.save(saved)
    changes = {"chat_template_kwargs": {"enable_thinking": False}, "columns": {"tools": False}}
    with pytest.raises(InputError) as refusal:
        await resume(make_config(tasks=settings["tasks"] | changes, engine={"model": "small", "tokenizer": "other"}))
    for difference in ('engine.tokenizer was null and is now "other"', "kwargs was {}", "columns.tools was null"):
        assert difference in str(refusal.value)
    same = {"model": "small", "tokenizer": "small"}
    await resume(make_config(tasks=settings["tasks"] | {"columns": {"images": False}}, engine=same))


async def test_a_service_that_cannot_see_the_folder_is_checked_against_redis(finished, make_config, tmp_path):
    _, settings = finished
    await resume(make_config(**settings, dir=tmp_path / "unseen"), owns_folder=False)
    with pytest.raises(InputError, match="seed was 0"):
        await resume(make_config(**settings, dir=tmp_path / "unseen", seed=1), owns_folder=False)
    assert not (tmp_path / "unseen").exists()


async def test_capacity_hosts_and_paths_may_change(finished, make_config, tmp_path):
    _, settings = finished
    moved = tmp_path / "moved"
    shutil.move(tmp_path / "run", moved)
    shutil.move(tmp_path / "tasks.jsonl", moved)
    config = make_config(
        dir=moved,
        ray="other:6379",
        tasks=settings["tasks"] | {"path": str(moved / "tasks.jsonl"), "epochs": 2},
        engine={"model": "small", "count": 4},
        runners={"count": 9},
    )
    await resume(config)
    assert json.loads((moved / "config.json").read_text())["runners"]["count"] == 9


async def test_a_model_that_has_generated_nothing_may_be_corrected(make_config):
    config = make_config(engine={"model": "tpyo"})
    store = await open_store(config.redis, config.name, 10, config, owns_folder=True)
    await store.batches.submit("a", tasks(1))
    await store.close()
    await resume(make_config(engine={"model": "typo", "tokenizer": "its own", "routed_experts": True}))
    with pytest.raises(InputError, match="seed was 0"):
        await resume(make_config(engine={"model": "typo"}, seed=1))


async def test_a_folder_and_a_redis_of_different_runs_are_refused(finished, make_config, own_redis, tmp_path):
    _, settings = finished
    with pytest.raises(InputError, match=r"is the folder of run 't\w+': give 'other' its own"):
        await resume(make_config(**settings, name="other"))
    with pytest.raises(InputError, match=r"has archived 4 groups, and .*empty/archive does not hold them"):
        await resume(make_config(**settings, dir=tmp_path / "empty"))

    namesake = make_config(**settings, redis=own_redis.url, dir=tmp_path / "namesake")
    store = await open_store(namesake.redis, namesake.name, 10, namesake, owns_folder=True)
    await store.batches.submit("a", tasks(1))
    with pytest.raises(InputError, match="the folder of another run"):
        await resume(make_config(**settings, redis=own_redis.url))
    assert (await store.ledger()).pending == 1
    await store.close()


async def test_a_run_made_anew_by_a_service_without_the_folder_is_restored(finished, make_config, own_redis, tmp_path):
    started, settings = finished
    await resume(make_config(**settings, redis=own_redis.url, dir=tmp_path / "unseen"), owns_folder=False)
    config = make_config(**settings, redis=own_redis.url)
    store = await open_store(config.redis, config.name, 10, config, owns_folder=True)
    assert ((await store.ledger()).outcomes["delivered"], store.id) == (4, started.store.id)
    await store.close()


async def test_checkpoints_are_mirrored_under_their_names_and_keys(rig, tmp_path):
    path = write_jsonl(tmp_path / "tasks.jsonl", [{"prompt": "?"}] * 3)
    started = await rig(tasks={"path": str(path), "batch_size": 2}, pipeline={"archive_every": 0.05})
    folder, client = started.config.dir, started.store.client
    # Saved as a trainer or a gateway on another machine would.
    await Checkpoint(client, None, "trainer").save({"latest_iteration": 1, "sample_strategy_state": {}})
    await Checkpoint(client, None, "server").save({"url": "http://127.0.0.1:8010"})
    await started.services["feeder"]
    await eventually(lambda: (folder / "trainer_meta.json").exists() and (folder / "explorer_server_url.txt").exists())

    explorer, trainer, stage = (
        json.loads((folder / f"{n}_meta.json").read_text()) for n in ("explorer", "trainer", "stage")
    )
    assert (explorer["latest_iteration"], explorer["taskset_states"][0]["current_index"]) == (2, 3)
    assert (trainer["latest_iteration"], trainer["sample_strategy_state"], stage["latest_stage"]) == (1, {}, 0)
    assert (folder / "explorer_server_url.txt").read_text().strip() == "http://127.0.0.1:8010"


async def test_the_copy_of_the_config_holds_no_secret(make_config, redis_url):
    args = {
        "api_key": "hush",
        "headers": {"X-Auth": "hush"},
        "base_url": "http://me:hush@127.0.0.1/v1",
        "max_tokens": 3,
    }
    config = make_config(engine={"args": args}, redis="redis://:hush@127.0.0.1", cluster={"env": ["HF_TOKEN=hush"]})
    store = await open_store(redis_url, config.name, 10, config, owns_folder=True)
    in_redis, on_disk = await Checkpoint(store.client, None, "config").load(), (config.dir / "config.json").read_text()
    await store.close()
    assert "hush" not in on_disk + str(in_redis)
    assert in_redis["engine"]["args"]["max_tokens"] == 3


def test_only_abandoned_temporary_files_are_swept(tmp_path):
    (tmp_path / "archive").mkdir()
    old = [tmp_path / "archive" / ".0-0-0.seg.ab.tmp", tmp_path / ".stage_meta.json.ab.tmp"]
    kept = [tmp_path / "archive" / "0-0-0.seg", tmp_path / "archive" / ".1-1-0.seg.cd.tmp"]
    for path in old + kept:
        path.touch()
    for path in (*old, kept[0]):
        os.utime(path, (0, 0))
    Archive(tmp_path).sweep()
    assert [path.exists() for path in old + kept] == [False, False, True, True]


@pytest.mark.slow
def test_the_command_refuses_another_seed_and_goes_on_once_its_redis_is_gone(tmp_path, ray_address):
    write_jsonl(tmp_path / "tasks.jsonl", [{"prompt": f"question {i}"} for i in range(40)])
    config = write_config(tmp_path, dir="run", ray=ray_address, tasks={"path": "tasks.jsonl", "limit": 24})
    rollstream("run", config)
    for command in ("run", "up"):
        assert "seed was 0 and is now 5" in rollstream(command, config, "seed=5", expect=2).stderr

    shutil.rmtree(tmp_path / "run" / "redis")
    assert json.loads(rollstream("status", config, "--json").stdout)["outcomes"]["delivered"] == 24
    rollstream("run", config, "tasks.limit=40")
    rollstream("export", config, tmp_path / "out.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert sorted(int(row["task_id"]) for row in rows) == list(range(40))


def suggested(refusal):
    return [shlex.split(line) for line in re.findall(r"(?m)^  rollstream (.*)", str(refusal.value))]


async def test_a_refusal_shows_the_commands_that_fork_and_start_over(finished, tmp_path):
    started, settings = finished
    (folder := tmp_path / "my project").mkdir()
    config = started.config
    path = write_config(folder, name=config.name, dir=str(config.dir), redis=config.redis, **settings)
    (folder / "run-fork.yaml").touch()
    change, new = "tasks.system=It's {easy}", str(folder / "run-fork2.yaml")
    with pytest.raises(InputError) as refusal:
        await resume(load_config(path, ["engine.kind=sim", change]))
    assert suggested(refusal) == [
        ["fork", str(path), new, "--step", "1", "engine.kind=sim", change],
        ["run", str(path), "engine.kind=sim", change, "--fresh"],
    ]

    await Checkpoint(started.store.client, config.dir, "trainer").save({"latest_iteration": 0})
    await started.store.close()
    with pytest.raises(InputError, match="is the folder of run") as refusal:
        await resume(load_config(path, ["name=other", "training={}"]))
    assert suggested(refusal) == [
        ["fork", str(path), new, "--step", "0", "--from", str(config.dir), "training={}"],
        ["up", str(path), "name=other", "training={}", "--fresh"],
    ]


def write_model(folder, weights, vocabulary="abc"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_text(weights)
    (folder / "tokenizer.json").write_text(vocabulary)
    return str(folder)


@pytest.mark.parametrize("by_release_0_1", [False, True])
@pytest.mark.parametrize("key", ["model", "tokenizer"])
async def test_a_folder_of_the_same_name_is_refused_and_one_that_has_moved_is_not(
    rig, make_config, tmp_path, key, by_release_0_1
):
    def config_with(folder):
        return make_config(engine={"model": "small", key: str(tmp_path / folder)})

    async def forget_fingerprints():
        if by_release_0_1:
            checkpoint = Checkpoint(store.client, tmp_path / "run", "config")
            await checkpoint.save({k: v for k, v in (await checkpoint.load()).items() if k != "fingerprints"})

    write_model(tmp_path / "a/final", "one", "abc")
    write_model(tmp_path / "b/final", "two", "abd")
    started = await rig()
    await started.roll(tasks(1))
    await started.kill_service("pipeline")
    store = started.store
    await store.client.call("DEL", store.client.key(Key.CHECKPOINT_CONFIG))
    await resume(config_with("a/final"))

    await forget_fingerprints()
    with pytest.raises(InputError, match=f'engine.{key} was ".*a/final" and is now ".*b/final"'):
        await resume(config_with("b/final"))
    shutil.copytree(tmp_path / "a", tmp_path / "copied")
    await resume(config_with("copied/final"))
    await forget_fingerprints()
    (tmp_path / "copied").rename(tmp_path / "moved")
    await resume(config_with("moved/final"))

    # A trainer has saved over the model, whose folder is then renamed. Its old place tells nothing any more.
    write_model(tmp_path / "moved/final", "trained", "abcd")
    await resume(config_with("moved/final"))
    (tmp_path / "moved/final").rename(tmp_path / "renamed")
    with pytest.raises(InputError, match=f"engine.{key} was"):
        await resume(config_with("b/final"))
    await resume(config_with("renamed"))


def test_a_fingerprint_reads_a_few_megabytes_of_any_model(tmp_path, monkeypatch):
    for shard in range(4):
        with open(tmp_path / f"model-{shard}.safetensors", "wb") as file:
            file.truncate(5 << 30)
    read, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, start: read.append(size) or pread(file, size, start))
    assert fingerprints({"engine": {"model": str(tmp_path)}}, None, refresh=True).keys() == {"model"}
    assert 8 << 20 < sum(read) < 17 << 20
