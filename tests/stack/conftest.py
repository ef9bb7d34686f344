"""A fixture for tests that run the command in the background."""

import pytest

from tests.support.command import in_background


@pytest.fixture
def launch(tmp_path):
    commands = []

    def launch_(*words):
        commands.append(in_background(*words, log=tmp_path / "log"))
        return commands[-1]

    yield launch_
    for command in commands:
        command.kill()
        command.wait()
