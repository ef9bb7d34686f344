"""Has the scorers run a reward, and sees to it that every request is answered.

RQ notices a dead worker's job only after minutes. Here a job must be in the queue or be reported on; one that is
neither for a few seconds is sent again. That covers a dead or frozen scorer, a lost reply and a Redis that lost data.
"""

import asyncio
import logging
import secrets
from dataclasses import dataclass, field

from rollstream.errors import describe
from rollstream.store import Store
from rollstream.store.tasks.scoring_queue import OUTAGE, ScoreReport, ScoreRequest, ScoringQueue
from rollstream.util.aio import race
from rollstream.wire.failure import Failure, FailureError

log = logging.getLogger(__name__)

# Time is counted in audits that reached Redis, so an outage or a stall of this process condemns no job.
_AUDIT_EVERY = 0.5
_LOST_AFTER = 6
_GRACE = 5.0
_WARN_AFTER = 60
# A call that is there each time a scorer dies is likely the cause, and must not go round for ever.
_MOST_LOSSES = 5


@dataclass
class _PendingJob:
    seconds: float
    answer: asyncio.Future[ScoreReport | None] = field(default_factory=asyncio.Future)
    """None where it was lost."""
    started: bool = False
    silent: int = 0
    running: int = 0


class ScorerClient:
    def __init__(self, store: Store) -> None:
        self._jobs, self._name = ScoringQueue(store.client), secrets.token_hex(8)
        self.waiting: dict[str, _PendingJob] = {}
        self._unsent: dict[str, ScoreRequest] = {}
        self._withdrawn: list[str] = []
        self._due = asyncio.Event()
        self._quiet = 0

    async def run(self) -> None:
        try:
            await race(self._send(), self._receive(), self._audit())
        finally:
            self._jobs.close()

    async def score(self, reward: str, part: str, group: bytes, seconds: float) -> ScoreReport:
        """One call of the reward, however many scorers that takes. Raises FailureError where the call failed."""
        request, losses = ScoreRequest(self._name, reward, part, group), 0
        while losses < _MOST_LOSSES:
            job_id, job = f"{self._name}-{secrets.token_hex(8)}", _PendingJob(seconds)
            self.waiting[job_id], self._unsent[job_id], report = job, request, None
            self._due.set()
            try:
                report = await job.answer
            finally:
                del self.waiting[job_id]
                # A job that is running is left to end, and its scorer to remove it.
                running = job.started and job.answer.cancelled()
                if not (report or running or self._unsent.pop(job_id, None)):
                    self._withdrawn.append(job_id)
                    self._due.set()
            if report and report.failure:
                raise FailureError(report.failure)
            if report:
                return report
            log.warning("a job for reward %r was lost, and is sent again", part)
            losses += job.started
        raise FailureError(Failure(f"{losses} scorers died or froze while they ran it", permanent=True))

    async def _send(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            requests, withdrawn, self._unsent, self._withdrawn = self._unsent, self._withdrawn, {}, []
            try:
                await asyncio.to_thread(self._jobs.send, self._name, requests, withdrawn)
            except OUTAGE as error:  # The audit will miss these jobs.
                log.warning("cannot queue scoring jobs: %s", describe(error))

    async def _receive(self) -> None:
        cursor = b"0-0"
        while True:
            cursor, reports = await self._jobs.reports(self._name, cursor)
            for report in reports:
                if (job := self.waiting.get(report.job)) and not job.answer.done():
                    job.started, job.silent, self._quiet = True, 0, 0
                    if report.failure or report.value is not None:
                        job.answer.set_result(report)

    async def _audit(self) -> None:
        while True:
            await asyncio.sleep(_AUDIT_EVERY)
            if not self.waiting:
                continue
            self._due.set()
            try:
                queued = await asyncio.to_thread(self._jobs.queued)
            except OUTAGE:
                continue
            for job_id, job in self.waiting.items():
                job.silent = 0 if job_id in queued else job.silent + 1
                job.running += job.started
                overdue = job.running * _AUDIT_EVERY > job.seconds + _GRACE
                if (job.silent > _LOST_AFTER or overdue) and not job.answer.done():
                    job.answer.set_result(None)
            self._quiet += 1
            if self._quiet % _WARN_AFTER == 0:
                log.warning("%d jobs are waiting for a scorer; `rollstream scorer` starts one", len(self.waiting))
