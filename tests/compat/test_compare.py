"""The comparison passes additions, and fails each kind of change that breaks a caller."""

import pytest

from tests.compat.surface.compare import breaks, key_paths
from tests.compat.surface.python_api import signature


def released(a, b=1, *, c=(), **more): ...


async def awaited(a, b=1, *, c=(), **more): ...


@pytest.mark.parametrize(
    ("later", "said"),
    [
        (lambda a, b=1, d=0, *, c=(), e=0, **more: None, []),
        (lambda a=0, b=1, c=(), **renamed: None, []),
        (lambda a, b=1, **more: None, ["c=: is gone"]),
        (lambda a, b=1, *, c=(): None, ["**: is gone"]),
        (lambda a, b=2, *, c=(), **more: None, ["b=: was 1 and is now 2"]),
        (lambda a, b, *, c=(), **more: None, ["b=: was 1 and is now 'required'"]),
        (lambda a, d=0, b=1, *, c=(), **more: None, ["2: was 'b' and is now 'd'"]),
        (lambda a, *, b=1, c=(), **more: None, ["2: is gone"]),
        (lambda a, /, b=1, *, c=(), **more: None, ["a=: is gone", "a/: is new and required"]),
        (lambda a, b=1, *, d, c=(), **more: None, ["d=: is new and required"]),
        (awaited, ["call: was 'plain' and is now 'await'"]),
    ],
)
def test_a_signature_may_only_gain_what_is_optional(later, said):
    assert breaks(signature(released), signature(later)) == said


def test_something_new_may_have_required_parts():
    assert breaks({"old": {}}, {"old": {}, "new": {"path": "required"}}) == []


def test_a_key_may_be_added_at_any_depth_and_removed_at_none():
    old = key_paths({"next_step": {"tasks": [{"task": "a", "state": "running"}]}})
    assert breaks(old, key_paths({"next_step": {"tasks": [{"task": "b", "state": None, "new": 1}]}, "new": 1})) == []
    assert breaks(old, key_paths({"next_step": {"tasks": [{"task": "a"}]}})) == ["next_step.tasks[].state: is gone"]
