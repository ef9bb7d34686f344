"""The operations of an agent on a sample: open it, call the model, and finish it.

Nothing here depends on HTTP, apart from the status codes of errors.
"""

import asyncio
import secrets
import time
from contextlib import suppress
from itertools import chain
from typing import Annotated, Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import msgspec

from rollstream.config import Config
from rollstream.config.root import workflows_of
from rollstream.engines.models import with_overrides
from rollstream.errors import InputError, PermanentError
from rollstream.protocols.calls import HttpError, ModelCall, ModelReply, OnDelta, Refusal
from rollstream.protocols.mailbox import DeltaCodec, PostedCall, decode_answer, encode_call
from rollstream.store import Store
from rollstream.store.episodes.agent_sessions import (
    NAMED_GROUP_PREFIX,
    AgentSessions,
    AgentVerdict,
    OpenedSample,
    digest,
    queue_of,
)
from rollstream.util.aio import wait_for
from rollstream.util.loading import suggest
from rollstream.wire import Kind, Sampling, Task, encode_task

T = TypeVar("T")

_POLL_INTERVAL = 1.0
_LARGEST_FLOAT32 = 3e38


class CallIdentity(NamedTuple):
    """What tells whether a call has been made before."""

    key: str | None = None
    """The agent's idempotency key."""
    body: bytes = b""
    """The request as it was sent."""
    is_retry: bool = False
    """Whether the agent says that it has sent this `body` before."""


class NamedGroup(msgspec.Struct, forbid_unknown_fields=True):
    """A task that the agent defines itself. Every request that names its id must describe it in the same way."""

    id: Annotated[str, msgspec.Meta(min_length=1, max_length=500)]
    n: int = 1
    kind: Kind = "train"
    reference: str | None = None
    reward: str | None = None
    data: dict[str, Any] = {}
    sampling: dict[str, Any] = {}


class OpenRequest(msgspec.Struct, forbid_unknown_fields=True):
    """The body of `POST /samples`. Without a `group`, it asks for a sample of the run's own tasks."""

    group: NamedGroup | None = None
    wait: Annotated[float, msgspec.Meta(ge=0, le=3600)] = 30
    """Seconds to wait for a sample."""


def parse_body(body: bytes, type_: type[T]) -> T:
    """Decode a JSON body, taking an empty one for `{}`. Raises InputError if it does not fit the type."""
    try:
        return msgspec.json.decode(body or b"{}", type=type_)
    except (ValueError, RecursionError) as error:
        raise InputError(f"bad request: {error}") from None


class Samples:
    """Carries out agents' requests through Redis, where the runner that has the sample's lease answers them."""

    def __init__(self, config: Config, store: Store) -> None:
        self._config, self._store, self.sessions = config, store, AgentSessions(store.client)
        self._poll_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def open(self, request: OpenRequest, key: str | None) -> tuple[str, OpenedSample]:
        """Wait for a runner to offer a sample, and open it. The same idempotency `key` gets the same sample."""
        batch = await self._submit(request.group) if request.group else None
        queue, deadline = queue_of(batch), time.monotonic() + request.wait
        sample_id = digest(f"{self._store.id} {queue} {key or secrets.token_hex(16)}".encode(errors="replace"))
        if opened := await self._take(sample_id, batch):
            return sample_id, opened
        # Only one waiter per queue polls, so that an offer does not send every waiting agent to Redis.
        poll_lock = self._poll_locks.setdefault(queue, asyncio.Lock())
        with suppress(TimeoutError):
            async with asyncio.timeout(request.wait) as limit, poll_lock:
                limit.reschedule(None)  # A timeout in the middle of `_take` would open a sample for nobody.
                with self.sessions.watch(f"offers:{queue}") as changed:
                    while (left := deadline - time.monotonic()) > 0:
                        if opened := await self._take(sample_id, batch):
                            return sample_id, opened
                        await wait_for(changed, min(left, _POLL_INTERVAL))
        raise HttpError(503, "no_sample_yet", await self._why_no_sample(request.group))

    async def _take(self, sample_id: str, batch: str | None) -> OpenedSample | None:
        """Open the oldest sample on offer. Returns None if there is none yet, and raises if none can come."""
        if not (opened := await self.sessions.open(sample_id, queue_of(batch))):
            await self._check_more_may_come(batch)
        return opened

    async def _submit(self, group: NamedGroup) -> str:
        """Submit a named group as a batch of one task, and return the batch's id."""
        rewards = self._config.reward
        if group.reward is not None and group.reward not in rewards:
            raise InputError(f"the config lists no reward {group.reward!r}: {suggest(group.reward, rewards)}")
        try:
            with_overrides(Sampling(), group.sampling)
        except PermanentError as error:
            raise InputError(str(error)) from None
        fields = msgspec.structs.asdict(group)
        kind, batch = fields.pop("kind"), NAMED_GROUP_PREFIX + group.id
        await self._store.batches.submit(batch, [Task(workflow="outside", **fields)], kind)
        return batch

    async def _check_more_may_come(self, batch: str | None) -> None:
        """Raise if no more samples will be offered from this batch or, without a batch, from the run's tasks."""
        if batch:
            if (record := await self._store.batches.get(batch)) and not record.pending:
                outcome = max(record.outcomes, key=record.outcomes.__getitem__)
                raise HttpError(
                    410, "group_ended", f"group {batch.removeprefix(NAMED_GROUP_PREFIX)!r} has ended as {outcome}"
                )
            return
        if "outside" not in workflows_of(self._config).values():
            raise InputError("this run has no tasks to lease: name a `group`, or set `workflow: outside` in its config")
        ledger = await self._store.ledger()
        if ledger.ended and not ledger.pending:
            raise HttpError(410, "no_more_tasks", "every task has ended, and no more will come")

    async def _why_no_sample(self, group: NamedGroup | None) -> str:
        ledger = await self._store.ledger()
        if not ledger.leading:
            return "no scheduler is leading this run"
        if ledger.held:
            return f"training tasks are held back ({ledger.held}): see `rollstream status`"
        if ledger.queued:
            return "tasks are queued, and no runner has a free slot yet"
        return (
            f"all {group.n} samples of group {group.id!r} are taken" if group else "no sample is waiting for an agent"
        )

    async def call(
        self, sample_id: str, call: ModelCall, on_delta: OnDelta | None = None, identity: CallIdentity | None = None
    ) -> ModelReply | Refusal:
        """Pass a call to the sample's runner, and wait for its answer or for the sample's deadline.

        A call whose `identity` is that of an earlier one gets that call's answer, and its deltas from the first.
        """
        given_key, body, is_retry = identity or CallIdentity()
        # Agents count the tokens of the very request that they send next.
        kind = "count" if call.count_only else ""
        key = digest(f"{kind}key {given_key or secrets.token_hex(16)}".encode(errors="replace"))
        request = encode_call(PostedCall(call, digest(f"{sample_id} {key}".encode()), stream=bool(on_delta)))
        body_digest, deltas = digest(kind.encode() + body), DeltaCodec()
        with self.sessions.watch(sample_id) as changed:
            while True:
                guard, seen = self._store.client.rollback_guard(), 0
                number, answer = await self.sessions.call(sample_id, request, key, body_digest, is_retry)
                if on_delta:
                    changed.set()  # A retry has deltas waiting already.
                while not answer and not guard.tripped:
                    await wait_for(changed, _POLL_INTERVAL)
                    answer, stored = await self.sessions.answer_to(sample_id, number, seen if on_delta else None)
                    seen += len(stored)
                    if on_delta and not guard.tripped:
                        for piece in chain.from_iterable(map(deltas.decode, stored)):
                            await on_delta(piece)
                # After an outage the call is made again, since Redis may have lost it and given its number away.
                if not guard.tripped:
                    return decode_answer(answer)

    async def finish(self, sample_id: str, verdict: AgentVerdict) -> bool:
        """End a sample with the agent's reward or error. Returns whether the same verdict was accepted before."""
        rewarded = verdict.error is None
        if not rewarded and verdict.reward is not None:
            raise InputError("give a reward or an error, not both")
        if rewarded and verdict.reward is None and not self._config.reward:
            raise InputError("give a `reward`: the config has none to score this sample with")
        rewards = verdict.reward if isinstance(verdict.reward, list) else [verdict.reward or 0]
        if any(abs(reward) > _LARGEST_FLOAT32 for reward in rewards):
            raise InputError("a reward must fit a 32-bit float")
        # An `info` that cannot be stored is refused now, while the agent can still correct it.
        encode_task(Task(id="info", data=verdict.info))
        turns = len(verdict.reward) if isinstance(verdict.reward, list) else None
        packed = msgspec.json.encode(verdict, order="sorted")
        code, found = await self.sessions.finish(sample_id, packed, rewarded=rewarded, turns=turns)
        if code == "conflict":
            raise HttpError(409, "already_finished", "this sample already has a different result, which is final")
        if code == "turns":
            raise InputError(
                f"there are {turns} rewards for {found} turns" if found else "the model has not replied yet"
            )
        return code == "repeat"
