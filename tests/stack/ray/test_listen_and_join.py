"""Two hosts with no more in common than the run's folder, as under Slurm. Each is a container."""

import json
import secrets

import pytest

from tests.support.command import write_config
from tests.support.containers import TIMEOUT, docker, image, readable
from tests.support.waiting import until

pytestmark = [pytest.mark.system, pytest.mark.timeout(1800), pytest.mark.xdist_group("heavy")]

WORKFLOW = """
import os, pathlib, socket
from helpers.marks import MARK

async def solve(task, ctx):
    chat = ctx.chat(task.messages)
    await chat.generate()
    data = pathlib.Path(__file__).with_name("data.txt").read_text()
    seen = (socket.gethostname(), MARK, data, os.environ["GRADER_KEY"], os.environ["HOME"])
    assert seen == ("second", "imported", "read", "pa$$word", "/home/rollstream"), seen
    return chat.experience(reward=1.0)
"""
PRODUCER = """
import sys, rollstream as rs
with rs.connect("/project/run.yaml", timeout=400) as run:
    batch = run.submit([rs.Task(id=f"{sys.argv[1]}{i}", prompt="2+2?", n=2) for i in range(20)], sys.argv[1])
    if sys.argv[1] == "early":
        print(batch.wait(timeout=400).outcomes["delivered"])
"""


@pytest.fixture
def host(tmp_path):
    """Yield a function that starts a container, which sees the shared folder and a project folder of its own."""
    tag, name, started = image(), f"rs-{secrets.token_hex(4)}", []
    docker("network", "create", "--internal", name)

    def start(hostname, project, *command, options=()):
        mounts = ("-v", f"{name}:/data", "-v", f"{readable(project)}:/project:ro")
        place = ("--hostname", hostname, "--network", name, "--shm-size=256m")
        started.append(docker("run", "-d", "--init", *place, *mounts, *options, tag, *command).stdout.strip())
        return started[-1]

    yield start
    for container in started:
        print(*docker("logs", "--tail=40", container).stderr.splitlines(), sep="\n")
        docker("rm", "-f", container)
    docker("volume", "rm", "-f", name)
    docker("network", "rm", name)


def test_a_node_joins_and_the_run_resumes_on_another_host(host, tmp_path):
    with_code, without = tmp_path / "with", tmp_path / "without"
    for folder in (with_code / "helpers", without):
        folder.mkdir(parents=True)
    (with_code / "flow.py").write_text(WORKFLOW)
    (with_code / "helpers/marks.py").write_text("MARK = 'imported'")
    (with_code / "data.txt").write_text("read")
    for folder in (with_code, without):
        write_config(
            folder,
            dir="/data/run",
            workflow="flow.py:solve",
            engine={"kind": "sim", "args": {"latency": 0.3}},
            runners={"count": 1, "slots": 4, "resources": {"sandbox": 1}},
            cluster={"env": ["GRADER_KEY"], "files": ["*.txt"]},
        )

    def up(hostname):
        return host(hostname, with_code, "up", "/project/run.yaml", "--listen", options=("-e", "GRADER_KEY=pa$$word"))

    second = host("second", without, "join", "/project/run.yaml", "--resource", "sandbox=1")
    first = up("first")
    assert docker("exec", second, "python", "-c", PRODUCER, "early").stdout == "20\n"

    address = json.loads(docker("exec", second, "cat", "/data/run/address.json").stdout)
    open_url = "redis://" + address["redis"].rpartition("@")[2]
    stranger = f"import redis; redis.Redis.from_url({open_url!r}).ping()"
    assert "AuthenticationError" in docker("exec", second, "python", "-c", stranger, expect=1).stderr

    docker("exec", second, "python", "-c", PRODUCER, "late")
    docker("kill", first)
    third = up("third")
    waiter = "import rollstream as rs\nwith rs.connect('/project/run.yaml', timeout=400) as run:\n"
    docker("exec", second, "python", "-c", waiter + f"    run.batch('late').wait(timeout={TIMEOUT})")
    assert "was held by process" in docker("logs", third).stderr

    docker("exec", third, "rollstream", "export", "/project/run.yaml", "/tmp/out.jsonl")
    rows = map(json.loads, docker("exec", third, "cat", "/tmp/out.jsonl").stdout.splitlines())
    wanted = [(f"{batch}{index}", sample) for batch in ("early", "late") for index in range(20) for sample in (0, 1)]
    assert sorted((row["task_id"], row["sample"]) for row in rows) == sorted(wanted)

    password = address["redis"].rpartition("@")[0].rpartition(":")[2]
    hidden = ("-e", password, "-e", address["ray_environment"]["RAY_AUTH_TOKEN"], "-e", "pa$$word")
    holders = docker("exec", third, "grep", "-rlF", *hidden, "/data/run").stdout.split()
    assert sorted(holders) == ["/data/run/address.json", "/data/run/secrets.json"]
    assert docker("exec", third, "stat", "-c", "%a", *holders).stdout.split() == ["600", "600"]
    assert password not in docker("logs", third).stderr + docker("logs", second).stderr
    until(lambda: docker("logs", second).stderr.count("joined the Ray cluster") == 2)
