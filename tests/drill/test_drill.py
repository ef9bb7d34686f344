"""The short drill: every kind of fault once, against a real stack."""

import json

import pytest

from rollstream.drill.faults import KINDS
from tests.support.command import rollstream


@pytest.mark.slow
def test_nothing_is_lost_duplicated_or_corrupt_under_every_kind_of_fault(tmp_path):
    short = ("--faults", len(KINDS), "--tasks", 100 * len(KINDS), "--overlap", 4)
    found = json.loads(rollstream("drill", *short, "--keep", tmp_path / "drill", "--json").stdout)

    assert found["passed"] and found["tasks"] == 100 * len(KINDS)
    assert list(found["kinds"]) == [kind.name for kind in KINDS]
    for row in found["kinds"].values():
        assert (row["faults"], row["lost"], row["duplicated"], row["corrupt"]) == (1, 0, 0, 0)
        assert row["recovery_max"] is not None
    assert found["crashes"] == {}


def test_too_few_tasks_are_refused_before_anything_starts():
    assert "at least 40 tasks" in rollstream("drill", "--faults", 10, "--tasks", 5, expect=2).stderr
