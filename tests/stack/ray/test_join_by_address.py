"""`rollstream join HOST:PORT`, which has no config and so takes its log settings from overrides."""

import json
import os
import socket

import pytest

from tests.support.command import rollstream


@pytest.fixture
def address():
    """Yield a loopback address on which nothing listens, so that `join` logs that it is waiting and then gives up."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shared", "own"), [("dir=/data logs.format=json", []), ("logs.format=text", ["logs.format=json"])]
)
def test_it_takes_the_log_format_from_the_overrides(address, shared, own):
    done = rollstream("join", address, *own, "--timeout=1", expect=1, env=os.environ | {"ROLLSTREAM_OVERRIDES": shared})
    record = json.loads(done.stderr.splitlines()[0])
    assert record["role"] == "node" and record["message"].startswith("waiting")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"), [("runners.count=2", "is an address"), ("logs.format=xml", "logs.format")]
)
def test_it_refuses_what_it_cannot_use(address, setting, message):
    assert message in rollstream("join", address, setting, "--timeout=0", expect=2).stderr
