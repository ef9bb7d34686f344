"""The scheduler's rules about one slice: its time limit, its retries, and what a crash says about it."""

import math

import msgspec

from rollstream.config.scheduling import SchedulerConfig
from rollstream.wire.failure import Failure
from rollstream.wire.leases import Slice

_LONGEST_BACKOFF = 60.0
_SHORTEST_TIMEOUT = 1.0


def timeout(config: SchedulerConfig, closed_batches: int, slice_seconds: float, slices: int) -> float:
    dynamic = config.dynamic_timeout
    if not dynamic or closed_batches < dynamic.warmup or not slices:
        return config.timeout
    return min(config.timeout, max(_SHORTEST_TIMEOUT, dynamic.ratio * slice_seconds / slices))


def backoff(config: SchedulerConfig, failures: int) -> float:
    return min(_LONGEST_BACKOFF, math.ldexp(config.backoff, min(failures, 32) - 1))


def cause_of_death(config: SchedulerConfig, state: Slice) -> Failure | None:
    """Why the slice gets no further attempt, if it gets none."""
    if state.solo_crashes >= 2:
        return Failure("it crashed or froze its runner twice while it ran alone")
    if state.failure and state.failure.permanent:
        return state.failure
    if state.failure and state.failures > config.retries:
        attempts = f" ({state.failures} attempts)" if state.failures > 1 else ""
        return Failure(state.failure.message + attempts, state.failure.traceback)
    return None


def is_suspect(state: Slice) -> bool:
    """One crash may be anyone's doing. After two, the slice runs only in quarantine."""
    return state.crashes >= 2


def after_crash(state: Slice, running: int, in_quarantine: bool) -> Slice:
    """The slice's record once its runner has died or frozen with `running` slices started."""
    return msgspec.structs.replace(
        state,
        crashes=state.crashes + 1,
        company=math.ceil(running / 2) if in_quarantine else state.company,
        solo_crashes=state.solo_crashes + (in_quarantine and running == 1),
    )
