"""A small project on disk, which each test breaks in its own way."""

import pytest

from rollstream.check.full import check
from rollstream.config import load_config
from tests.support.command import write_config, write_jsonl


@pytest.fixture
def project(tmp_path):
    """Return a function that writes a sound config on twelve sums, with the given changes, and returns its path.

    `rows` maps a row's number to the columns that change in it. `reward_code` is the body of a user's reward.
    """

    def write(rows={}, reward_code=None, files={}, **settings):  # noqa: B006
        sums = [{"question": f"What is {i} + {i}?", "answer": str(2 * i)} | rows.get(i, {}) for i in range(12)]
        write_jsonl(tmp_path / "sums.jsonl", sums)
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        if reward_code:
            (tmp_path / "own.py").write_text(f"import os, re\ndef grade(response, task):\n    {reward_code}\n")
        reward = "own.py:grade" if reward_code else "math"
        return write_config(tmp_path, **{"tasks": "sums.jsonl", "reward": reward} | settings)

    return write


@pytest.fixture
def findings_on(project):
    return lambda **changes: check(load_config(project(**changes)))
