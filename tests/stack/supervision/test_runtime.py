"""The private folders of killed processes are cleared away by the next start for the same run, and no others are."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rollstream.stack.supervision import processes
from rollstream.stack.supervision.record import ProcessRecord
from rollstream.stack.supervision.runtime import runtime_dir, scratch_dir, sweep_scratch
from tests.support.processes import alive
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a service with its supervisor")


def leave_behind(made, log):
    """Return a private folder as a killed supervisor leaves it, and a process that it recorded."""
    with made as path:
        pass
    path.mkdir(mode=0o700)
    survivor = processes.spawn(["/bin/sh", "-c", "exec sleep 300"], os.environ, log)
    ProcessRecord(path).write([survivor.pid])
    return path, survivor


@pytest.mark.parametrize("since", ["nothing", "renamed", "deleted"])
def test_a_killed_stacks_folder_is_found_whatever_became_of_the_runs(since, tmp_path):
    (run := tmp_path / "run").mkdir()
    path, survivor = leave_behind(runtime_dir(run), tmp_path / "log")
    with runtime_dir(Path(shutil.copytree(run, tmp_path / "copy"))):
        assert path.exists() and survivor.poll() is None
    if since != "nothing":
        renamed = run.rename(tmp_path / "renamed")
        run.mkdir()
        run = renamed if since == "renamed" else run
    with runtime_dir(run):
        assert survivor.poll() is not None
    assert not path.exists()


def test_a_scratch_folder_is_swept_only_for_its_own_purpose_and_never_while_in_use(tmp_path):
    with scratch_dir(tmp_path) as in_use:
        path, survivor = leave_behind(scratch_dir(tmp_path), tmp_path / "log")
        sweep_scratch(tmp_path / "other")
        assert path.exists() and survivor.poll() is None
        sweep_scratch(tmp_path)
        assert not path.exists() and survivor.poll() is not None and in_use.exists()


def test_a_child_that_started_after_the_last_record_is_ended_too(tmp_path):
    script = 'read _; sh -c "sleep 300; :" "$FOLDER/agent" & echo $!'
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"FOLDER": str(tmp_path)}}
    with subprocess.Popen(["/bin/sh", "-c", script], start_new_session=True, **options) as service:
        ProcessRecord(tmp_path).write([service.pid])
        service.stdin.close()
        agent = psutil.Process(int(service.stdout.readline()))
    try:
        until(agent.children)
        ProcessRecord(tmp_path).kill_survivors()
        assert not alive([agent])
    finally:
        processes.kill(processes.family(service.pid))
