"""The time series behind the charts."""

import pytest

from rollstream.ui.timeline import Timeline
from rollstream.wire.journal import Closed, GroupLayout, Outcome, Published, Sealed, Summary


def outcome(number, time, name="delivered", kind="train", **summary):
    return Outcome(
        position=number,
        time=time,
        seq=number,
        batch="b",
        task_id=str(number),
        kind=kind,
        outcome=name,
        offset=number if name == "delivered" else 0,
        summary=Summary(**{"samples": 1} | summary),
    )


def test_a_long_run_keeps_its_size_and_its_shape():
    timeline = Timeline()
    for number in range(1, 5001):
        time = 10 * number
        delivered = outcome(number, time, tokens=100, rewards=[number / 5000])
        sealed = Sealed(position=number, time=time, step=number, offsets=[number])
        timeline.add([delivered, sealed, outcome(number, time, "dead", samples=0)])
    points = timeline.points()

    assert 64 <= len(points) <= 128 and len(timeline._buckets) <= 128
    assert not timeline._unsealed and len(timeline.dead) == 100
    for point in points:
        assert point["throughput"] == pytest.approx(10, rel=0.04)
        assert point["reward"] == pytest.approx(point["seconds"] / 50_000, abs=0.02)


def test_each_series_takes_only_its_own_groups():
    timeline = Timeline()
    timeline.add(
        [
            *(Published(position=0, time=0, version=version, step=2 * version, name="") for version in (1, 2)),
            outcome(1, 0, tokens=10, rewards=[1], oldest_version=1),
            outcome(2, 0, tokens=20, rewards=[0], oldest_version=2),
            outcome(3, 0, "stale", tokens=90),
            outcome(4, 0, "evaluated", "eval", tokens=500, rewards=[0.25]),
            Sealed(position=5, time=0, step=6, offsets=[1, 2]),
        ],
    )
    wanted = {"reward": 0.5, "eval_reward": 0.25, "length": 15, "dropped_length": 90, "staleness": 2}
    assert timeline.points()[0].items() >= wanted.items()


def test_staleness_is_that_of_the_oldest_step_which_after_a_restore_is_not_the_lowest_versions():
    timeline = Timeline()
    timeline.add(
        [
            *(Published(position=0, time=0, version=v, step=step, name="") for v, step in enumerate((5, 2, 4), 1)),
            outcome(1, 0, oldest_version=1, newest_version=3),
            Sealed(position=2, time=0, step=6, offsets=[1], layouts=[GroupLayout([9], 3, [1, 2, 3])]),
        ],
    )
    assert timeline.points()[0]["staleness"] == 3


def test_a_stall_shows_as_no_throughput_and_a_night_is_cut_short():
    timeline = Timeline()
    timeline.add([outcome(number, number, tokens=5) for number in range(1, 41)])
    assert timeline.points(now=140)[-1]["throughput"] == 0 < timeline.points()[-1]["throughput"]
    timeline.add([Closed(position=41, time=86_400, batch="b", reason="complete")])
    assert timeline.points()[-1]["seconds"] == 39 + 600
