"""`rollstream fork` on a stopped run: the config that it writes, and what it says and refuses."""

import shutil

import pytest
import yaml

from rollstream.cli.handlers.fork import main
from rollstream.config import load_config
from rollstream.errors import InputError
from rollstream.store import Store
from rollstream.store.recovery.resume import resume
from tests.support.command import write_config
from tests.support.training import Trainer, write_rows


@pytest.fixture
async def config(rig, redis_url, tmp_path, monkeypatch):
    """The file of a run with two steps, which names its Redis by a variable."""
    write_rows(tmp_path / "t.jsonl", range(6))
    started = await rig(tasks=tmp_path / "t.jsonl", training={"groups_per_step": 2})
    await Trainer(started.run).train(until=2)
    for service in list(started.services):
        await started.kill_service(service)
    monkeypatch.setenv("SERVER", redis_url.removeprefix("unix://"))
    settings = {"name": started.config.name, "dir": "run", "tasks": "t.jsonl", "training": {"groups_per_step": 2}}
    return write_config(tmp_path, redis="unix://${SERVER}", **settings)


def test_the_new_config_is_the_old_one_with_the_changes(config, tmp_path, capsys):
    main(config, tmp_path / "wide.yaml", 2, ["tasks.n=4"], None)
    changes = {"name": "wide", "dir": "wide", "tasks": {"path": "t.jsonl", "n": 4}}
    assert yaml.safe_load((tmp_path / "wide.yaml").read_text()) == yaml.safe_load(config.read_text()) | changes
    said = capsys.readouterr().out
    assert "4 of 6 tasks used in epoch 1" in said and "weights: the parent's of step 2" in said


def test_it_names_what_differs_from_the_settings_that_the_parent_ran_with(config, tmp_path, capsys):
    main(config, tmp_path / "late.yaml", 3, ["tasks.n=4"], None)
    said = capsys.readouterr().out
    # The parent ran with 8 tokens, which its file does not say.
    assert "tasks.n was 1 and is now 4" in said and "sampling.max_tokens was 8 and is now 256" in said
    assert "nothing is left to run" in said and "the parent's trainer has only reached step 2" in said


def test_text_that_looks_like_a_number_stays_text(config, tmp_path):
    main(config, new := tmp_path / "stops.yaml", 1, ["sampling.stop=['1e5', '010', '12:30', 'no']"], None)
    assert list(load_config(new).sampling.stop) == ["1e5", "010", "12:30", "no"]


def test_in_another_folder_it_names_the_same_files_and_no_secret(config, tmp_path):
    main(config, new := tmp_path / "configs" / "other.yaml", 1, ["name=named"], None)
    child, parent = load_config(new), load_config(config)
    assert (child.name, child.dir) == ("named", tmp_path / "named")
    assert (child.tasks, child.base) == (parent.tasks, parent.base) and "${SERVER}" in new.read_text()


def test_a_refusal_writes_no_config_and_overwrites_none(config, tmp_path):
    before = config.read_text()
    with pytest.raises(InputError, match="exists already"):
        main(config, config, 1, ["name=other"], None)
    with pytest.raises(InputError, match="cannot be forked at step 9"):
        main(config, tmp_path / "late.yaml", 9, [], None)
    assert config.read_text() == before and not list(tmp_path.glob("late*"))


def test_a_parent_in_another_folder_is_named_with_from(config, tmp_path):
    shutil.move(tmp_path / "run", tmp_path / "elsewhere")
    with pytest.raises(InputError, match="--from FOLDER"):
        main(config, tmp_path / "child.yaml", 1, [], None)
    main(config, tmp_path / "child.yaml", 1, [], tmp_path / "elsewhere")
    assert (tmp_path / "child" / "archive").is_dir()


@pytest.fixture
def child(config, tmp_path):
    main(config, new := tmp_path / f"{load_config(config).name}-child.yaml", 1, [], None)
    return new


async def test_the_config_may_be_edited_until_the_first_start(child):
    async def start(*overrides):
        config = load_config(child, overrides)
        try:
            await resume(store := Store(config.redis, config.name), config, owns_folder=True)
        finally:
            await store.close()

    await start("tasks.n=3")
    with pytest.raises(InputError, match=r"tasks\.n was 3 and is now 5"):
        await start("tasks.n=5")
