"""Direct connections to an actor on the same machine."""

import asyncio
import socket
import sys
import threading

import pytest

from rollstream.cluster import direct
from rollstream.cluster.handles import ActorLostError
from rollstream.cluster.ids import ActorId
from rollstream.cluster.local import LocalActor
from rollstream.errors import PermanentError, RollstreamError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has abstract sockets")


class Target:
    def __init__(self):
        self.listener = direct.DirectListener(lambda method, args, kwargs: getattr(self, method)(*args, **kwargs))
        self.seen, self.holding, self.released = [], asyncio.Event(), asyncio.Event()
        self.changes = {}

    async def endpoint(self):
        return (await self.listener.open())._replace(**self.changes)

    async def echo(self, value):
        self.seen.append(value)
        return value

    async def hold(self):
        self.holding.set()
        await self.released.wait()
        return "released"

    async def fail(self, error):
        raise error

    async def unpicklable(self):
        return threading.Lock()

    async def fail_unpicklably(self):
        raise PermanentError(threading.Lock())

    async def close(self):
        self.released.set()
        self.listener.close()


@pytest.fixture
async def actor():
    yield (actor := LocalActor(ActorId.parse("runner-0.1"), Target()))
    await actor.target.close()


@pytest.fixture
async def handle(actor):
    handle = await direct.connect(actor)
    assert handle.is_direct
    yield handle
    handle.disconnect()


async def test_calls_of_any_size_start_in_order_and_none_waits_for_another(actor, handle):
    held, values = handle.remote.hold(), [b"x" * 10_000_000, None, *range(50)]
    assert await asyncio.gather(*[handle.remote.echo(value=value) for value in values]) == values == actor.target.seen
    actor.target.released.set()
    assert await held == "released"


async def test_a_call_that_fails_or_is_cancelled_leaves_the_connection_usable(actor, handle):
    with pytest.raises(PermanentError, match="refused"):
        await handle.remote.fail(PermanentError("refused"))
    with pytest.raises(RollstreamError, match="CancelledError"):
        await handle.remote.fail(asyncio.CancelledError())
    with pytest.raises(RollstreamError, match="cannot pickle"):
        await handle.remote.unpicklable()
    with pytest.raises(RollstreamError, match="cannot pickle"):
        await handle.remote.fail_unpicklably()
    handle.remote.hold().cancel()
    actor.target.released.set()
    assert await handle.remote.echo(1) == 1


@pytest.mark.parametrize(("alive", "cause"), [(False, "was killed"), (True, "the connection to runner-0.1 broke")])
async def test_a_broken_connection_fails_every_call_with_the_clusters_cause(actor, handle, alive, cause):
    held = handle.remote.hold()
    await actor.target.holding.wait()
    actor.alive = alive
    handle._writer.write_eof()
    with pytest.raises(ActorLostError, match=cause):
        await held
    with pytest.raises(ActorLostError, match=cause):
        await handle.remote.echo(1)


async def test_disconnecting_fails_the_open_calls(handle):
    held = handle.remote.hold()
    handle.disconnect()
    with pytest.raises(ActorLostError, match="is gone"):
        await held


@pytest.mark.parametrize("field", ["path", "caller_secret", "actor_secret"])
async def test_calls_stay_on_the_cluster_without_the_socket_or_either_secret(actor, field):
    endpoint = await actor.target.endpoint()
    actor.target.changes = {field: endpoint.path + "-absent" if field == "path" else bytes(32)}
    assert await direct.connect(actor) is actor


async def test_connecting_ends_if_only_a_dead_actors_child_holds_its_socket(actor, monkeypatch):
    monkeypatch.setattr(direct, "_HANDSHAKE_SECONDS", 0.01, raising=False)
    actor.target.changes = {"path": (await actor.target.endpoint()).path + "-inherited"}
    with socket.socket(socket.AF_UNIX) as inherited:
        inherited.bind(actor.target.changes["path"])
        inherited.listen()
        assert await direct.connect(actor) is actor


@pytest.mark.vllm
def test_calls_are_direct_on_the_event_loop_that_vllm_installs():
    import uvloop

    async def call():
        actor = LocalActor(ActorId.parse("runner-0.1"), Target())
        handle = await direct.connect(actor)
        assert handle.is_direct and await handle.remote.echo(1) == 1
        handle.disconnect()
        await actor.kill()

    uvloop.run(call())
