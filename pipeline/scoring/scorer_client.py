"""The pipeline worker's client for the scorers, which makes sure that every scoring request is answered.

RQ notices a dead worker's job only after minutes. So this client audits its jobs: one that is neither queued nor
reported on for a few seconds is sent again. That covers a dead or frozen scorer, a lost reply and a Redis that lost
data.
"""

import asyncio
import logging
import secrets
from dataclasses import dataclass, field

from rollstream.errors import describe
from rollstream.store import Store
from rollstream.store.tasks.scoring_queue import OUTAGE, ScoreReport, ScoreRequest, ScoringQueue
from rollstream.util.aio import race
from rollstream.wire.codec import Payload
from rollstream.wire.failure import Failure, FailureError

log = logging.getLogger(__name__)

# Time is counted in audits that reached Redis, so no job seems lost through an outage or a stall of this process.
_AUDIT_INTERVAL = 0.5
_LOST_AFTER_AUDITS = 6
_TIMEOUT_GRACE = 5.0
_WARN_AFTER_AUDITS = 60
# A call that is running each time a scorer dies is the likely cause, so it must not be retried for ever.
_MAX_LOSSES = 5


@dataclass
class _PendingJob:
    """A job that has been sent, or is about to be, and has no result yet."""

    timeout: float
    answer: asyncio.Future[ScoreReport | None] = field(default_factory=asyncio.Future)
    """The scorer's final report, or None if the job was lost."""
    sent: bool = False
    """Whether the attempt to queue it is over. Until then it is not lost, or a slow send would be repeated for ever."""
    started: bool = False
    silent_audits: int = 0
    """The number of audits since the job was last seen in the queue or reported on."""
    running_audits: int = 0
    """The number of audits since a scorer started the job."""


class ScorerClient:
    """Sends scoring jobs to the RQ queue and collects their reports, for as long as `run` is running."""

    def __init__(self, store: Store) -> None:
        self._jobs, self._name = ScoringQueue(store.client), secrets.token_hex(8)
        self._blobs = store.blobs
        self.pending: dict[str, _PendingJob] = {}
        self._unsent: dict[str, ScoreRequest] = {}
        self._withdrawn: list[str] = []
        self._send_due = asyncio.Event()
        self._audits_since_report = 0

    async def run(self) -> None:
        try:
            await race(self._send(), self._receive(), self._audit())
        finally:
            self._jobs.close()

    async def score(self, reward: str, part: str, group: Payload, timeout: float, seq: int) -> ScoreReport:
        """Have a scorer call a reward part, resending the job if it is lost. Raises FailureError if the call fails.

        A large group is sent as a blob, which counts toward the task numbered `seq`.
        """
        losses = 0
        while losses < _MAX_LOSSES:
            job = _PendingJob(timeout)
            async with self._blobs.staged(group, seq) as payload:
                report = await self._ask(job, ScoreRequest(self._name, reward, part, bytes(payload)))
            if report and report.failure:
                raise FailureError(report.failure)
            if report:
                return report
            log.warning("a job for reward %r was lost, and is sent again", part)
            losses += job.started
        raise FailureError(Failure(f"{losses} scorers died or froze while they ran it", permanent=True))

    async def _ask(self, job: _PendingJob, request: ScoreRequest) -> ScoreReport | None:
        """Send a job once, and return its report, or None if it was lost."""
        job_id = f"{self._name}-{secrets.token_hex(8)}"
        self.pending[job_id], self._unsent[job_id], report = job, request, None
        self._send_due.set()
        try:
            report = await job.answer
        finally:
            del self.pending[job_id]
            # A running job is not withdrawn: its scorer finishes it and removes it.
            running = job.started and job.answer.cancelled()
            if not (report or running or self._unsent.pop(job_id, None)):
                self._withdrawn.append(job_id)
                self._send_due.set()
        return report

    async def _send(self) -> None:
        while True:
            await self._send_due.wait()
            self._send_due.clear()
            requests, withdrawn, self._unsent, self._withdrawn = self._unsent, self._withdrawn, {}, []
            try:
                await asyncio.to_thread(self._jobs.send, self._name, requests, withdrawn)
            except OUTAGE as error:  # The audit will find these jobs missing, and they will be sent again.
                log.warning("cannot queue scoring jobs: %s", describe(error))
            for job_id in requests.keys() & self.pending.keys():
                self.pending[job_id].sent = True

    async def _receive(self) -> None:
        cursor = b"0-0"
        while True:
            cursor, reports = await self._jobs.reports(self._name, cursor)
            for report in reports:
                if (job := self.pending.get(report.job)) and not job.answer.done():
                    job.started, job.silent_audits, self._audits_since_report = True, 0, 0
                    if report.failure or report.value is not None:
                        job.answer.set_result(report)

    async def _audit(self) -> None:
        """Mark as lost each job that is neither queued nor reported on, or that has run well past its timeout."""
        while True:
            await asyncio.sleep(_AUDIT_INTERVAL)
            if not self.pending:
                continue
            self._send_due.set()
            try:
                queued = await asyncio.to_thread(self._jobs.queued)
            except OUTAGE:
                continue
            for job_id, job in self.pending.items():
                job.silent_audits = 0 if job_id in queued or not job.sent else job.silent_audits + 1
                job.running_audits += job.started
                overdue = job.running_audits * _AUDIT_INTERVAL > job.timeout + _TIMEOUT_GRACE
                if (job.silent_audits > _LOST_AFTER_AUDITS or overdue) and not job.answer.done():
                    job.answer.set_result(None)
            self._audits_since_report += 1
            if self._audits_since_report % _WARN_AFTER_AUDITS == 0:
                log.warning("%d jobs are waiting for a scorer; `rollstream scorer` starts one", len(self.pending))
