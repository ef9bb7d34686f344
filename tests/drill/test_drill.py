"""The short drill: every kind of fault once, against a real stack."""

import json

import pytest

from rollstream.drill.faults import KINDS
from rollstream.drill.workload import MAX_STALENESS
from tests.support.command import rollstream


@pytest.mark.system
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


def test_too_few_tasks_are_refused_before_anything_starts():
    assert "at least 40 tasks" in rollstream("drill", "--faults", 10, "--tasks", 5, expect=2).stderr
