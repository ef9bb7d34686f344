"""`rollstream run` as a user meets it, with its own Redis and its own Ray."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import psutil
import pyarrow.parquet
import pytest

import rollstream as rs
from tests.support.command import COMMAND, read_jsonl, rollstream, write_config, write_jsonl
from tests.support.processes import address, alive, listening
from tests.support.staged_run import WORKFLOW, pass_stage, staged_config
from tests.support.waiting import until

pytestmark = pytest.mark.slow


def test_whatever_is_killed_the_same_command_exports_every_task_once(tmp_path, launch):
    config = staged_config(tmp_path, stages=5)

    # Kill the whole stack at once.
    command = launch("run", config)
    pass_stage(config, 0)
    descendants = psutil.Process(command.pid).children(recursive=True)
    assert listening(descendants) and all(found.is_loopback for found in listening(descendants))
    assert "in use by another rollstream" in rollstream("run", config, expect=2).stderr
    for process in [psutil.Process(command.pid), *descendants]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    command.wait()
    stopped = json.loads(rollstream("status", config, "--json").stdout)
    assert (stopped["outcomes"]["delivered"], stopped["pending"], stopped["processes"]) == (8, 32, [])

    # Kill the supervisor alone, whose children must not outlive it.
    command = launch("run", config)
    pass_stage(config, 1)
    descendants = psutil.Process(command.pid).children(recursive=True)
    command.kill()
    command.wait()

    # Kill each service under a live supervisor, and then press Ctrl-C.
    command = launch("run", config)
    for process in pass_stage(config, 2)["processes"]:
        if process["role"] in ("redis", "ray", "scheduler", "pipeline"):
            with suppress(ProcessLookupError):
                os.kill(process["pid"], signal.SIGKILL)
    pass_stage(config, 3)
    until(lambda: not alive(descendants))
    descendants = psutil.Process(command.pid).children(recursive=True)
    command.send_signal(signal.SIGINT)
    assert command.wait(120) == 130 and not alive(descendants)

    (tmp_path / "stage4").touch()
    assert "40 delivered" in rollstream("run", config).stdout
    for name in ("out.jsonl", "out.parquet"):
        rollstream("export", config, tmp_path / name)
    rows = read_jsonl(tmp_path / "out.jsonl")
    assert Counter((row["task_id"], row["sample"]) for row in rows) == {
        (f"q{i}", s): 1 for i in range(40) for s in (0, 1)
    }
    assert all(row["reward"] == (row["response"] == "4") for row in rows)
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet")["tokens"].to_pylist() == [row["tokens"] for row in rows]
    assert json.loads((tmp_path / "runs/run/explorer_meta.json").read_text())["latest_iteration"] > 0


def test_sigterm_lets_running_work_finish(tmp_path, ray_address, launch):
    config = staged_config(tmp_path, stages=2, ray=ray_address, runners={"count": 1, "drain_timeout": 300})
    command = launch("up", config)
    pass_stage(config, 0)
    command.terminate()
    with rs.connect(config) as run:
        until(lambda: any(process.get("state") == "draining" for process in run.status()["processes"]))
    (tmp_path / "stage1").touch()
    assert command.wait(300) == 0
    assert json.loads(rollstream("status", config, "--json").stdout)["outcomes"]["delivered"] == 16


def test_dead_tasks_give_status_3_and_can_be_seen_and_retried_on_a_stopped_run(tmp_path, ray_address):
    write_jsonl(tmp_path / "tasks.jsonl", [{"id": "good", "prompt": "a"}, {"id": "bad\x1b[2J", "prompt": "b"}])
    flow = WORKFLOW.replace("    while", "    assert task.id == 'good', 'planned'\n    while 0 and")
    (tmp_path / "flow.py").write_text(flow)
    config = write_config(tmp_path, ray=ray_address, workflow="flow.py:solve", scheduler={"retries": 0})
    rollstream("submit", config, tmp_path / "tasks.jsonl")

    outputs = [rollstream("run", config, expect=3).stdout, rollstream("dead", "list", config).stdout]
    outputs.append(rollstream("dead", "show", config, "bad\x1b[2J").stdout)
    assert all("planned" in output and "\x1b" not in output for output in outputs) and "flow.py" in outputs[2]
    (tmp_path / "flow.py").write_text(flow.replace("assert", "#"))
    assert "1 tasks" in rollstream("dead", "retry", config).stdout
    assert "2 delivered" in rollstream("run", config).stdout


@pytest.mark.skipif(not shutil.which("strace") or sys.platform != "linux", reason="needs strace")
def test_the_stack_reaches_nothing_beyond_this_machine(tmp_path):
    # In a network namespace with only loopback, so that even a failure of this test sends nothing anywhere.
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("needs network namespaces and `ip`")
    config = staged_config(tmp_path, stages=1)
    (tmp_path / "stage0").touch()
    trace = ["strace", "-f", "-qq", "--seccomp-bpf", "-s0", "-e", "trace=bind,connect,sendto", "-o", tmp_path / "trace"]
    subprocess.run([*isolated, *trace, *COMMAND, "run", config], check=True, capture_output=True, timeout=500)
    calls = (tmp_path / "trace").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls))
    assert addresses and all(address(text).is_loopback for text in addresses) and "htons(53)" not in calls
