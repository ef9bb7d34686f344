"""Submitting task files, and exporting a run's experiences as data sets."""

import pyarrow.parquet as pq
import pytest

import rollstream as rs
from rollstream.client.export.rows import Selection, export
from rollstream.config.tasks import SourceConfig
from rollstream.errors import InputError
from rollstream.producers.sources.reader import TaskReader
from rollstream.producers.submit import check_start, submit_file
from tests.support.command import read_jsonl, write_jsonl

ROWS = [
    {"id": "a", "prompt": "one", "answer": "4", "level": 1, "mixed": 1, "sample": "ours too", "info": {"x": 1}},
    {"id": "b", "prompt": "two", "answer": "5", "level": 2.5, "mixed": "text", "info": {"y": [2]}, "late": True},
    {"id": "c", "prompt": "one", "answer": "4", "empty": {}},
]


@pytest.fixture
async def export_rows(rig, tmp_path):
    """A function that exports a finished run with the given selection, and returns the rows of the file."""
    started = await rig(engine={"args": {"replies": ["4", "#### 4", "5"]}}, reward="math")
    for row in ROWS:
        await started.roll(rs.read_tasks([row], n=24), batch_id=row["id"])
        if row["id"] == "a":
            await started.history.flush(timeout=60)
    await started.roll([rs.Task(id="held-out", prompt="three", reference="4")], kind="eval")

    async def write(name="out.jsonl", **selection):
        end = (await started.store.log.head()).position
        count = await export(started.history, end, path := tmp_path / name, Selection(**selection))
        rows = read_jsonl(path) if name.endswith("jsonl") else pq.read_table(path).to_pylist()
        assert len(rows) == count
        return rows

    write.groups = await started.delivered()
    return write


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
async def test_every_experience_is_written_with_its_tokens_and_the_sources_columns(export_rows, name):
    rows = await export_rows(name)
    experiences = [experience for group in export_rows.groups for experience in group.experiences]
    for row, experience in zip(rows, experiences, strict=True):
        assert (row["tokens"], row["logprobs"]) == (experience.tokens.tolist(), experience.logprobs.tolist())
        assert (row["sample"], row["reward"]) == (experience.sample, experience.reward)
        assert row["response"] == experience.response
    first, second = rows[0], rows[24]
    assert (first["prompt"], first["reference"]) == ("one", "4")
    assert (first["source_sample"], first["info"]["x"]) == ("ours too", 1)
    assert (second["level"], second["mixed"], second["late"], second["info"]["y"]) == (2.5, "text", True, [2])
    assert [row["task_id"] for row in await export_rows(name, evals=True)] == ["held-out"]
    assert await export_rows(name, min_reward=2) == []


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
async def test_chats_are_filtered_by_reward_and_have_no_duplicates(export_rows, name):
    rows = await export_rows(name, chat=True, min_reward=1, unique=True)
    chats = sorted([message["content"] for message in row["messages"]] for row in rows)
    assert chats == [["one", "#### 4"], ["one", "4"], ["two", "5"]]
    assert [message["role"] for message in rows[0]["messages"]] == ["user", "assistant"] and "tokens" not in rows[0]


async def test_the_best_of_each_group_are_counted_after_duplicates_are_dropped(export_rows):
    assert [(row["task_id"], row["reward"]) for row in await export_rows(best=2)] == [(task, 1) for task in "aabbcc"]
    rows = await export_rows(best=2, unique=True)
    assert [(row["task_id"], row["reward"]) for row in rows] == [("a", 1), ("a", 1), ("b", 1), ("b", 0), ("c", 0)]


async def test_a_file_can_be_submitted_twice_or_after_it_has_grown_but_not_after_an_edit(open_store, tmp_path):
    store = await open_store()

    async def submit(prompts, **options):
        path = write_jsonl(tmp_path / "t.jsonl", [{"prompt": prompt} for prompt in prompts])
        reader = TaskReader(SourceConfig(path=path, batch_size=2, **options))
        return sum([size * new async for size, new in submit_file(store, reader, check_start(reader))])

    with pytest.raises(InputError, match="line 5"):
        await submit(["a", "b", "c", "d", ""])
    assert (await store.ledger()).submitted == 0
    assert [await submit(prompts) for prompts in ("abc", "abc", "abcde", "xyz")] == [3, 0, 2, 3]
    assert await submit("abcde", limit=4) == 0
    with pytest.raises(InputError, match="tasks 4 to 4 differ"):
        await submit("abcX")
    with pytest.raises(InputError, match="tasks 3 to 3 differ"):
        await submit("abXde")
    assert await submit("abXde", name="second") == 5
