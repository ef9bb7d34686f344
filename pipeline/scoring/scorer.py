"""The scorer service: an RQ worker that runs one slow or unsafe reward at a time, each in a child that it can kill."""

import logging
import threading
import time
from contextlib import suppress

import msgspec
from redis import RedisError

from rollstream.config import Config
from rollstream.episodes.grader import Graders, RewardPart
from rollstream.errors import InputError, describe
from rollstream.pipeline.scoring.confine import confined
from rollstream.store import Store
from rollstream.store.blobs.blobs import BlobGoneError
from rollstream.store.registry import Process, this_process
from rollstream.store.tasks.scoring_queue import OUTAGE, ScoreReport, ScoreRequest, ScoringQueue
from rollstream.util import formats, user_code
from rollstream.util.aio import race
from rollstream.wire import decode_group
from rollstream.wire.codec import Payload
from rollstream.wire.failure import Failure

log = logging.getLogger(__name__)


class _JobAbortedError(Exception):
    """The job is given up, because this scorer is stopping or the pipeline worker that sent it is gone."""


class Scorer:
    """Takes scoring jobs from the run's RQ queue, and reports each result to the worker that sent it."""

    def __init__(self, config: Config, store: Store) -> None:
        # The rewards are imported before any fork, so that no call pays for the import.
        self._graders = Graders(config, ["scorer"])
        self._jobs = ScoringQueue(store.client)
        self._process = this_process("scorer")
        self._process.detail = {"scored": 0, "failed": 0, "seconds": 0.0}
        self.stopping = threading.Event()

    def describe(self) -> Process:
        """Describe this scorer for its heartbeat."""
        return self._process

    def work(self) -> None:
        """Run jobs until `stopping` is set, waiting out any outage of Redis. This blocks."""
        while not self.stopping.is_set():
            try:
                self._jobs.work(self._perform, self.stopping)
            except OUTAGE as error:
                log.warning("waiting for Redis: %s", describe(error))
                self.stopping.wait(0.5)
        self._jobs.close()

    def _perform(self, job: str, request: ScoreRequest) -> None:
        """Run one job in a confined child, reporting regularly that it is alive, and then report its result."""

        def report_alive() -> None:
            with suppress(*OUTAGE):
                if self.stopping.is_set() or not self._jobs.report(request.asker, ScoreReport(job)):
                    raise _JobAbortedError

        started = time.monotonic()
        try:
            report_alive()
            part, group = self._part(request), self._jobs.group_of(request, report_alive)
            answer = confined(lambda: _score(part, group), part.config.timeout, part.config.memory, report_alive)
            report = msgspec.msgpack.decode(answer, type=ScoreReport)
        except (_JobAbortedError, BlobGoneError, RedisError):
            return
        except Exception as error:
            report = ScoreReport.of(Failure.of(error))
        report.job = job
        self._process.detail["failed" if report.failure else "scored"] += 1
        self._process.detail["seconds"] += time.monotonic() - started
        self._jobs.report(request.asker, report)

    def _part(self, request: ScoreRequest) -> RewardPart:
        """Return the reward part that a job names. Raises InputError if this scorer's config does not list it."""
        formats.SCORER_JOB.check(request.format, "a scoring job")
        grader = self._graders.named.get(request.reward)
        for part in grader.parts if grader else ():
            if part.name == request.part:
                return part
        raise InputError(f"the config of {self._process.name} does not list it")


def _score(part: RewardPart, payload: Payload) -> bytes:
    """Score a job's experience inside the child, and return the encoded report of its value or its failure."""
    try:
        group = decode_group(payload)
        experience = group.experiences[0]
        value = part.score_blocking(experience, group.task)
        report = ScoreReport(
            value=value, metrics={str(name): float(number) for name, number in experience.metrics.items()}
        )
    except MemoryError as error:
        message = f"it ran out of its {part.config.memory.human_readable()} of memory"
        report = ScoreReport.of(Failure(message, Failure.of(error).traceback))
    except BaseException as error:
        report = ScoreReport.of(Failure.of(error))
    return msgspec.msgpack.encode(report)


async def run_scorer(config: Config, store: Store) -> None:
    scorer = Scorer(config, store)
    await race(
        user_code.call(scorer.work, on_cancel=scorer.stopping.set), store.registry.send_heartbeats(scorer.describe)
    )
