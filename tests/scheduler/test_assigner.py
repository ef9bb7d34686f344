"""The assigner by itself, with time passed in."""

import msgspec
import pytest

from rollstream.cluster.ids import QUARANTINE, ActorId, ReplicaId
from rollstream.config import load_config
from rollstream.errors import RollstreamError
from rollstream.scheduler import retries
from rollstream.scheduler.assigner import Assigner
from rollstream.wire.failure import Failure
from rollstream.wire.leases import Change, LiveTask, Slice

A, B, Q = ActorId(ReplicaId.runner(0), 1), ActorId(ReplicaId.runner(1), 1), ActorId(QUARANTINE, 1)


def config(slots=4, **scheduler):
    return load_config({"engine": {"kind": "sim"}, "runners": {"slots": slots}, "scheduler": scheduler})


def assigner(*runners, **settings):
    made = Assigner(config(**settings))
    for name in runners:
        made.set_accepting(name, True)
    return made


def add(made, seq, n=1, **state):
    made.add(seq, LiveTask("batch", f"t{seq}", "train", n, [Slice(list(range(n)), **state)]), b"", now=0)


def fail(made, runner, lease, now, failures=1):
    state = Slice(
        lease.samples, runner=str(runner), attempt=lease.attempt, failures=failures, failure=Failure("boom", "tb")
    )
    made.apply(Change(lease.seq, lease.index, state), now)


def test_the_oldest_goes_first_to_the_least_loaded():
    made = assigner(A, B)
    for seq, n in ((3, 1), (1, 3), (2, 1), (4, 1)):
        add(made, seq, n)
    assert [(runner, lease.seq) for runner, lease in made.assign(0)] == [(A, 1), (B, 2), (B, 3), (B, 4)]


def test_a_runner_is_leased_twice_its_slots_and_progress_frees_capacity():
    made = assigner(A)
    assert made.demand() == 8
    for seq in (1, 2, 3):
        add(made, seq, 4)
    assert len(made.assign(0)) == 2 and made.demand() == 0
    made.apply(Change(1, 0, left=1), 0)
    assert [lease.seq for _, lease in made.assign(0)] == [3]


def test_the_cap_on_work_in_flight_holds_over_all_runners():
    made = assigner(A, B, max_in_flight=5)
    for seq in range(4):
        add(made, seq, 2)
    assert len(made.assign(0)) == 2


def test_a_failed_slice_waits_twice_as_long_each_time_and_moves_to_another_runner():
    made = assigner(A, B, backoff=1)
    add(made, 1)
    ((first, lease),) = made.assign(0)
    fail(made, first, lease, now=10)
    assert made.assign(10.9) == [] and made.next_due() == 11
    ((second, again),) = made.assign(11)
    assert second != first and again.token != lease.token and again.attempt == 2
    fail(made, second, again, now=20, failures=2)
    assert made.next_due() == 22
    ((third, last),) = made.assign(22)
    fail(made, third, last, now=30, failures=3)
    assert made.dead_letters == [(1, Failure("boom (3 attempts)", "tb"))] and made.assign(1000) == []


def test_a_change_from_an_earlier_attempt_is_ignored():
    made = assigner(A)
    add(made, 1, token="second", runner=str(A), attempt=2)
    made.apply(Change(1, 0, Slice([0], attempt=1)), 0)
    assert made.assign(0) == [] and made.loads[A].samples.total() == 1


def test_only_slices_that_had_started_on_a_crashed_runner_are_suspected():
    made = assigner(A)
    for seq in (1, 2, 3):
        add(made, seq, 2)
    made.assign(0)
    revoked = made.remove_runner(A, crashed=True)
    assert [(seq, state.crashes, state.failures) for seq, _, state in revoked] == [(1, 1, 0), (2, 1, 0), (3, 0, 0)]


@pytest.mark.parametrize("poison", [0, 7, 19])
def test_quarantine_halves_until_the_one_that_dies_alone_twice_is_dead(poison):
    """This is the worst case, in which a crash takes down every slice that runs beside the poison task."""
    made, finished = assigner(slots=32), set()
    for seq in range(20):
        add(made, seq, crashes=2)
    for _ in range(100):
        made.set_accepting(Q, True)
        leases = [lease for _, lease in made.assign(0)]
        if any(lease.seq == poison for lease in leases):
            for seq, index, state in made.remove_runner(Q, crashed=True):
                made.apply(Change(seq, index, msgspec.structs.replace(state, token="")), 0)
        else:
            for lease in leases:
                finished.add(lease.seq)
                made.apply(Change(lease.seq, 0, Slice([], attempt=lease.attempt)), 0)
    assert [seq for seq, _ in made.dead_letters] == [poison] and finished == set(range(20)) - {poison}
    assert not made.needs_quarantine


def test_the_dynamic_timeout_starts_after_the_warm_up_and_stays_under_the_ceiling():
    settings = config(timeout=10, dynamic_timeout={"ratio": 3, "warmup": 2}).scheduler
    assert retries.timeout(settings, closed_batches=1, slice_seconds=2, slices=4) == 10
    assert retries.timeout(settings, closed_batches=2, slice_seconds=2, slices=4) == 1.5
    assert retries.timeout(settings, closed_batches=2, slice_seconds=40, slices=4) == 10
    assert retries.timeout(config(timeout=10).scheduler, closed_batches=9, slice_seconds=2, slices=4) == 10


def test_cancelled_slices_that_were_waiting_do_not_hold_admission_back():
    made = assigner(A)
    for seq in (1, 2):
        add(made, seq, 8)
    assert len(made.assign(0)) == 1
    for seq in (1, 2):
        made.apply(Change(seq), 0)
    assert made.demand() == 8


def test_poison_tasks_in_a_row_stop_the_run_only_if_a_later_task_kills_engines_too():
    made = assigner(A, Q, max_restarts=1)

    def kill_engines_until_dead(*seqs):
        for seq in seqs:
            add(made, seq, crashes=2, company=1, solo_crashes=1, engine_loss="gone")
        for _ in seqs:
            ((_, lease),) = made.assign(0)
            state = retries.after_engine_crash(made.loads[Q].jobs[lease.token].state, 1, "gone")
            made.apply(Change(lease.seq, 0, msgspec.structs.replace(state, token="")), 0)

    kill_engines_until_dead(1, 2, 3)
    kill_engines_until_dead(1, 2, 3)  # They are retried.
    assert [seq for seq, _ in made.dead_letters] == [1, 2, 3, 1, 2, 3]
    with pytest.raises(RollstreamError, match="the engines die whatever they are sent"):
        kill_engines_until_dead(4)
