"""The address and secrets files that each release wrote are still read, field by field."""

import json
import secrets
import socket

import pytest

import rollstream as rs
from tests.compat import cli, namespace
from tests.compat.background import background
from tests.compat.stored import HOST, RELEASES, copy_run, expected, redis_with
from tests.support.command import write_config

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def place(stored, folder, **changes):
    """Put a stored file in a run's folder, with the test's own servers or secrets in place of the recorded ones."""
    fields = json.loads(stored.read_text())
    assert changes.keys() <= fields.keys()
    (folder / "data").mkdir(exist_ok=True)
    (folder / "data" / stored.name).write_text(json.dumps(fields | changes))
    return fields | changes


def test_a_client_finds_redis_and_ray_by_the_address(release, tmp_path):
    source = release / "training"
    config, server = copy_run(source, tmp_path), redis_with(source / "data/redis")
    address = place(source / "data/address.json", tmp_path, redis=server.url)
    with server, rs.connect(config) as run:
        assert run.status()["outcomes"]["delivered"] == expected(source, "status.json")["outcomes"]["delivered"]
        assert run.config.ray == address["ray"]


def test_a_client_is_told_which_host_has_the_run(release, tmp_path):
    place(release / "training/data/address.json", tmp_path, redis=f"unix://{tmp_path}/absent.sock")
    with pytest.raises(rs.errors.UnavailableError, match=HOST):
        rs.connect(write_config(tmp_path, dir="data"), timeout=0)


def test_join_tries_only_an_address_that_is_for_other_hosts(release, tmp_path):
    config = write_config(tmp_path, dir="data")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        ray = f"127.0.0.1:{deaf.getsockname()[1]}"
        place(release / "training/data/address.json", tmp_path, ray=ray)
        assert "--listen" in cli.attempt("join", config, "--timeout", 0).errors
        place(release / "listening/address.json", tmp_path, ray=ray)
        assert ray in cli.attempt("join", config, "--timeout", 0).errors


@pytest.mark.slow
def test_a_run_listens_again_with_its_stored_port_and_secrets(release, tmp_path):
    if not namespace.is_available():
        pytest.skip("`up --listen` is tested only in a private network, which needs `unshare` and `ip`")
    password, token = secrets.token_hex(32), secrets.token_hex(32)
    stored = place(release / "listening/secrets.json", tmp_path, password=password, token=token)
    words = ["up", write_config(tmp_path, dir="data"), "--listen", "--host", namespace.ADDRESS]
    with background(*words, log=tmp_path / "log", wrapper=namespace.wrapper()) as stack:
        stack.until((path := tmp_path / "data/address.json").exists)
        address = json.loads(path.read_text())
    assert address["redis"] == f"redis://:{password}@{namespace.ADDRESS}:{stored['port']}"
    assert address["ray_environment"]["RAY_AUTH_TOKEN"] == token
    assert address.keys() >= json.loads((release / "listening/address.json").read_text()).keys()
    assert json.loads((tmp_path / "data/secrets.json").read_text()).items() >= stored.items()
