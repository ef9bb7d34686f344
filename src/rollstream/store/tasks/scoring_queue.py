"""The run's RQ queue, and the streams on which scorers report back. These calls block, as RQ's do.

Jobs are JSON. RQ's keys are under its own prefix, so the queue's name carries the run's name. A job is only a
request: the result that it is for stays in the results stream, and its asker sends it again if it goes missing.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from rq import Queue, SimpleWorker
from rq.exceptions import DequeueTimeout, InvalidJobOperation, NoSuchJobError
from rq.job import Job
from rq.serializers import JSONSerializer
from rq.timeouts import BaseDeathPenalty

from rollstream.errors import FormatError
from rollstream.store.client import RedisClient
from rollstream.store.keys import Key
from rollstream.util import formats
from rollstream.wire.failure import Failure

FUNCTION = "rollstream.score"
"""The one name that a job may call. It is looked up nowhere: the scorer supplies the function."""
OUTAGE = (redis.RedisError, OSError)

_INBOX_TTL = 30
_TEND_EVERY = 60
_BLOCK: Any = 0.25  # RQ declares whole seconds, and passes on to Redis what it is given.


class ScoreRequest(msgspec.Struct):
    asker: str
    reward: str
    part: str
    group: bytes
    """The task, with the one experience to score."""
    format: int = formats.SCORER_JOB.version


class ScoreReport(msgspec.Struct, omit_defaults=True):
    """A scorer's report on a job. With neither a value nor a failure, it says that the job is running."""

    job: str = ""
    value: float | None = None
    metrics: dict[str, float] = {}
    # The stored format has a failure's fields at the top level.
    _message: str = msgspec.field(default="", name="error")
    _traceback: str = msgspec.field(default="", name="traceback")
    _permanent: bool = msgspec.field(default=False, name="permanent")

    @staticmethod
    def of(failure: Failure) -> "ScoreReport":
        return ScoreReport(_message=failure.message, _traceback=failure.traceback, _permanent=failure.permanent)

    @property
    def failure(self) -> Failure | None:
        return Failure(self._message, self._traceback, self._permanent) if self._message else None


class _NoPenalty(BaseDeathPenalty):
    """RQ's own timeout is a signal, which only the main thread may set up."""

    def setup_death_penalty(self) -> None: ...

    def cancel_death_penalty(self) -> None: ...


class ScoringQueue:
    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._redis = redis.Redis.from_url(
            client.url, protocol=2, retry=Retry(NoBackoff(), 1), socket_timeout=15, socket_connect_timeout=3
        )
        self.queue = Queue(f"rollstream-{client.name}", self._redis, serializer=JSONSerializer)

    def _inbox(self, asker: str) -> str:
        return self._client.key(Key.SCORES, asker)

    def send(self, asker: str, requests: Mapping[str, ScoreRequest], withdrawn: Sequence[str]) -> None:
        """Queue jobs by id and delete others. It also keeps the asker's inbox alive, which expires with the asker."""
        with self._redis.pipeline() as pipeline:
            pipeline.multi()  # Or RQ would begin it, after our commands.
            pipeline.xadd(self._inbox(asker), {"report": msgspec.msgpack.encode(ScoreReport())})
            pipeline.expire(self._inbox(asker), _INBOX_TTL)
            for job_id, request in requests.items():
                # No RQ timeout: that is an exception which a reward could swallow. The scorer kills instead.
                args = [msgspec.to_builtins(request)]
                job = self.queue.create_job(
                    FUNCTION,
                    args,
                    timeout=-1,
                    result_ttl=0,
                    failure_ttl=60,
                    job_id=job_id,
                    description=f"reward {request.part}",
                )
                self.queue.enqueue_job(job, pipeline=pipeline)
            pipeline.execute()
        for job_id in withdrawn:
            with suppress(NoSuchJobError, InvalidJobOperation):
                Job.fetch(job_id, self._redis, JSONSerializer).delete()

    def queued(self) -> set[str]:
        return set(self.queue.get_job_ids())

    async def reports(self, asker: str, after: bytes) -> tuple[bytes, list[ScoreReport]]:
        """Wait a while for the reports that follow a cursor. Returns the next cursor with them."""
        entries = await self._client.read(Key.SCORES, after, count=512, wait=5, owner=asker)
        if not entries:
            return after, []
        await self._client.call("XTRIM", self._inbox(asker), "MINID", entries[-1][0])
        return entries[-1][0], [msgspec.msgpack.decode(fields[b"report"], type=ScoreReport) for _, fields in entries]

    def report(self, asker: str, report: ScoreReport) -> bool:
        """Returns False where the asker is gone."""
        return bool(self._redis.xadd(self._inbox(asker), {"report": msgspec.msgpack.encode(report)}, nomkstream=True))

    def work(self, perform: Callable[[str, ScoreRequest], None], stopping: threading.Event) -> None:
        """Be an RQ worker that hands requests to `perform`, and runs nothing else that a job may name.

        RQ's own loop takes over the process's signals and looks at no event, so this drives its steps.
        """

        class ScoringJob(Job):
            success_callback = failure_callback = stopped_callback = None

            def _execute(self) -> None:
                if self.func_name != FUNCTION:
                    raise FormatError(f"a job calls {self.func_name!r}, and a scorer runs only {FUNCTION!r}")
                perform(self.id, msgspec.convert(self.args[0], ScoreRequest))

            def send_webhooks(self, *_: Any, **__: Any) -> None:
                """A job is data, and so may not name an address to call."""

        how: dict[str, Any] = {"connection": self._redis, "serializer": JSONSerializer, "job_class": ScoringJob}
        queue = Queue(self.queue.name, **how)
        worker: Any = SimpleWorker([queue], **how)
        worker.death_penalty_class = _NoPenalty
        worker.register_birth()
        tended = 0.0
        while not stopping.is_set():
            if time.monotonic() - tended > _TEND_EVERY:
                tended = time.monotonic()
                worker.heartbeat()
                worker.clean_registries()
            with suppress(DequeueTimeout):
                if taken := Queue.dequeue_any([queue], _BLOCK, **how):
                    worker.execute_job(*taken)
        worker.register_death()

    def close(self) -> None:
        self._redis.close()
