"""The short drills: every kind of fault once, against a real stack."""

import json
import subprocess

import pytest

from rollstream.drill.faults import EPISODE_KINDS, KINDS
from rollstream.drill.report import MAX_SHARE_AGAIN
from rollstream.drill.workload import MAX_STALENESS
from tests.support.command import COMMAND, rollstream


@pytest.mark.system
@pytest.mark.xdist_group("heavy")
def test_nothing_is_lost_duplicated_corrupt_or_too_stale_under_every_kind_of_fault(tmp_path):
    kinds = [kind.name for kind in KINDS]
    short = ("--faults", len(kinds), "--tasks", 50 * len(kinds), "--overlap", 4)
    found = json.loads(rollstream("drill", *short, "--keep", tmp_path / "drill", "--json").stdout)

    assert found["passed"] and found["tasks"] == 50 * len(kinds)
    assert list(found["kinds"]) == kinds
    for row in found["kinds"].values():
        assert (row["faults"], row["lost"], row["duplicated"], row["corrupt"], row["stale"]) == (1, 0, 0, 0, 0)
        assert row["recovery_max"] is not None
    assert found["crashes"] == {}
    covered = found["coverage"]
    assert covered["publications"] > 10 * len(kinds) and covered["large_groups"] == len(kinds)
    assert covered["restores"] >= 1 and 0 < covered["staleness_max"] <= MAX_STALENESS


@pytest.mark.system
@pytest.mark.xdist_group("heavy")
def test_episodes_go_on_when_a_runner_an_engine_and_the_whole_stack_are_killed(tmp_path):
    short = ("--episodes", "--faults", "3", "--tasks", "36", "--episode-seconds", "15")
    command = [*COMMAND, "drill", *short, "--keep", str(tmp_path / "drill"), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=550)
    assert done.stdout, done.stderr
    found = json.loads(done.stdout)

    assert (found["error"], found["crashes"], found["tasks"]) == (None, {}, 36)
    assert list(found["kinds"]) == [kind.name for kind in EPISODE_KINDS]
    for row in found["kinds"].values():
        assert (row["faults"], row["lost"], row["duplicated"], row["corrupt"], row["stale"]) == (1, 0, 0, 0, 0)
    figures = found["episodes"]
    assert (figures["effects_applied_twice"], figures["effects_not_in_episode"], figures["sandboxes_left"]) == (0, 0, 0)
    assert figures["tokens_delivered"] == 36 * 4 * 30 * 32 and figures["once_effects"] == 18 * 4 * 30
    assert figures["replies_resumed"] and found["kinds"]["kill-stack"]["redone"]
    # Short episodes on a busy machine may miss the drill's own limit. With no resuming, it would be about 20%.
    assert 0 < figures["share_generated_again"] < 0.15
    assert found["passed"] == (figures["share_generated_again"] <= MAX_SHARE_AGAIN) == (done.returncode == 0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--episodes --tasks 5", "6 faults need 24 to 384 tasks"),
        ("--episodes --faults 17 --tasks 3400", "17 faults need 68 to 1088 tasks"),
        ("--episodes --overlap 2", "--overlap does not go with --episodes"),
        ("--episodes --only kill-redis", "there is no fault 'kill-redis'"),
        ("--episode-seconds 10", "needs --episodes"),
    ],
)
def test_options_that_do_not_suit_episodes_are_refused_before_anything_starts(words, message):
    assert message in rollstream("drill", *words.split(), expect=2).stderr


def test_too_few_tasks_are_refused_before_anything_starts():
    assert "at least 40 tasks" in rollstream("drill", "--faults", 10, "--tasks", 5, expect=2).stderr
