"""Scores made-up replies with one part of a reward, under the timeout and the confinement that it has in a run."""

import asyncio
import inspect
import math
import time
import traceback
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rollstream.config import Config
from rollstream.engines.models import with_overrides
from rollstream.episodes.grader import BUILT_IN, RewardPart, fill_messages
from rollstream.errors import RollstreamError, describe
from rollstream.pipeline.scoring.confine import confined
from rollstream.util.bridge import BackgroundBridge
from rollstream.wire import Experience, Sampling, Task
from rollstream.wire.messages import images_in

MAX_CALL_SECONDS = 8.0
"""The longest that a check waits for one call, however long the part's own timeout is."""

_TELLING_FIELDS = {"reference", "data", "prompt", "messages", "id", "row"}
"""The fields of a task from which a reward could know its answer."""
_fields_read: set[str] = set()


class _WatchedTask(Task):
    """A task that notes which of its fields a reward reads, which tells a reward for style from a broken one."""

    def __getattribute__(self, name: str) -> Any:
        _fields_read.add(name)
        return super().__getattribute__(name)


class _CallResult(msgspec.Struct):
    """What one call of a reward came to, in a form that can leave a confined child."""

    value: float = 0
    error: str | None = None
    fields_read: set[str] = set()


class RewardCallError(RollstreamError):
    """A reward raised, timed out or returned no finite number."""

    def __init__(self, cause: str, reply: str, *, timed_out: bool) -> None:
        super().__init__(cause)
        self.reply, self.timed_out = reply, timed_out


class OutOfTimeError(Exception):
    """The check has no time left for another call of this part."""


class ReplyScorer:
    """Calls one part of a reward. It takes the part over, since it lowers its timeout."""

    def __init__(self, config: Config, part: RewardPart) -> None:
        self._part, self._sampling = part, Sampling(**config.sampling.model_dump())
        self.timeout_was_cut = part.config.timeout > MAX_CALL_SECONDS
        part.config = part.config.model_copy(update={"timeout": min(part.config.timeout, MAX_CALL_SECONDS)})
        self.fields_read: set[str] = set()
        """Those of the fields that could give away an answer which the part has read so far."""
        self.deadline = math.inf
        """The monotonic time after which no call starts."""
        self.hurry_at = math.inf
        """The monotonic time from which a trial should make only the calls that it needs."""

    async def score(self, task: Task, reply: str) -> float:
        """Return the part's value for a reply, with its weight's sign. Raises RewardCallError or OutOfTimeError."""
        config, started = self._part.config, time.monotonic()
        if started > self.deadline:
            raise OutOfTimeError
        watched = _WatchedTask(**msgspec.structs.asdict(deepcopy(task)))
        experience = self._experience(task, reply)
        _fields_read.clear()
        try:
            if config.where == "scorer":
                packed = confined(lambda: self._in_child(experience, watched), config.timeout, config.memory, _no_tick)
                call = msgspec.msgpack.decode(packed, type=_CallResult)
            else:
                call = _CallResult(await self._in_process(experience, watched), fields_read=_fields_read)
        except Exception as error:
            call = _CallResult(error=self._describe(error))
        self.fields_read |= call.fields_read & _TELLING_FIELDS
        if call.error or not np.isfinite(call.value):
            timed_out = time.monotonic() - started >= config.timeout
            raise RewardCallError(call.error or f"it returned {call.value}", reply, timed_out=timed_out)
        return call.value / abs(config.weight)

    async def _in_process(self, experience: Experience, task: Task) -> float:
        if not self._part.plugin.is_async:
            return await self._part.score(experience, task)
        # An async function that blocks would stop the timeout too, if that were on the same event loop.
        call = _users_loop().call(self._part.score(experience, task))
        if not (await asyncio.wait([call], timeout=MAX_CALL_SECONDS + 0.5))[0]:
            call.cancel()
            _users_loop.cache_clear()
            raise RollstreamError("it blocks its event loop: await what it waits for, or make it a plain `def`")
        return float(call.result())

    def _describe(self, error: BaseException) -> str:
        """Describe an error, with the last line of the user's reward's file that it passed through."""
        code = getattr(inspect.unwrap(self._part.plugin.function), "__code__", None)
        frames = [f for f in traceback.extract_tb(error.__traceback__) if code and f.filename == code.co_filename]
        if not frames or self._part.config.use in BUILT_IN:
            return describe(error)
        return f"{describe(error)} ({Path(frames[-1].filename).name}, line {frames[-1].lineno})"

    def _in_child(self, experience: Experience, task: Task) -> bytes:
        try:
            call = _CallResult(self._part.score_blocking(experience, task), fields_read=_fields_read)
        except BaseException as error:
            call = _CallResult(error=self._describe(error).encode(errors="replace").decode())
        return msgspec.msgpack.encode(call)

    def _experience(self, task: Task, reply: str) -> Experience:
        """Make up an experience of this reply, with about as many tokens as a tokenizer would give it."""
        length = 1 + len(reply) // 4
        thought, closed, content = reply.partition("</think>")
        experience = Experience(
            prompt_ids=np.zeros(1, np.int32),
            response_ids=np.zeros(length, np.int32),
            logprobs=np.zeros(length, np.float32),
            spans=[(0, length, 0)],
            sampling=with_overrides(self._sampling, task.sampling),
            response=reply,
            reasoning=thought.removeprefix("<think>").strip() if closed else "",
            parsed_content=content.strip() if closed else None,
            media=images_in(task.messages),
        )
        fill_messages(experience, task)
        return experience


@cache
def _users_loop() -> BackgroundBridge:
    """Return the one event loop of all async rewards, whose clients may be bound to it."""
    return BackgroundBridge()


def _no_tick() -> None:
    """Do nothing, since no other process waits to hear that a check is alive."""
