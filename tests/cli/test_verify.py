"""`rollstream verify`, and what the other commands say of a damaged run."""

import asyncio
import json
import shutil
import signal

import pytest

import rollstream as rs
from tests.support.command import in_background, read_jsonl, rollstream
from tests.support.stored_run import StoredRun, flip_in_group
from tests.support.waiting import until

pytestmark = pytest.mark.system


def test_a_run_that_lost_its_last_file_and_its_redis_is_never_done_without_those_tasks(tmp_path, ray_address):
    run = StoredRun.new(tmp_path, 60, ray=ray_address, tasks={"path": "tasks.jsonl", "batch_size": 8})
    assert "there is no run" in rollstream("verify", run.path, expect=2).stderr
    for limit in (40, 60):
        asyncio.run(run.finish(f"tasks.limit={limit}"))
    last = run.files_with_groups()[-1]
    last.path.unlink()
    shutil.rmtree(run.dir / "redis")
    lost, out = sorted(outcome.task_id for outcome in last.stored), tmp_path / "out.jsonl"

    for words in (["run", run.path], ["export", run.path, out]):
        said = rollstream(*words, expect=1).stderr
        assert last.path.name in said and "--repair" in said
    assert "--skip-damaged" in said and not out.exists()
    assert f"Skipped {len(lost)} damaged group" in rollstream("export", run.path, out, "--skip-damaged").stdout
    assert len(read_jsonl(out)) == 60 - len(lost)
    report = json.loads(rollstream("verify", run.path, "--json", expect=1).stdout)
    assert not report["sound"] and sorted(group["task"] for group in report["damage"][0]["groups"]) == lost

    assert f"Queued {len(lost)} lost task" in rollstream("verify", run.path, "--repair").stdout
    assert "60: 60 delivered" in rollstream("run", run.path).stdout
    assert rollstream("export", run.path, out).stdout.count("\n") == 1
    assert sorted(row["task_id"] for row in read_jsonl(out)) == sorted(f"t{row}" for row in range(60))


def test_a_live_run_is_checked_and_not_repaired_and_tasks_from_a_script_are_named(tmp_path, ray_address):
    run = StoredRun.new(tmp_path, ray=ray_address)
    up = in_background("up", run.path, log=tmp_path / "log")
    try:
        with rs.connect(run.path, timeout=120) as live:
            live.submit([rs.Task(id=name, prompt="?") for name in ("a", "b\x1b[2J")], "mine").wait(120)
            live.reader().state_dict()
        assert rollstream("verify", run.path).stdout.startswith("Sound")
        segment = until(lambda: next((s for s in run.files_with_groups() if s.stored[-1].offset == 2), None))
        flip_in_group(segment, segment.stored[-1])
        said = rollstream("verify", run.path, expect=1).stdout
        assert f"batch 'mine': task {segment.stored[-1].task_id!r}" in said and "\x1b" not in said
        assert "is up" in rollstream("verify", run.path, "--repair", expect=2).stderr
    finally:
        up.send_signal(signal.SIGINT)
        up.wait()
    assert "Missing      batch 'mine'" in rollstream("verify", run.path, "--repair", expect=1).stdout
    assert "The run lacks 1 task" in rollstream("export", run.path, tmp_path / "out.jsonl").stdout
    assert "the run has lost 1 task, of 'mine'" in rollstream("run", run.path, expect=1).stderr
