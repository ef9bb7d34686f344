"""What a runner logs of its attempts. A task that succeeds at once leaves no line."""

import logging

from rollstream.logs import about
from rollstream.runners.attempt import Attempt
from rollstream.wire.leases import Commit

log = logging.getLogger(__name__)


def log_retry(attempt: Attempt) -> None:
    if attempt.lease.attempt > 1:
        log.info("trying again, with %d samples to do", attempt.left, extra=_about(attempt))


def log_failure(attempt: Attempt, commit: Commit) -> None:
    if failure := commit.failure:
        log.warning("the attempt failed: %s", failure.message, extra=_about(attempt) | {"traceback": failure.traceback})


def _about(attempt: Attempt) -> dict[str, object]:
    return about(attempt.lease.batch, attempt.task.id, attempt.lease.attempt)
