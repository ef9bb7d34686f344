"""A blocking Redis client for RQ, whose commands go through at `maxmemory`.

A result leaves Redis only once it is scored, so scoring must go on when Redis is full. But Redis then refuses RQ's
plain writes and transactions. This client sends each refused one again inside a script, which Redis lets through.
"""

import time
from collections.abc import Sequence
from typing import Any

import msgspec
import redis
from redis.client import Pipeline
from redis.exceptions import ExecAbortError, OutOfMemoryError

from rollstream.store.scripts import script

_Command = tuple[Sequence[Any], dict[str, Any]]


class RelayingRedis(redis.Redis):
    """A client that relays the commands that are refused for lack of memory."""

    def execute_command(self, *args: Any, **options: Any) -> Any:
        try:
            return super().execute_command(*args, **options)  # type: ignore[no-untyped-call]
        except OutOfMemoryError:
            if args[0] in ("EVAL", "EVALSHA"):
                raise
            if args[0] != "BLMOVE":
                return self.relay([(args, options)])[0]
        # A script cannot block, so the wait for a job becomes a poll.
        moved = self.relay([(("LMOVE", *args[1:-1]), options)])[0]
        if moved is None:
            time.sleep(args[-1])
        return moved

    def pipeline(self, transaction: bool = True, shard_hint: Any = None) -> Pipeline:
        pipeline = _RelayingPipeline(self.connection_pool, self.response_callbacks, transaction, shard_hint)
        pipeline.owner = self
        return pipeline

    def relay(self, commands: Sequence[_Command]) -> list[Any]:
        """Run commands as one script, and return their replies as redis-py would."""
        args = msgspec.msgpack.encode({"lengths": [len(words) for words, _ in commands]})
        payloads = [word for words, _ in commands for word in words]
        # RQ's keys go undeclared. Only a cluster would need them, and RQ does not run on one.
        replies: Any = self.eval(script("relay").source, 0, args, *payloads)
        return [
            callback(reply, **options) if (callback := self.response_callbacks.get(words[0])) else reply
            for reply, (words, options) in zip(replies, commands, strict=True)
        ]


class _RelayingPipeline(Pipeline):
    """A transaction that is relayed whole. That drops its WATCH, which RQ needs only for jobs that depend on others."""

    owner: RelayingRedis

    def annotate_exception(self, exception: Exception, number: int, command: Sequence[Any]) -> None:
        # redis-py would format each refused job's whole payload, which costs more than to send it.
        super().annotate_exception(exception, number, command[:2])  # type: ignore[no-untyped-call]

    def execute(self, raise_on_error: bool = True) -> list[Any]:
        commands = list(self.command_stack)
        try:
            return super().execute(raise_on_error)
        except (OutOfMemoryError, ExecAbortError) as error:
            if isinstance(error, ExecAbortError) and "OOM" not in str(error):
                raise
        return self.owner.relay(commands)
