"""Faults of real runner processes on real Ray."""

import os
import signal

import psutil
import pytest

import rollstream as rs
from tests.support.stage import Stage
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory, ray_address):
    folder = tmp_path_factory.mktemp("processes")
    config = {
        "name": "processes",
        "base": folder,
        "dir": folder / "run",
        "ray": ray_address,
        "engine": {"kind": "sim"},
        "workflow": Stage(folder).workflow,
        "runners": {
            "count": 2,
            "slots": 2,
            "calls": {"gather": "staged_workflow.py:gather", "share": "staged_workflow.py:share"},
        },
        "scheduler": {"heartbeat": 2, "retries": 0},
    }
    with rs.start(config) as started:
        yield started


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_state_is_gathered_from_every_runner_merged_and_sent_back(run, stage):
    run.submit(stage.tasks(*[""] * 8)).wait(300)
    parts = [answer.value for answer in run.call_runners("gather").wait(300).values()]
    merged = {task: count for part in parts for task, count in part.items()}
    run.call_runners("share", merged)
    assert merged == {f"t{i}": 1 for i in range(8)}
    assert [answer.value for answer in run.call_runners("gather").wait(300).values()] == [merged, merged]


@pytest.mark.parametrize("poison", ["exit", "spin"])
def test_a_task_that_kills_or_freezes_its_runner_is_the_only_one_dead(run, stage, poison):
    batch = run.submit(stage.tasks(*[""] * 7, poison, *[""] * 12))
    outcomes = {outcome.task_id: outcome for outcome in batch.outcomes(500)}
    assert "alone" in outcomes.pop("t7").reason
    assert [outcome.outcome for outcome in outcomes.values()] == ["delivered"] * 19
    until(lambda: gone(stage.pid("t7")))


def test_a_runner_stopped_past_its_heartbeat_and_continued_gives_one_result(run, stage):
    batch = run.submit(stage.tasks("wait"))
    until(lambda: stage.events("t0"))
    frozen = psutil.Process(stage.pid("t0"))
    frozen.send_signal(signal.SIGSTOP)
    until(lambda: stage.events("t0").count("start") == 2)
    stage.open()
    if frozen.is_running():
        frozen.send_signal(signal.SIGCONT)
    assert [outcome.outcome for outcome in batch.outcomes(300)] == ["delivered"]
    until(lambda: gone(frozen.pid))


def test_sigterm_drains_a_runner(run, stage):
    batch = run.submit(stage.tasks("wait"))
    until(lambda: stage.events("t0"))
    os.kill(pid := stage.pid("t0"), signal.SIGTERM)
    until(lambda: any(p["pid"] == pid and p.get("state") == "draining" for p in run.status()["processes"]), 60)
    stage.open()
    assert batch.wait(300).outcomes["delivered"] == 1 and stage.events("t0") == ["start", "end"]
    until(lambda: gone(pid))
