"""Writes one release's folder with the code that is on the path. `record.py` runs this, inside its namespaces."""

import json
import re
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import rollstream as rs
import tests.conftest  # noqa: F401  It sets the environment that keeps Ray to loopback.
from tests.compat import namespace
from tests.compat.background import background
from tests.compat.scenarios.play import SCENARIOS
from tests.compat.stored import HOST, copy_run, redis_with, reports
from tests.compat.surface import snapshot
from tests.support.command import write_config
from tests.support.servers import RayHead
from tests.support.waiting import until

HERE = Path(__file__).parent


def main(root):
    assert Path(rs.__file__).is_relative_to(root), f"{rs.__file__} is not the release's"
    socket.sethostname(HOST)
    (release := root / "release").mkdir()
    for scenario in SCENARIOS:
        _store_run(scenario, root / scenario.__name__, release / scenario.__name__)
    _store_listening(root / "listening", release / "listening")
    with tempfile.TemporaryDirectory(prefix="rs-", dir="/tmp") as runtime, RayHead(Path(runtime)) as address:
        snapshot.write(release / "surface.yaml", root / "surface", address)


def _store_run(scenario, folder, target):
    shutil.copytree(HERE / "scenarios" / scenario.__name__, folder)
    config = folder / "run.yaml"
    if "flow.py" in config.read_text():
        shutil.copy(HERE / "scenarios/flow.py", folder)
    files = scenario(config)
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("gates", "logs", "__pycache__", ".*"))
    _rewrite_as_commands(target / "data/redis")
    _blank_secrets(target / "data/address.json")

    files |= reports(config)
    assert reports(copy_run(target, folder / "rewritten")).items() <= files.items(), "the rewrite changed the run"
    restored = reports(copy_run(target, folder / "restored", with_redis=False))
    files["without_redis.json"] = {"status": restored["status.json"], "rows": len(restored["export.jsonl"])}
    (target / "expected").mkdir()
    for name, value in files.items():
        lines = map(json.dumps, value) if name.endswith(".jsonl") else [json.dumps(value, indent=2)]
        (target / "expected" / name).write_text("".join(f"{line}\n" for line in lines))


def _rewrite_as_commands(data):
    """Compact the append-only file into plain commands: its RDB preamble has a version that other servers refuse."""
    with redis_with(data) as server, server.client() as client:
        client.config_set("aof-use-rdb-preamble", "no")
        client.bgrewriteaof()
        until(
            lambda: not any(map(client.info("persistence").get, ("aof_rewrite_in_progress", "aof_rewrite_scheduled")))
        )
        until(lambda: not list(server.folder.rglob("*.rdb")))
        shutil.rmtree(data)
        shutil.copytree(server.folder / "data", data)


def _store_listening(folder, target):
    """The address and secrets files of `up --listen`."""
    folder.mkdir()
    address = folder / "data/address.json"
    words = ["up", write_config(folder, dir="data"), "--listen", "--host", namespace.ADDRESS]
    with background(*words, log=folder / "log") as stack:
        stack.until(lambda: address.exists() and json.loads(address.read_text())["ray"])
        target.mkdir()
        for name in ("address.json", "secrets.json"):
            _blank_secrets(Path(shutil.copy(folder / "data" / name, target)))


def _blank_secrets(path):
    if path.exists():
        path.write_text(re.sub(r"[0-9a-f]{64}", "not-a-secret", path.read_text()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
