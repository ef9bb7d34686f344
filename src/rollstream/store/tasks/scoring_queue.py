"""The run's RQ queue of reward jobs, and the streams on which scorers report back. Most calls block, as RQ's do.

Jobs are JSON. RQ's keys are under its own prefix, so the queue's name carries the run's name. A job is only a request:
the result that it is for stays in the results stream, and the pipeline worker that asked (the `asker`) sends the job
again if it goes missing.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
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
from rollstream.store.blobs.blobs import BlobGoneError
from rollstream.store.blobs.reference import Reference
from rollstream.store.client import RedisClient
from rollstream.store.keys import Key, scoring_queue
from rollstream.store.relaying import RelayingRedis
from rollstream.util import formats
from rollstream.wire.codec import Payload
from rollstream.wire.failure import Failure

FUNCTION = "rollstream.score"
"""The one name that a job may call. It is looked up nowhere: the scorer supplies the function."""
OUTAGE = (redis.RedisError, OSError)
"""The errors that the blocking calls raise when Redis cannot be reached or refuses them."""

_INBOX_TTL = 30
_PIECES_PER_REPORT = 32
_MAINTENANCE_INTERVAL = 60
_DEQUEUE_TIMEOUT: Any = 0.25  # RQ declares whole seconds, and passes on to Redis what it is given.


class ScoreRequest(msgspec.Struct):
    """A job's argument: one experience, and the part of a reward to score it with."""

    asker: str
    """The name of the pipeline worker that waits for the report."""
    reward: str
    part: str
    group: bytes
    """An encoded group: the task, with the one experience to score. From format 2, a large one is a reference."""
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
    """A no-op in place of RQ's job timeout, which is a signal that only the main thread may set up."""

    def setup_death_penalty(self) -> None: ...

    def cancel_death_penalty(self) -> None: ...


class ScoringQueue:
    """Both ends of the queue: a pipeline worker uses `send` and `reports`, and a scorer `work` and `report`."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._redis = RelayingRedis.from_url(
            client.url, protocol=2, retry=Retry(NoBackoff(), 1), socket_timeout=15, socket_connect_timeout=3
        )
        self.queue = Queue(scoring_queue(client.name), self._redis, serializer=JSONSerializer)

    @contextmanager
    def _reconnecting(self) -> Iterator[None]:
        """Close the idle connections after an error. A failover leaves them with a server that is now a replica."""
        try:
            yield
        except redis.RedisError:
            self._redis.connection_pool.disconnect(inuse_connections=False)
            raise

    def _inbox(self, asker: str) -> str:
        return self._client.key(Key.SCORES, asker)

    def send(self, asker: str, requests: Mapping[str, ScoreRequest], withdrawn: Sequence[str]) -> None:
        """Queue jobs by id, delete the `withdrawn` ones, and keep the asker's inbox from expiring."""
        with self._reconnecting(), self._redis.pipeline() as pipeline:
            pipeline.multi()  # Otherwise RQ would begin the transaction, after our commands.
            pipeline.xadd(self._inbox(asker), {"report": msgspec.msgpack.encode(ScoreReport())})
            pipeline.expire(self._inbox(asker), _INBOX_TTL)
            for job_id, request in requests.items():
                # RQ's timeout is off, since it is an exception that a reward could swallow. The scorer kills the
                # reward's process instead.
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
        """Return the ids of the jobs that no scorer has taken yet."""
        return set(self.queue.get_job_ids())

    async def reports(self, asker: str, after: bytes) -> tuple[bytes, list[ScoreReport]]:
        """Wait a while for the reports that follow a cursor. Returns the next cursor with them."""
        entries = await self._client.read(Key.SCORES, after, count=512, wait=5, owner=asker)
        if not entries:
            return after, []
        await self._client.call("XTRIM", self._inbox(asker), "MINID", entries[-1][0])
        return entries[-1][0], [msgspec.msgpack.decode(fields[b"report"], type=ScoreReport) for _, fields in entries]

    def report(self, asker: str, report: ScoreReport) -> bool:
        """Send a report to a pipeline worker. Returns False if that worker is gone."""
        return bool(self._redis.xadd(self._inbox(asker), {"report": msgspec.msgpack.encode(report)}, nomkstream=True))

    def group_of(self, request: ScoreRequest, on_progress: Callable[[], None]) -> Payload:
        """Return a job's encoded group. Raises BlobGoneError if the worker that asked has given the job up."""
        if not (reference := Reference.parse(request.group)):
            return request.group
        data = bytearray()
        for count, start in enumerate(reference.pieces, 1):
            piece: Any = self._redis.hget(self._client.key(Key.BLOB, reference.id), str(start))
            if piece is None:
                raise BlobGoneError(reference.id)
            data += piece
            if count % _PIECES_PER_REPORT == 0:
                on_progress()
        return memoryview(data).toreadonly()

    def work(self, perform: Callable[[str, ScoreRequest], None], stopping: threading.Event) -> None:
        """Run an RQ worker that hands requests to `perform`, and runs nothing else that a job may name.

        RQ's own loop takes over the process's signals and cannot be stopped by an event, so this method drives its
        steps.
        """

        class ScoringJob(Job):
            success_callback = failure_callback = stopped_callback = None

            def _execute(self) -> None:
                if self.func_name != FUNCTION:
                    raise FormatError(f"a job calls {self.func_name!r}, and a scorer runs only {FUNCTION!r}")
                perform(self.id, msgspec.convert(self.args[0], ScoreRequest))

            def send_webhooks(self, *_: Any, **__: Any) -> None:
                """Send nothing: a job is data, and so may not name an address to call."""

        options: dict[str, Any] = {"connection": self._redis, "serializer": JSONSerializer, "job_class": ScoringJob}
        queue = Queue(self.queue.name, **options)
        worker: Any = SimpleWorker([queue], **options)
        worker.death_penalty_class = _NoPenalty
        with self._reconnecting():
            worker.register_birth()
        last_maintenance = 0.0
        while not stopping.is_set():
            if time.monotonic() - last_maintenance > _MAINTENANCE_INTERVAL:
                last_maintenance = time.monotonic()
                worker.heartbeat()
                worker.clean_registries()
            with suppress(DequeueTimeout):
                if taken := Queue.dequeue_any([queue], _DEQUEUE_TIMEOUT, **options):
                    worker.execute_job(*taken)
        worker.register_death()

    def close(self) -> None:
        self._redis.close()
