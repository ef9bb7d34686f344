"""The Redis client under cancellation, a frozen server and a failing script."""

import asyncio
import signal

import pytest
from redis.exceptions import ResponseError

from rollstream.errors import RefusedError, UnavailableError
from rollstream.store import scripts
from rollstream.store.client import RedisClient
from tests.support.waiting import eventually


@pytest.fixture
async def client(own_redis):
    client = RedisClient(own_redis.url + "?socket_timeout=0.5", "run", retry_timeout=0)
    yield client
    await client.close()


async def test_a_cancelled_command_leaves_its_reply_to_no_other(client, own_redis):
    blocked = asyncio.create_task(client.call("BLPOP", "list", 0))
    await eventually(lambda: own_redis.client().info("clients")["blocked_clients"])
    blocked.cancel()
    await asyncio.wait([blocked])
    own_redis.client().rpush("list", "late")
    assert blocked.cancelled()
    assert await client.call("ECHO", "mine") == b"mine"


async def test_a_frozen_server_is_unavailable_and_its_late_reply_is_dropped(client, own_redis):
    await client.call("PING")
    own_redis.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(UnavailableError, match=r"no answer within 0\.5 s"):
            await client.call("ECHO", "late")
    finally:
        own_redis.process.send_signal(signal.SIGCONT)
    client.retry_timeout = 60
    assert await client.call("ECHO", "mine") == b"mine"


async def test_counters_match_what_a_script_wrote_before_it_failed(client, monkeypatch):
    read_lua, failing = scripts.read_lua, "--runs without the run\nadd('n', 2) add('n', 3) call('INCR', K.meta, 1)\n"
    monkeypatch.setattr(
        scripts, "read_lua", lambda name, *rest: failing if name == "failing" else read_lua(name, *rest)
    )
    client.retry_timeout = 60
    with pytest.raises(ResponseError, match="Wrong number of args"):
        await client.run("failing", {})
    assert await client.counter("n") == 5


async def test_a_server_that_has_become_a_replica_is_connected_to_again(client):
    before = await client.call("CLIENT ID")
    with pytest.raises(UnavailableError, match="now a replica"):
        await client.call("EVAL", "return redis.error_reply('READONLY now a replica')", 0)
    assert await client.call("CLIENT ID") != before


async def test_a_connection_that_was_in_use_at_a_failover_is_not_used_again(client, own_redis):
    client._timeout = 60
    before = await client.call("CLIENT ID")
    blocked = asyncio.create_task(client.call("BLPOP", "list", 0))
    await eventually(lambda: own_redis.client().info("clients")["blocked_clients"])
    with pytest.raises(UnavailableError, match="now a replica"):
        await client.call("EVAL", "return redis.error_reply('READONLY now a replica')", 0)
    own_redis.client().rpush("list", "item")
    await blocked
    assert await client.call("CLIENT ID") != before


async def test_hundreds_of_commands_can_wait_at_once(client, own_redis):
    client._timeout = 60
    waiting = asyncio.gather(*(client.call("BLPOP", "list", 0) for _ in range(200)))
    await eventually(lambda: own_redis.client().info("clients")["blocked_clients"] == 200 or waiting.done())
    own_redis.client().rpush("list", *range(200))
    assert len({value for _, value in await waiting}) == 200


@pytest.mark.parametrize("limit", ["proto-max-bulk-len", "client-query-buffer-limit"])
async def test_a_command_past_a_limit_of_redis_is_refused_and_not_sent_for_ever(client, own_redis, limit, monkeypatch):
    monkeypatch.setattr("rollstream.store.client._REFUSED_AFTER", 3)
    own_redis.client().config_set(limit, "1mb")
    client.retry_timeout = None
    with pytest.raises(RefusedError, match=r"is up, and refuses a command of 8 MiB .* raise its proto-max-bulk-len"):
        await client.call("SET", "key", bytes(8 << 20))
    assert await client.call("ECHO", "mine") == b"mine"
