import asyncio

import pytest

from tests.support.stored_run import StoredRun


@pytest.fixture(scope="session")
def finished_original(tmp_path_factory):
    run = StoredRun.new(tmp_path_factory.mktemp("finished"), 24, tasks={"path": "tasks.jsonl", "batch_size": 4, "n": 2})

    async def make():
        for limit in (8, 16, 24):
            await run.finish(f"tasks.limit={limit}")

    asyncio.run(make())
    assert len(run.files_with_groups()) >= 3
    return run


@pytest.fixture
def finished(finished_original, tmp_path):
    """A finished run of the tasks t0 to t23, whose groups are in at least three archive files."""
    return finished_original.copy(tmp_path / "copy")
