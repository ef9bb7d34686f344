"""A run's folder admits one stack at a time. Hosts are only names here; test_listen_and_join has real ones."""

import asyncio
import errno
import fcntl
import json
import socket

import pytest

from rollstream.errors import InputError
from rollstream.stack import folder
from rollstream.stack.folder import in_use, locked
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def runs_inline(monkeypatch):
    monkeypatch.setattr(folder, "HEARTBEAT_INTERVAL", 0.02)


def leave_owner(path, host):
    (path / "owner").write_text(json.dumps({"host": host, "pid": 7, "token": "theirs"}))


async def take(path):
    async with locked(path):
        return json.loads((path / "owner").read_text())["host"]


@pytest.mark.parametrize("other", ["same host", "other host", "no flock"])
async def test_a_living_holder_keeps_others_out(other, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if other == "no flock":
        monkeypatch.setattr(fcntl, "flock", unsupported)
    holder = socket.gethostname()
    async with locked(tmp_path) as lock:
        if other == "other host":
            monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
        assert in_use(tmp_path)
        with pytest.raises(InputError, match=rf"in use by another rollstream \(process \d+ on {holder}\)"):
            await take(tmp_path)
    assert not lock.lost and not in_use(tmp_path)


async def test_a_dead_hosts_lock_is_outwaited_though_the_file_system_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "HEARTBEAT_TIMEOUT", 0.1)
    leave_owner(tmp_path, socket.gethostname())
    with folder._lock_file(tmp_path).open("w") as kept:
        fcntl.flock(kept, fcntl.LOCK_EX)
        monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
        assert await take(tmp_path) == "elsewhere"


async def test_a_killed_stack_on_this_host_costs_no_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "HEARTBEAT_TIMEOUT", 10_000)
    leave_owner(tmp_path, socket.gethostname())
    assert not in_use(tmp_path)
    await asyncio.wait_for(take(tmp_path), 60)


async def test_a_holder_that_was_taken_over_is_told_and_leaves_the_new_claim(tmp_path):
    errors = []
    async with locked(tmp_path) as lock:
        lock.on_loss = errors.append
        await eventually(lambda: errors or leave_owner(tmp_path, "elsewhere"))
    assert str(errors[0]) == f"{tmp_path} was taken over by process 7 on elsewhere" and (tmp_path / "owner").exists()
