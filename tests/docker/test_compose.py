"""The Compose stack as shipped, with two Ray workers, through the loss of each and a freeze of every kind."""

import json
import os
import secrets
import urllib.error
import urllib.request
from contextlib import suppress

import psutil
import pytest
import yaml

import rollstream as rs
from rollstream.config import load_config
from tests.support.command import write_config, write_jsonl
from tests.support.containers import (
    DOCKER,
    SECRETS,
    TIMEOUT,
    assert_each_once_and_intact,
    docker,
    free_port,
    image,
    need_engine,
    new_secrets,
    readable,
)
from tests.support.waiting import until

pytestmark = [pytest.mark.system, pytest.mark.timeout(2400), pytest.mark.xdist_group("heavy")]

FILES = {"cpu": ["compose.yaml"], "gpu": ["compose.yaml", "compose.gpu.yaml"]}


def rendered(kind, given, expect=0):
    need_engine()
    environment = {name: value for name, value in os.environ.items() if name not in (*SECRETS, "IMAGE")} | given
    files = [word for name in FILES[kind] for word in ("-f", DOCKER / name)]
    return docker("compose", *files, "config", "--format=json", env=environment, expect=expect)


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(missing):
    given = {name: value for name, value in new_secrets().items() if name != missing}
    assert missing in rendered("cpu", given, expect=1).stderr


@pytest.mark.parametrize("kind", FILES)
def test_ports_are_on_loopback_and_every_service_is_watched(kind, monkeypatch):
    given = new_secrets()
    services = json.loads(rendered(kind, given).stdout)["services"]

    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert all(service["restart"] and service["healthcheck"] for service in services.values())
    assert not [name for name, service in services.items() if given["REDIS_PASSWORD"] in str(service["command"])]
    ours = [service for name, service in services.items() if name != "redis"]
    assert len({(service["image"], service["environment"]["ROLLSTREAM_OVERRIDES"]) for service in ours}) == 1

    for name, value in services["scheduler"]["environment"].items():
        monkeypatch.setenv(name, (value or "").replace("$$", "$"))
    config = load_config(DOCKER / "example/run.yaml")
    assert config.engine.kind == {"cpu": "sim", "gpu": "vllm"}[kind]
    assert config.redis == f"redis://:{given['REDIS_PASSWORD']}@redis:6379"


@pytest.fixture
def compose(tmp_path, monkeypatch):
    from testcontainers.compose import DockerCompose

    project, name = tmp_path / "project", f"rs-{secrets.token_hex(4)}"
    project.mkdir()
    write_jsonl(project / "tasks.jsonl", [{"id": f"file{index}", "prompt": "2+2?"} for index in range(8)])
    (project / "grade.py").write_text("def grade(response, task):\n    return 0.5\n")
    write_config(
        project,
        name="composed",
        tasks={"path": "tasks.jsonl", "n": 2},
        engine={"kind": "sim", "count": 2, "args": {"latency": 0.5}},
        sampling={"max_tokens": 8},
        runners={"count": 2, "slots": 4},
        reward={"use": "grade.py:grade", "where": "scorer"},
        training={"groups_per_step": 8},
        scheduler={"heartbeat": 8},
    )
    # By default Ray would take a minute to declare a silent node dead.
    fast_health_checks = {"RAY_health_check_timeout_ms": "4000", "RAY_health_check_failure_threshold": "3"}
    more = {"ray-worker": {"scale": 2}, "ray-head": {"environment": fast_health_checks}}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"services": more}))
    # A port that Docker chose would change when Redis is restarted.
    ports = {"REDIS_PORT": str(free_port()), "GATEWAY_PORT": "0", "UI_PORT": "0"}
    given = {"COMPOSE_PROJECT_NAME": name, "IMAGE": image(), "PROJECT": str(readable(project))}
    given["REDIS_FROZEN_AFTER"] = "8"
    for variable, value in (new_secrets() | ports | given).items():
        monkeypatch.setenv(variable, value)
    stack = DockerCompose(DOCKER, ["compose.yaml", str(tmp_path / "test.yaml")])
    try:
        stack.start()
        yield stack
    finally:
        print(docker(*stack.compose_command_property[1:], "logs", "--tail=25", cwd=DOCKER).stdout)
        docker(*stack.compose_command_property[1:], "down", "--volumes", "--timeout=0", cwd=DOCKER)


def hosts(run, *roles, state="up"):
    """Return each process's host name, which is the start of its container's id."""
    return {
        p["name"]: p["host"] for p in run.status()["processes"] if p["role"] in roles and p.get("state", "up") == state
    }


def fetch(compose, service, port, path, key=""):
    url = f"http://127.0.0.1:{compose.get_service_port(service, port)}{path}"
    with urllib.request.urlopen(urllib.request.Request(url, headers={"Authorization": f"Bearer {key}"})) as reply:
        return reply.read().decode()


def freeze(container, name=None):
    """Stop a service's processes of this name, or all of them, and return how often it has been restarted.

    A health check that happens to be running is no child of the container's init, and is spared.
    """
    before, init = (
        restarts(container),
        psutil.Process(int(docker("inspect", "--format={{.State.Pid}}", container).stdout)),
    )
    for process in (init, *init.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            if name in (None, process.name()):
                process.suspend()
    return before


def restarts(container):
    return int(docker("inspect", "--format={{.RestartCount}}", container).stdout)


def freeze_everything(compose, worker, scheduler):
    """Freeze a worker's raylet and then a container of every other kind, and wait until each has been replaced."""
    freeze(worker, "raylet")
    until(lambda: "its raylet is stopped" in docker("logs", worker).stderr, TIMEOUT)
    services = ("redis", "ray-head", "pipeline", "scorer", "gateway", "feeder", "dashboard")
    containers = {name: compose.get_container(name).ID for name in services} | {"scheduler": scheduler}
    before = {
        container: freeze(container, "gcs_server" if name == "ray-head" else None)
        for name, container in containers.items()
    }
    try:
        until(lambda: all(restarts(container) > count for container, count in before.items()), TIMEOUT)
    except AssertionError as error:
        for name, container in containers.items():
            if restarts(container) == before[container]:
                error.add_note(f"{name} is still frozen:\n{docker('top', container, '-o', 'pid,stat,args').stdout}")
        raise
    assert "its gcs_server is stopped" in docker("logs", containers["ray-head"]).stderr


def test_nothing_is_lost_or_doubled_when_containers_die_freeze_or_are_cut_off(compose):
    network, password = f"{os.environ['COMPOSE_PROJECT_NAME']}_default", os.environ["REDIS_PASSWORD"]
    url = f"redis://:{password}@127.0.0.1:{compose.get_service_port('redis', 6379)}"
    wanted = [f"file{index}" for index in range(8)]

    def actor_hosts():
        found = hosts(run, "engine", "runner")
        return found if len(found) == 4 else None

    def during_work(name, fault):
        batch = [rs.Task(id=f"{name}{index}", prompt=f"{name} {index}", n=2) for index in range(48)]
        wanted.extend(task.id for task in batch)
        submitted = run.submit(batch, name)
        until(lambda: run.status()["running"], TIMEOUT)
        fault()
        assert run.status()["pending"], "the fault came after the work"
        assert submitted.wait(timeout=TIMEOUT).outcomes["delivered"] == 48

    with rs.connect(url, name="composed", timeout=60) as run:
        placed = until(actor_hosts, TIMEOUT)
        one, other = placed["engine-policy-0"], placed["engine-policy-1"]
        assert one != other and (placed["runner-0"], placed["runner-1"]) == (one, other)

        during_work("killed", lambda: docker("kill", one))
        until(lambda: set((actor_hosts() or {}).values()) == {other}, TIMEOUT)
        docker("start", one)
        until(lambda: docker("logs", one).stderr.count("joined the Ray cluster") == 2, TIMEOUT)

        during_work("cut", lambda: docker("network", "disconnect", network, other))
        until(lambda: set((actor_hosts() or {}).values()) == {one}, TIMEOUT)
        docker("network", "connect", network, other)

        (leader,), (standby,) = hosts(run, "scheduler").values(), hosts(run, "scheduler", state="standby").values()
        during_work("led", lambda: docker("kill", leader))
        assert standby in hosts(run, "scheduler").values()
        until(lambda: docker("logs", other).stderr.count("joined the Ray cluster") == 2, TIMEOUT)

        freeze_everything(compose, other, standby)
        during_work("thawed", lambda: None)

        run.end_of_data()
        groups = [group for step in run.reader().steps(timeout=TIMEOUT) for group in step.groups]
        assert_each_once_and_intact(groups, wanted, n=2)
        assert {experience.reward for group in groups for experience in group.experiences} == {0.5}
        assert run.status()["outcomes"]["delivered"] == run.status()["submitted"] == len(wanted)

    script = "rollstream export run.yaml /tmp/out.jsonl >&2 && cat /tmp/out.jsonl"
    rows = map(json.loads, compose.exec_in_container(["sh", "-c", script], "pipeline")[0].splitlines())
    assert sorted(row["task_id"] for row in rows) == sorted(wanted * 2)
    assert compose.exec_in_container(["id", "-u"], "pipeline")[0] == "1000\n"
    assert "composed" in fetch(compose, "dashboard", 8750, "/metrics")
    assert "data" in json.loads(fetch(compose, "gateway", 8010, "/v1/models", os.environ["ROLLSTREAM_GATEWAY_KEY"]))
    with pytest.raises(urllib.error.HTTPError, match="401"):
        fetch(compose, "gateway", 8010, "/v1/models")
    dump = "find /data -type f -exec cat {} + | tr -cd [:alnum:]"
    kept = compose.exec_in_container(["sh", "-c", dump], "pipeline")[0]
    assert not [name for name in SECRETS if os.environ[name] in kept + "".join(compose.get_logs())]
