"""A whole run on an external Redis: TLS only, an ACL user, and a restart in the middle."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import rollstream as rs
from rollstream.store.client import RedisClient
from rollstream.store.server import hazards
from tests.support.command import rollstream, write_config
from tests.support.containers import (
    REDIS_IMAGE,
    TIMEOUT,
    assert_each_once_and_intact,
    free_port,
    need_engine,
    readable,
)
from tests.support.rig import tasks
from tests.support.waiting import until

pytestmark = [pytest.mark.system, pytest.mark.timeout(1200), pytest.mark.xdist_group("heavy")]

PASSWORD = "p@ss/w0rd#of:the%user"
SETTINGS = f"""
port 0
tls-port 6379
tls-cert-file /settings/cert.pem
tls-key-file /settings/key.pem
tls-auth-clients no
dir /tmp
appendonly yes
appendfsync always
user default off ~* &* +@all
user admin on >admin +@all
user rollout on >{PASSWORD} ~rs:* ~rq:* &rq:* +@all -@admin -flushall -flushdb
"""


@pytest.fixture
def redis_container(tmp_path):
    need_engine()
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import LogMessageWaitStrategy

    folder, port = tmp_path / "settings", free_port()
    folder.mkdir()
    (folder / "redis.conf").write_text(SETTINGS)
    certificate = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    files = ["-keyout", folder / "key.pem", "-out", folder / "cert.pem"]
    subprocess.run(["openssl", *certificate.split(), *files], check=True, capture_output=True)
    container = DockerContainer(REDIS_IMAGE, command="redis-server /settings/redis.conf")
    container.with_volume_mapping(readable(folder), "/settings").waiting_for(LogMessageWaitStrategy("Ready to accept"))
    container.ports["6379"] = ("127.0.0.1", port)  # A port that Docker chose would change at the restart.
    with container:
        yield container, f"rediss://rollout:${{REDIS_PASSWORD}}@127.0.0.1:{port}?ssl_ca_certs={folder}/cert.pem"


def test_the_trainer_gets_every_group_once_across_a_restart(redis_container, ray_address, tmp_path, monkeypatch):
    container, url = redis_container
    config = write_config(
        tmp_path,
        redis=url,
        ray=ray_address,
        engine={"kind": "sim", "args": {"latency": 0.2}},
        sampling={"max_tokens": 8},
        runners={"count": 1, "slots": 16},
        training={"groups_per_step": 8},
    )
    monkeypatch.setenv("REDIS_PASSWORD", "not-the-password")
    refusal = rollstream("run", config, expect=1).stderr
    assert "refuses us" in refusal and "not-the-password" not in refusal
    monkeypatch.setenv("REDIS_PASSWORD", PASSWORD)
    groups, batch = [], tasks(160, n=2)

    def train():
        with rs.connect(config) as run:
            for step in run.reader().steps(timeout=TIMEOUT):
                groups.extend(step.groups)
                step.ack()

    with ThreadPoolExecutor() as pool, rs.start(config) as run:
        run.submit(batch[:80])
        trainer = pool.submit(train)
        until(lambda: groups or trainer.done(), TIMEOUT)
        run.submit(batch[80:120])
        assert run.status()["pending"]
        container.get_wrapped_container().kill()
        container.get_wrapped_container().start()
        run.submit(batch[120:])
        run.end_of_data()
        trainer.result()
        status = run.status()

    assert_each_once_and_intact(groups, [task.id for task in batch], n=2)
    assert status["submitted"] == status["outcomes"]["delivered"] == 160
    written = b"".join(path.read_bytes() for path in (tmp_path / "runs").rglob("*") if path.is_file())
    assert b"waiting for Redis at rediss://rollout:***@" in written
    assert b"w0rd" not in written + str(status).encode()


async def test_a_disabled_default_user_that_would_cost_the_data_is_named(redis_container):
    client = RedisClient(redis_container[1].replace("rollout:${REDIS_PASSWORD}", "admin:admin"), "run", 60)
    assert await hazards(client) == []
    await client.call("ACL", "SETUSER", "default", "reset")
    found, server = await hazards(client), await client.call("INFO")
    await client.close()
    affected = server["redis_version"].startswith("7.") and "valkey_version" not in server
    assert ["user default off ~* &* +@all" in hazard for hazard in found] == [True] * affected
