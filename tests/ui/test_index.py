"""The index behind the charts and the list, on journals that are written here."""

import random

import pytest

from rollstream.store.log.lineage import Lineage
from rollstream.ui.index import curves, lists
from rollstream.ui.index.curves import CurveQuery
from rollstream.ui.index.lists import GroupQuery
from rollstream.ui.index.outcomes import MAX_NAMES, OutcomeIndex
from rollstream.wire.journal import (
    BatchRewind,
    Closed,
    GroupLayout,
    Outcome,
    Published,
    Retried,
    Rewound,
    Sealed,
    SetEpoch,
    Submitted,
    Summary,
)


class WrittenJournal:
    """Numbers records, and gives them to an index."""

    def __init__(self):
        self.index, self.records, self.time, self.offset = OutcomeIndex(), [], 0, 0

    def add(self, record_type, **fields):
        self.records.append(record_type(position=len(self.records) + 1, time=self.time, **fields))
        self.index.add(self.records[-1:])
        return self.records[-1]

    def outcome(self, name="delivered", task="t", batch="b", **summary):
        self.offset += name == "delivered"
        return self.add(
            Outcome,
            seq=len(self.records),
            batch=batch,
            task_id=task,
            kind="eval" if name == "evaluated" else "train",
            outcome=name,
            offset=self.offset if name == "delivered" else 0,
            summary=Summary() if name == "dead" else Summary(**{"samples": 1} | summary),
        )

    def step(self, *outcomes, **fields):
        self.add(Sealed, step=self.index.last_step + 1, offsets=[one.offset for one in outcomes], **fields)

    def curve(self, name, now=None, **query):
        found = curves.curves(self.index, CurveQuery([name], **query), now)
        return {one["taskset"]: {end: value for _, end, value, _, _ in one["points"]} for one in found}

    def listed(self, field="task", **query):
        return [row[field] for row in lists.page(self.index, GroupQuery(**query))["rows"]]


@pytest.fixture
def journal():
    return WrittenJournal()


def test_a_long_run_keeps_its_number_of_points_its_shape_and_its_spikes(journal):
    for number in range(1, 1001):
        journal.time = 10 * number
        journal.outcome("dead")
        journal.step(journal.outcome(tokens=100, rewards=[-5 if number == 700 else number / 1000]))
    points = curves.overview_points(journal.index, None)
    (by_step,) = curves.curves(journal.index, CurveQuery(["reward"]))

    assert 64 <= len(points) <= 128 and len(by_step["points"]) <= 300 and len(lists.dead(journal.index)) == 100
    assert all(point["throughput"] == pytest.approx(10, rel=0.1) for point in points[:-1])
    assert points[32]["reward"] == pytest.approx(points[32]["seconds"] / 10_000, abs=0.01)
    assert [(first, last) for first, last, _, low, _ in by_step["points"] if low == -5] == [(697, 700)]
    assert journal.curve("reward", first=699, last=700) == {None: {699: 0.699, 700: -5}}


def test_each_curve_takes_only_its_own_groups(journal):
    for version in (1, 2):
        journal.add(Published, version=version, step=2 * version, name="")
    first = journal.outcome(tokens=10, rewards=[1], oldest_version=1, taskset="a", metrics={"n:sum": 2, "m": 1})
    second = journal.outcome(tokens=20, rewards=[0], oldest_version=2, taskset="b", metrics={"n:sum": 3, "m": 2})
    journal.outcome("stale", tokens=90, rewards=[2], metrics={"m": 50})
    journal.outcome("evaluated", tokens=500, rewards=[0.25])
    journal.add(Sealed, step=6, offsets=[first.offset, second.offset])

    wanted = {"reward": 0.5, "length": 15, "dropped_length": 90, "staleness": 2}
    assert curves.overview_points(journal.index, None)[0].items() >= (wanted | {"eval_reward": 0.25}).items()
    wanted |= {"reward_with_dropped": 1, "stale": 1 / 3, "metrics/m": 1.5, "metrics/n:sum": 5, "reward:max": 1}
    for axis in ("step", "time"):
        found = {name: journal.curve(name, axis=axis)[None].popitem()[1] for name in wanted}
        assert found == pytest.approx(wanted)
    assert journal.curve("reward", by_set=True) == {"a": {6: 1}, "b": {6: 0}}


def test_staleness_is_that_of_the_oldest_step_which_after_a_restore_is_not_the_lowest_versions(journal):
    for version, step in enumerate((5, 2, 4), 1):
        journal.add(Published, version=version, step=step, name="")
    journal.outcome(oldest_version=1, newest_version=3)
    journal.add(Sealed, step=6, offsets=[1], layouts=[GroupLayout([9], 3, [1, 2, 3])])
    assert journal.curve("staleness") == {None: {6: 3}}


def test_a_stall_shows_as_no_throughput_and_a_night_is_cut_short(journal):
    for journal.time in range(1, 41):
        journal.outcome(tokens=5)
    stalled, running = (curves.overview_points(journal.index, now)[-1]["throughput"] for now in (140, None))
    assert stalled == 0 < running
    journal.time = 86_400
    journal.add(Closed, batch="b", reason="complete")
    assert curves.overview_points(journal.index, None)[-1]["seconds"] == pytest.approx(39 + 600, abs=1)


@pytest.mark.parametrize("step_is_batch", [False, True])
def test_steps_and_superseded_outcomes_are_those_of_the_lineage(journal, step_is_batch):
    chance, unsealed = random.Random(step_is_batch), []
    for _ in range(600):
        roll, step = chance.random(), journal.index.last_step
        if roll < 0.02:
            withdrawn = [BatchRewind(f"e{chance.randrange(3)}", withdrawn=True)]
            journal.add(Rewound, step=max(0, step - chance.randrange(4)), batches=withdrawn)
            unsealed = []
        elif roll < 0.2:
            journal.step(*unsealed[:4], batch=f"b{step + 1}" if step_is_batch else None)
            del unsealed[:4]
        else:
            name = chance.choice(["delivered", "delivered", "filtered", "dead", "evaluated"])
            batch = f"e{chance.randrange(3)}" if name == "evaluated" else f"b{step + chance.randrange(3)}"
            if (outcome := journal.outcome(name, str(roll), batch, rewards=[chance.random()])).offset:
                unsealed.append(outcome)
    lineage = Lineage()
    for record in journal.records:
        lineage.add(record)

    rewards = {}
    for outcome in (record for record in journal.records if isinstance(record, Outcome)):
        row = lists.with_history(journal.index, outcome.position)
        assert row["superseded"] == lineage.is_superseded(outcome)
        if outcome.kind == "train" and not row["superseded"]:
            assert row["step"] == lineage.step_of(outcome)
        if outcome.offset and (step := lineage.step_of(outcome)):
            rewards.setdefault(step, []).extend(outcome.summary.rewards)
    assert len(lineage.rewinds) > 5 and len(rewards) > 20
    assert journal.curve("reward")[None] == pytest.approx({s: sum(r) / len(r) for s, r in rewards.items()})


def test_what_a_rewind_supersedes_leaves_every_curve_and_list_and_can_be_asked_for(journal):
    journal.step(journal.outcome(task="kept", rewards=[0]))
    journal.step(journal.outcome(task="undone", rewards=[9]))
    journal.outcome("dead", task="died")
    journal.add(Rewound, step=1)
    journal.step(journal.outcome(task="anew", rewards=[1]))

    assert journal.curve("reward") == {None: {1: 0, 2: 1}}
    assert [*journal.curve("reward", axis="time")[None].values()] == [0.5]
    assert journal.listed() == ["anew", "kept"] and not lists.dead(journal.index)
    assert journal.listed(superseded=True) == ["died", "undone"]
    assert journal.listed(superseded=True, min_step=2, max_step=2) == ["undone"]


def test_a_retried_task_is_dead_in_no_list_and_no_curve(journal):
    dead = journal.outcome("dead")
    journal.step(journal.outcome(task="other", rewards=[1]))
    assert journal.curve("dead") == {None: {1: 0.5}}
    journal.add(Retried, seq=dead.seq, batch="b", task_id="t")

    assert journal.curve("dead") == {None: {1: 0}} and [*journal.curve("dead", axis="time")[None].values()] == [0]
    assert journal.listed(outcome="dead") == lists.dead(journal.index) == []
    assert journal.listed(outcome="retried") == ["t"]


def test_a_task_that_died_before_a_fork_and_is_picked_again_is_not_dead(journal):
    picked_again, _ = journal.outcome("dead", task="again"), journal.outcome("dead", task="still", batch="ended")
    journal.step(journal.outcome(task="other", rewards=[1]))
    curve = journal.curve("dead")
    journal.add(Rewound, step=1, batches=[BatchRewind("b", dead=[picked_again.seq], withdrawn=True)])

    assert [row["task"] for row in lists.dead(journal.index)] == journal.listed(outcome="dead") == ["still"]
    assert journal.listed(outcome="retried") == ["again"] and journal.curve("dead") == curve


def test_the_list_is_filtered_and_sorted_with_what_has_no_value_last(journal):
    journal.step(journal.outcome(task="a", tokens=30, rewards=[0.5], taskset="x", metrics={'odd "name"': 2}))
    journal.outcome("dead", task="b")
    journal.step(journal.outcome(task="c", tokens=10, rewards=[-1], taskset="y", reward_after_operators=3))
    journal.outcome("filtered", task="d", tokens=20, rewards=[1], taskset="x")

    assert journal.listed(sort="reward", ascending=True) == [*"cadb"] and journal.listed(sort="reward") == [*"dacb"]
    assert journal.listed(sort="reward_after") == [*"cdab"] and journal.listed(sort="length") == [*"adcb"]
    assert journal.listed(sort="step", ascending=True) == [*"acbd"]
    assert journal.listed("measure", sort="measure", measure='metrics/odd "name"') == [2, None, None, None]
    assert journal.listed(min_reward=0, max_length=25) == ["d"] and journal.listed(taskset="x") == [*"da"]
    assert journal.listed(min_step=2) == [*"cb"] and journal.listed(through=1) == ["a"]


@pytest.mark.parametrize(("rewards", "mean"), [([0.1] * 3, 0.1), ([0.7] * 3, 0.7), ([0.1, 0.2], 0.15)])
def test_a_reward_filter_takes_in_its_bounds(journal, rewards, mean):
    journal.outcome(rewards=rewards)
    assert journal.listed(min_reward=mean, max_reward=mean) == ["t"]


def test_a_shaped_group_of_release_0_1_has_both_rewards(journal):
    journal.step(journal.outcome(rewards=[0.25], metrics={"raw_reward": 0.25, "shaping": -0.5}))
    assert journal.listed("reward_after") == [-0.25] and journal.curve("reward_after_operators") == {None: {1: -0.25}}


def test_a_task_is_followed_across_epochs_and_not_into_another_set(journal):
    for epoch, name in enumerate(["delivered", "dead", "filtered"]):
        sets = [("a", "0"), ("b", "0")] if epoch else [("a", "0")]
        epochs = [SetEpoch(name, epoch, 1, 0) for name, _ in sets]
        batch = journal.add(
            Submitted, batch=f"train-{epoch}", kind="train", size=2, digest="", first_seq=1, rows=sets, epochs=epochs
        ).batch
        last = journal.outcome(name, "a/0" if epoch else "0", batch, taskset="a", row=0)
        journal.outcome("delivered", "b/0", batch, taskset="b", row=0)

    history = lists.with_history(journal.index, last.position)["history"]
    assert [(row["epoch"], row["outcome"]) for row in history] == [(0, "delivered"), (1, "dead"), (2, "filtered")]


def test_a_comparison_tells_a_change_of_mix_from_a_change_of_reward(journal):
    for sets in ["eeeh"] * 5 + ["ehhh"]:
        journal.step(*[journal.outcome(rewards=[float(name == "e")], taskset=name) for name in sets])
    found = curves.comparison(journal.index, 6, 6)
    assert found["earlier"] == (1, 5) and found["measures"]["reward"] == [0.75, 0.25]
    assert found["tasksets"]["h"] == {"share": [0.25, 0.75], "reward": [0, 0]}


def test_a_new_metric_and_set_for_every_task_do_not_grow_the_index_in_memory(journal):
    for number in range(400):
        journal.step(journal.outcome(rewards=[1], metrics={f"m{number}": 1}, taskset=f"s{number}"))
    assert len(journal.index.names) == MAX_NAMES and len(journal.index.tasksets) <= 65
    assert set(journal.curve("reward")[None].values()) == {1} and len(journal.listed(taskset="s399")) == 1
