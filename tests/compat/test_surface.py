"""Everything that a release offered is still there."""

import json

import pytest

from tests.compat.stored import RELEASES
from tests.compat.surface import config_keys, live_run, snapshot
from tests.compat.surface.compare import breaks

SNAPSHOTS = {release.name: snapshot.read(release / "surface.yaml") for release in RELEASES}
LIVE_SECTIONS = {name for sections in SNAPSHOTS.values() for name in sections}
LIVE_SECTIONS -= {*snapshot.WITHOUT_A_STACK, snapshot.CONFIG_VALUES}
# They import torch, transformers, sympy or openai.
SLOW = {"Python API", "objects handed to a workflow", "engine.args", "built-in rewards"}


def check(section, now):
    pinned = {release: sections[section] for release, sections in SNAPSHOTS.items() if section in sections}
    found = [line for release, old in pinned.items() for line in breaks(old, now, f"{section} of {release}: ")]
    assert not found, "\n".join(found)


def test_the_first_release_is_pinned():
    """Without it the other tests would have nothing to compare with, and would pass."""
    assert SNAPSHOTS["0.1.0"].keys() > snapshot.WITHOUT_A_STACK.keys()


@pytest.fixture(scope="module")
def live(tmp_path_factory, ray_address):
    return live_run.describe(tmp_path_factory.mktemp("live"), ray_address)


@pytest.mark.parametrize(
    "section", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in snapshot.WITHOUT_A_STACK]
)
def test_nothing_has_gone(section, tmp_path):
    check(section, snapshot.WITHOUT_A_STACK[section](tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("section", sorted(LIVE_SECTIONS))
def test_nothing_has_gone_from_a_running_stack(section, live):
    check(section, live[section])


@pytest.mark.parametrize("release", SNAPSHOTS)
def test_every_config_value_is_still_accepted(release):
    values = [(key, value) for key, listed in SNAPSHOTS[release][snapshot.CONFIG_VALUES].items() for value in listed]
    found = [f"{key}={value}: {why}" for key, value in values if (why := config_keys.refusal(key, json.loads(value)))]
    assert not found, "\n".join(found)
