"""The Redis client. Every write is safe to repeat, so it handles any outage by sending the command again."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from rollstream.errors import FencedError, InputError, RefusedError, StoreFullError, UnavailableError
from rollstream.store.keys import Key, prefix
from rollstream.store.scripts import script
from rollstream.util.formatting import size
from rollstream.util.logs import redact
from rollstream.wire.codec import Payload

log = logging.getLogger(__name__)

StreamEntry = tuple[bytes, dict[bytes, bytes]]

_COMMAND_TIMEOUT = 15
_MAX_BLOCK_SECONDS = 5
# These errors pass: a slow script, a full disk, a failover in progress, a wipe that the pipeline has yet to restore.
_TRANSIENT_ERRORS = ("BUSY ", "MISCONF", "MASTERDOWN", "NOREPLICAS", "UNBLOCKED", "NORUN", "NOGROUP")
_REFUSED_AFTER = 12
"""How often in a row Redis must close the connection on a command, and answer a PING, for that to count as a refusal.

Redis gives no reason, or one that is lost with the connection, when a command or its reply is past one of its limits.
"""


class RollbackGuard:
    """Tells a process that what it has read from Redis may no longer be true.

    After any outage a reply may have been lost, or Redis may have restarted from an earlier state. So code that acts on
    several reads takes a guard before the first, and starts over from Redis if the guard has `tripped`.
    """

    def __init__(self, client: "RedisClient") -> None:
        self._client, self._outages = client, client.outages

    @property
    def tripped(self) -> bool:
        return self._client.outages != self._outages


class RedisClient:
    """A client for one run's keys, which retries commands through an outage."""

    def __init__(self, url: str, name: str, retry_timeout: float | None) -> None:
        """Create the client, which connects on first use.

        `retry_timeout` is the seconds of outage after which a call raises UnavailableError. Services pass None: they
        log and retry for ever, also while Redis or the disk is full.
        """
        self.url, self.name, self.retry_timeout = url, name, retry_timeout
        self.outages = 0
        """How often a command has failed to reach Redis. `RollbackGuard` compares it."""
        self._prefix = prefix(name)
        try:
            # redis-py must not retry, since every outage has to be counted. Its pool would raise at 100 connections.
            self._redis = Redis.from_url(
                url,
                protocol=2,
                retry=Retry(NoBackoff(), 0),
                max_connections=1 << 31,
                socket_connect_timeout=3,
                socket_read_size=1 << 20,
            )
        except ValueError as error:
            raise InputError(redact(f"{url} is not a Redis URL: {error}")) from None
        # redis-py's own timeout starts a task for each write, and before Python 3.12 can swallow a cancellation.
        settings = self._redis.connection_pool.connection_kwargs
        self._timeout, settings["socket_timeout"] = settings.get("socket_timeout") or _COMMAND_TIMEOUT, None

    def rollback_guard(self) -> RollbackGuard:
        return RollbackGuard(self)

    def key(self, name: Key, owner: str = "") -> str:
        """Return the run's key of that name. `owner` picks one of a family of keys, such as `Key.SCORES`."""
        return f"{self._prefix}{name}:{owner}" if owner else self._prefix + name

    async def call(self, *command: Any) -> Any:
        """Send one command and return its reply, retrying as `retry_timeout` allows.

        Raises RefusedError if Redis is up, and this command is past one of its limits.
        """
        since, delay, warn_after, closes = time.monotonic(), 0.01, 0.0, 0
        while True:
            full = False
            try:
                return await self._execute(command)
            except (exceptions.AuthenticationError, exceptions.NoPermissionError) as error:
                raise UnavailableError(redact(f"Redis at {self.url} refuses us: {error}")) from None
            except exceptions.OutOfMemoryError:
                full, cause = True, "Redis is out of memory and takes no new tasks until some finish"
            except (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.ReadOnlyError, OSError) as error:
                cause, closes = str(error), closes + 1 if await self._closed_while_up(command, error) else 0
                if closes == _REFUSED_AFTER:
                    raise self._refusal(command, "it closes the connection each time") from None
            except exceptions.ResponseError as error:
                if full := (cause := str(error)).startswith("FULL "):
                    cause = f"{cause.removeprefix('FULL ')}, so the run takes no new tasks"
                elif cause.startswith("Protocol error"):
                    raise self._refusal(command, cause) from None
                elif not cause.startswith(_TRANSIENT_ERRORS):
                    raise
            if full and self.retry_timeout is not None:
                raise StoreFullError(cause)
            self.outages += not full
            waited = time.monotonic() - since
            if self.retry_timeout is not None and waited >= self.retry_timeout:
                raise UnavailableError(redact(f"cannot reach Redis at {self.url}: {cause}"))
            if waited >= warn_after + 1:
                warn_after = waited + 10
                log.warning("waiting for Redis at %s (%.0f s so far): %s", redact(self.url), waited, cause)
            await asyncio.sleep(delay)
            delay = min(delay * 2, 0.25)

    async def _closed_while_up(self, command: Sequence[Any], error: Exception) -> bool:
        """Return whether Redis closed the connection on a command, and yet answers another."""
        closed = isinstance(error, exceptions.ConnectionError | ConnectionError) and "max number" not in str(error)
        # A proxy may close a connection that waits in a blocking read, which is no refusal.
        if not closed or "BLOCK" in command:
            return False
        try:
            return bool(await self._execute(["PING"]))
        except (exceptions.RedisError, OSError):
            return False

    def _refusal(self, command: Sequence[Any], cause: str) -> RefusedError:
        sent = size(sum(len(word) for word in command if isinstance(word, str | Payload)))
        return RefusedError(
            redact(
                f"Redis at {self.url} is up, and refuses a command of {sent} ({cause}): raise its proto-max-bulk-len, "
                "client-query-buffer-limit or client-output-buffer-limit, or the limit of a proxy in front of it"
            )
        )

    async def _execute(self, command: Sequence[Any]) -> Any:
        try:
            async with asyncio.timeout(self._timeout):
                return await self._redis.execute_command(*command)
        except TimeoutError:
            raise exceptions.TimeoutError(f"no answer within {self._timeout:g} s") from None
        except exceptions.ReadOnlyError:
            # A failover has made this server a replica, and only a new connection can reach the new primary.
            await self._redis.connection_pool.update_active_connections_for_reconnect()
            await self._redis.connection_pool.disconnect(inuse_connections=False)
            raise

    async def run(
        self, name: str, args: object, payloads: Sequence[Payload] = (), more_keys: Sequence[str] = ()
    ) -> Any:
        """Run a Lua script, named as `scripts.py` describes, and return its reply."""
        lua = script(name)
        keys = (*map(self.key, lua.keys), *more_keys)
        rest = (len(keys), *keys, msgspec.msgpack.encode(args), *payloads)
        try:
            return await self.call("EVALSHA", lua.sha, *rest)
        except exceptions.NoScriptError:
            return await self.call("EVAL", lua.source, *rest)

    async def run_as_leader(self, name: str, args: object, payloads: Sequence[bytes] = ()) -> list[Any]:
        """Run a script that checks the scheduler's epoch. Raises FencedError if another scheduler leads."""
        code, *reply = await self.run(name, args, payloads)
        if code == b"deposed":
            raise FencedError("another scheduler leads this run now")
        return list(reply)

    async def read(
        self, stream: Key, after: int | bytes, *, count: int, wait: float = 0, owner: str = ""
    ) -> list[StreamEntry]:
        """Return the stream entries after `after`. If there are none, wait up to `wait` seconds, but at most five."""
        reply = await self.call("XREAD", "COUNT", count, *block(wait), "STREAMS", self.key(stream, owner), after)
        return list(reply[0][1]) if reply else []

    async def keys(self) -> list[str]:
        """List every key of the run."""
        cursor, found = None, list[str]()
        while cursor != 0:
            cursor, some = await self.call("SCAN", cursor or 0, "MATCH", f"{self._prefix}*", "COUNT", 1000)
            found += [key.decode() for key in some]
        return found

    async def counter(self, name: str) -> int:
        """Return a counter of the run's `meta` hash, or 0 if it is not set."""
        return int(await self.call("HGET", self.key(Key.META), name) or 0)

    async def close(self) -> None:
        await self._redis.aclose()


def block(seconds: float) -> tuple[str | int, ...]:
    """Return the arguments that make a stream read block, for less time than the socket's timeout."""
    return ("BLOCK", max(1, int(min(seconds, _MAX_BLOCK_SECONDS) * 1000))) if seconds > 0 else ()


def number_of(entry_id: bytes) -> int:
    """Return the number in a stream entry's id: 7 for `7-0`."""
    return int(entry_id.partition(b"-")[0])
