"""Finding a run's Redis and Ray, and the messages for those that are unusable."""

import asyncio
import json
import socket
from types import SimpleNamespace

import psutil
import pytest
from redis.connection import parse_url

import rollstream as rs
from rollstream.cluster.address import Address, write_address
from rollstream.cluster.ray.environment import loopback_environment
from rollstream.config import load_config
from rollstream.errors import InputError, UnavailableError
from rollstream.stack import listening
from rollstream.stack.preflight import preflight
from rollstream.stack.ray.join import locate, serve_as_node
from rollstream.stack.ray.node import has_local_node
from rollstream.store.client import RedisClient
from rollstream.store.server import hazards
from tests.support.command import write_config


@pytest.mark.parametrize("url", ["redis://me:${SECRET}@${PLACE}/0", "redis://${PLACE}/0?password=${SECRET}"])
def test_a_password_comes_from_the_environment_whatever_it_holds(url, make_config, monkeypatch):
    monkeypatch.setenv("SECRET", "a@b/c:d#e%41 ${PLACE}")
    monkeypatch.setenv("PLACE", "localhost:7000")
    config = load_config(make_config(redis=url))
    parts = parse_url(config.redis)
    assert (parts["password"], parts["host"], parts["port"]) == ("a@b/c:d#e%41 ${PLACE}", "localhost", 7000)
    assert "a%40b" in config.redis and "a%40b" not in repr(config)


def test_a_whole_url_may_be_a_variable_and_an_unset_one_is_named(make_config, monkeypatch):
    with pytest.raises(InputError, match="redis: the environment variable SOME_URL is not set"):
        make_config(redis="${SOME_URL}")
    monkeypatch.setenv("SOME_URL", "redis://:word@localhost")
    assert make_config(redis="${SOME_URL}").redis == "redis://:word@localhost"


def test_overrides_in_the_environment_yield_to_the_command_line(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLSTREAM_OVERRIDES", "seed=1 runners.count=5")
    config = load_config(write_config(tmp_path), ["seed=2"])
    assert (config.seed, config.runners.count) == (2, 5)


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("PING", None),
        ("CONFIG SET appendonly no", "no append-only file"),
        ("CONFIG SET appendfsync everysec", "appendfsync everysec"),
        ("CONFIG SET maxmemory 1gb maxmemory-policy allkeys-lru", "maxmemory-policy allkeys-lru"),
        ("ACL SETUSER default -config", None),
        ("ACL SETUSER default -info", "check yourself"),
    ],
)
async def test_a_redis_that_would_lose_data_is_named(command, said, own_redis):
    own_redis.client().execute_command(*command.split())
    client = RedisClient(own_redis.url, "run", 10)
    found = await hazards(client)
    await client.close()
    assert [said in hazard for hazard in found] == ([True] if said else [])


async def test_connect_waits_for_the_address_and_leaves_a_dead_one(open_store, make_config, redis_url, tmp_path):
    store, config = await open_store(), make_config(redis="embedded")
    connecting = asyncio.ensure_future(rs.connect_async(config, timeout=120))
    for url in (f"unix://{tmp_path}/dead.sock", redis_url):
        assert not (await asyncio.wait([connecting], timeout=0.15))[0]
        write_address(config, Address(redis=url))
    async with await connecting as run:
        assert (await run.status())["name"] == store.name


async def test_a_run_that_does_not_listen_says_so_to_other_hosts(make_config, tmp_path):
    config = make_config(redis="embedded")
    with pytest.raises(UnavailableError, match=r"is not up .* `rollstream up --listen`"):
        await serve_as_node(lambda: locate(config), {}, None, timeout=0)
    write_address(config, Address(f"unix://{tmp_path}/absent.sock", "127.0.0.1:1", loopback_environment(), "other"))
    with pytest.raises(UnavailableError, match="started on other for that machine only"):
        await rs.connect_async(config, timeout=0)
    with pytest.raises(InputError, match="up for its own machine only"):
        locate(config)


def test_a_ray_address_that_is_wrong_fails_before_anything_starts(make_config):
    with pytest.raises(InputError, match="write HOST:PORT"):
        preflight(make_config(ray="ray://localhost:10001"))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(UnavailableError, match=r"cannot reach Ray at 127\.0\.0\.1:\d+: Connection refused"):
            preflight(make_config(ray=f"127.0.0.1:{unused.getsockname()[1]}"))


@pytest.mark.parametrize(
    ("joined", "asked", "expected"),
    [
        ("192.0.2.1:6379", "192.0.2.1:6379", True),
        ("192.0.2.1:6379", "192.0.2.1:6380", False),
        ("192.0.2.1:6379", "192.0.2.2:6379", False),
        ("192.0.2.1:6379", "localhost:6379", False),
        ("192.0.2.9:6379", "localhost:6379", True),
        ("192.0.2.9:6379", "127.0.1.1:6379", True),
        ("[2001:db8::1]:6379", "[2001:db8:0::1]:6379", True),
    ],
)
def test_a_node_of_another_cluster_on_the_same_port_is_not_taken_for_ours(joined, asked, expected, monkeypatch):
    raylet = SimpleNamespace(info={"name": "raylet"}, cmdline=lambda: ["raylet", f"--gcs-address={joined}"])
    monkeypatch.setattr(psutil, "process_iter", lambda _: [raylet])
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"eth0": [SimpleNamespace(address="192.0.2.9")]})
    assert has_local_node(asked) == expected


def test_secrets_and_port_outlast_a_restart_and_differ_between_runs(tmp_path):
    first = listening.prepare(tmp_path, "127.0.0.1")
    assert listening.prepare(tmp_path, "127.0.0.1") == first
    assert listening.prepare(tmp_path / "other", "127.0.0.1").password != first.password != first.token
    with socket.create_server(("127.0.0.1", first.port)):
        assert listening.prepare(tmp_path, "127.0.0.1").port != first.port
    assert json.loads((tmp_path / "secrets.json").read_text())["token"] == first.token


def test_loopback_is_no_address_to_listen_at():
    with pytest.raises(InputError, match="reach"):
        listening.own_address("127.0.0.1")
