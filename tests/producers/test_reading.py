"""A run that release 0.1 began goes on with the tasks that it read, and says that a new run would read others."""

import asyncio
import json
import re

import pytest

from rollstream.check.quick import check_tasks
from rollstream.cli.handlers.submit import submit
from rollstream.client.connect import open_store
from rollstream.errors import FormatError, InputError
from rollstream.producers.feeder import run_feeder
from rollstream.store.client import RedisClient
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.util.aio import cancel
from rollstream.wire.journal import Submitted
from tests.support.waiting import eventually

FILES = {
    "proofs.jsonl": '{"problem": "1+1?", "solution": "Count.", "final_answer": "2"}\n',
    "quiz.jsonl": '{"question": "?", "options": ["y", "n"], "answer": 1, "tools": {"name": "f", "description": ""}}\n',
    "code.csv": 'prompt,answer\n"def f(x):\n","    return x\n"\n',
    "parts.jsonl": '{"messages": [{"role": "user", "content": [{"type": "text", "text": "2+2?"}]}]}\n',
    "plots.jsonl": '{"prompt": "x", "sampling": {"stop": "."}}\n{"prompt": "Which?", "image": "plot.png"}\n',
    "plain.jsonl": '{"question": "2+2?", "answer": 4}\n',
}
SETTINGS = {"tasks": [{"path": name, "skip_bad_rows": True} for name in FILES], "eval": {"tasks": "quiz.jsonl"}}

# Release 0.1.0 itself stored these digests, for a run with `SETTINGS` and for `rollstream submit` of two of the files.
SET_DIGESTS = [339231539, 826258799, 2062530471, 1431552284, 988556171, 2314916891]
FED = {"eval/v0/quiz/1": "cea2249bb5610bcdbf5f318b", "train-1": "c67e100148b410105802603d"}
SUBMITTED = {"quiz-9ea87c23/0": "227fed7f2ccc3ab9f733ee23", "code-89f39514/0": "9bce77da0a2218c2fe504d59"}


@pytest.fixture
def config(make_config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    return make_config(**SETTINGS)


async def begin(config, **stored):
    """Make a run whose stored config has no `reading`, as in release 0.1, unless one is given."""
    store = await open_store(config.redis, config.name, 10, config, owns_folder=True)
    checkpoint = Checkpoint(store.client, config.dir, "config")
    await checkpoint.save({key: value for key, value in (await checkpoint.load()).items() if key != "reading"} | stored)
    await store.close()


async def batches(store):
    return {record.batch: record.digest for record in await store.log.records(0, 100) if isinstance(record, Submitted)}


async def feed(config, **options):
    """Resume the run, feed it to the end of its files, and return the digests of its task sets and its batches."""
    store = await open_store(config.redis, config.name, 10, config, **options)
    await store.batches.end_of_data(False)
    feeder = asyncio.create_task(run_feeder(config, store))

    async def ended():
        return (feeder.done() and feeder.result()) or (await store.ledger()).ended

    try:
        await eventually(ended)
        saved = await Checkpoint(store.client, None, "explorer").read_hash()
        return [state["digest"] for state in saved["taskset_states"]], await batches(store)
    finally:
        await cancel(feeder)
        await store.close()


@pytest.mark.parametrize("has", ["both", "folder", "redis"])
async def test_the_feeder_submits_the_batches_that_the_release_did(config, caplog, tmp_path, has):
    await begin(config)
    if has == "folder":
        client = RedisClient(config.redis, config.name, 10)
        await client.call("DEL", *await client.keys())
        await client.close()
    if has == "redis":
        config = config.model_copy(update={"dir": tmp_path / "unseen"})

    assert await feed(config, owns_folder=has != "redis") == (SET_DIGESTS, FED)
    warned = [name for name in FILES if re.search(f"{name}, line \\d: a new run would read this row", caplog.text)]
    assert warned == [name for name in FILES if name != "plain.jsonl"]
    assert await feed(config, owns_folder=has != "redis") == (SET_DIGESTS, FED)


async def test_a_new_run_reads_the_same_files_anew_and_keeps_that_reading(config, caplog):
    digests, _ = await feed(config, owns_folder=True)
    assert [new == old for new, old in zip(digests, SET_DIGESTS, strict=True)] == [False] * 5 + [True]
    assert (await feed(config, owns_folder=True))[0] == digests
    assert "a new run would" not in caplog.text


async def test_the_check_before_the_start_reads_as_the_run_does(config, make_config):
    config = make_config(tasks={"path": "plots.jsonl"})
    (config.base / "plots.jsonl").write_text(FILES["plots.jsonl"].partition("\n")[2])
    with pytest.raises(InputError, match="cannot read"):
        check_tasks(config)
    await begin(config)
    check_tasks(config)


async def test_a_file_that_the_release_submitted_is_not_submitted_again(config, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        "rollstream.cli.handlers.submit.show_notes", lambda: None
    )  # Its handler would outlive the test.
    await begin(config)
    (path := tmp_path / "run.yaml").write_text(config.model_dump_json())

    async def submitted(name, *overrides):
        await asyncio.to_thread(submit, path, str(tmp_path / name), [f"dir={tmp_path / 'unseen'}", *overrides], "train")
        return capsys.readouterr().out

    for name in ("quiz.jsonl", "code.csv"):
        assert "Submitted 1 task;" in await submitted(name)
        assert "Submitted 0 tasks; 1 already there" in await submitted(name)
    store = await open_store(config.redis, config.name, 10)
    assert await batches(store) == SUBMITTED
    await store.close()

    (tmp_path / "new.jsonl").write_text(json.dumps({"instruction": "Add.", "output": "4"}))
    with pytest.raises(InputError, match="no column is named"):
        await submitted("new.jsonl")
    assert "Submitted 1 task;" in await submitted("new.jsonl", "tasks.reading=2")


async def test_the_reading_of_a_later_release_is_refused(config):
    await begin(config, reading=4)
    with pytest.raises(FormatError, match=r"reading of its task files has format 4 .* upgrade"):
        await feed(config)
