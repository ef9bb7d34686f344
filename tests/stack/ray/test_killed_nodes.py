"""What SIGKILL to `up` or to `join` leaves on a machine is gone after the next start."""

import shutil
from pathlib import Path

import psutil
import pytest

from tests.compat import namespace
from tests.compat.background import background
from tests.support.command import write_config
from tests.support.missing import missing
from tests.support.processes import alive


def kill_leader(command):
    """Send SIGKILL to the command alone, and return its descendants and its private folder."""
    family = psutil.Process(command.process.pid).children(recursive=True)
    lines = (process.cmdline() for process in alive(family))
    node = next(words for words in lines if "rollstream.stack.ray" in " ".join(words))
    command.process.kill()
    command.process.wait()
    return family, Path(next(word for word in node if word.startswith("/tmp/rs-")))


@pytest.mark.system
def test_the_next_join_and_the_next_up_clear_away_what_a_killed_one_left(tmp_path):
    if not namespace.is_available() or not shutil.which("nsenter"):
        missing("`join` is tested only in a private network, which needs `unshare`, `nsenter` and `ip`")
    config, log = write_config(tmp_path, dir="run"), tmp_path / "log"
    up = ["up", config, "--listen", "--host", namespace.ADDRESS]
    with background(*up, log=tmp_path / "up.log", wrapper=namespace.wrapper()) as stack:
        stack.until((tmp_path / "run/address.json").exists)
        beside = ["nsenter", "--user", "--net", "--preserve-credentials", f"--target={stack.process.pid}"]
        with background("join", config, "--host", namespace.ADDRESS, log=log, wrapper=beside) as node:
            node.until(lambda: "joined the Ray cluster" in node.output())
            of_node, nodes_folder = kill_leader(node)
        with background("join", config, "--host", namespace.ADDRESS, log=log, wrapper=beside) as node:
            node.until(lambda: not nodes_folder.exists())
            assert not alive(of_node)
        of_stack, stacks_folder = kill_leader(stack)

    (tmp_path / "run").rename(tmp_path / "renamed")
    with background(*up, "dir=renamed", log=log, wrapper=namespace.wrapper()) as stack:
        stack.until(lambda: not stacks_folder.exists())
        assert not alive(of_stack)
