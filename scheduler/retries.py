"""The scheduler's rules for one slice: its timeout, its retries, and its quarantine.

A failure is a workflow's exception or timeout, and counts against `scheduler.retries`. A crash is the death or freeze
of a whole runner, which any slice on it may have caused, so it uses up no retry. Quarantine finds the culprit:

1. A slice that was running in two crashes is a suspect, and runs only on the extra quarantine runner.
2. Each crash there halves how many slices may run together, for every slice that was running.
3. A slice that crashes the quarantine runner twice while it runs alone is dead-lettered.

The death or hang of an engine is a crash too, for the slices that had a request in it. Their runner reports it, from
the second under one request. In quarantine such a slice has an engine reserved for it, so "alone" holds there as well.

A long episode meets many crashes by chance. So a slice's count starts again once every sample that it has running is
further than in any earlier attempt, which one that causes the crash does not achieve for long.

So no task is dead-lettered for a crash that another task may have caused.
"""

import math

import msgspec

from rollstream.config.scheduling import SchedulerConfig
from rollstream.wire.failure import Failure
from rollstream.wire.leases import Slice

_MAX_BACKOFF = 60.0
_MIN_TIMEOUT = 1.0


def timeout(config: SchedulerConfig, closed_batches: int, slice_seconds: float, slices: int) -> float:
    """Return a sample's time limit: `scheduler.timeout`, or the dynamic timeout once its warm-up is over."""
    dynamic = config.dynamic_timeout
    if not dynamic or closed_batches < dynamic.warmup or not slices:
        return config.timeout
    return min(config.timeout, max(_MIN_TIMEOUT, dynamic.ratio * slice_seconds / slices))


def backoff(config: SchedulerConfig, failures: int) -> float:
    """Return the seconds to wait before the next attempt, which double with each failure."""
    return min(_MAX_BACKOFF, math.ldexp(config.backoff, min(failures, 32) - 1))


def dead_letter_cause(config: SchedulerConfig, state: Slice) -> Failure | None:
    """Return why the slice gets no further attempt, or None if it gets one."""
    if state.solo_crashes >= 2 and state.engine_loss:
        return Failure(f"it crashed or hung its engine twice while it ran alone; the last was {state.engine_loss}")
    if state.solo_crashes >= 2:
        return Failure("it crashed or froze its runner twice while it ran alone")
    if state.failure and state.failure.permanent:
        return state.failure
    if state.failure and state.failures > config.retries:
        attempts = f" ({state.failures} attempts)" if state.failures > 1 else ""
        return Failure(state.failure.message + attempts, state.failure.traceback)
    return None


def is_suspect(state: Slice) -> bool:
    """Return whether the slice may run only in quarantine. A single crash may have been another slice's fault."""
    return state.crashes >= 2


def after_crash(state: Slice, running: int, in_quarantine: bool) -> Slice:
    """Return the slice's state after its runner has died or frozen with `running` slices started."""
    return msgspec.structs.replace(
        state,
        crashes=state.crashes + 1,
        # `company` is the most slices that may run in quarantine together with this one, so each crash there halves it.
        company=math.ceil(running / 2) if in_quarantine else state.company,
        solo_crashes=state.solo_crashes + (in_quarantine and running == 1),
        engine_loss="",
    )


def cleared(state: Slice) -> Slice:
    """Return the slice's state without its crashes, once it has advanced or is only waiting for an agent."""
    return msgspec.structs.replace(state, crashes=0, company=0, solo_crashes=0, engine_loss="")


def after_engine_crash(state: Slice, isolated: int, loss: str) -> Slice:
    """Return the slice's state after its runner has reported an `EngineCrash`, which makes it a suspect at once."""
    state = after_crash(state, isolated, in_quarantine=isolated > 0)
    return msgspec.structs.replace(state, crashes=max(2, state.crashes), engine_loss=loss)
