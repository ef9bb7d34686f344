"""Fixtures that every area shares. Redis is always real; `rig` leaves out only Ray."""

import gc
import os
import secrets
import tempfile
from pathlib import Path

import pytest

from rollstream.cluster.ray.environment import QUIET
from rollstream.config import load_config
from rollstream.stack.ray import head as ray_head
from rollstream.store import Store
from tests.support.rig import Rig
from tests.support.servers import RayHead, RedisServer

pytest_plugins = [
    "tests.support.crashes",
    "tests.support.gpus",
    "tests.support.hangs",
    "tests.support.obedient",
    "tests.support.stage",
    "tests.support.toy",
    "tests.support.trl",
]

# Before anything imports Ray, in this process or in one that it starts.
os.environ.update(QUIET | ray_head.joining_environment())
os.environ.pop("RAY_ADDRESS", None)
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# As in the services. With torch and transformers loaded, the default spends a tenth of this process's time collecting.
gc.set_threshold(50_000, 10, 10)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Have parallel workers take the files with slow tests first, so that neither is left alone with a long one."""
    if hasattr(config, "workerinput"):
        slow = {item.path for item in items if item.get_closest_marker("slow")}
        items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(scope="session")
def redis_url():
    with RedisServer(durable=False) as server:
        yield server.url


@pytest.fixture
def own_redis():
    """A durable server for one test, which may kill and restart it."""
    with RedisServer(durable=True) as server:
        yield server


@pytest.fixture(scope="session")
def ray_address():
    """One cluster for all tests: put it in a config as `ray`, and no stack has to start its own."""
    with tempfile.TemporaryDirectory(prefix="rs-", dir="/tmp") as runtime, RayHead(Path(runtime)) as address:
        yield address


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def make_config(redis_url, tmp_path):
    """A config on the `sim` engine under a fresh name. Sections given are merged into the defaults."""
    name = f"t{secrets.token_hex(4)}"

    def make(**given):
        raw = {
            "name": name,
            "base": tmp_path,
            "dir": tmp_path / "run",
            "redis": redis_url,
            "engine": {"kind": "sim"},
            "sampling": {"max_tokens": 8},
            "runners": {"count": 2, "slots": 8},
            "scheduler": {"backoff": 0.01},
        }
        for key, value in given.items():
            raw[key] = raw[key] | value if isinstance(raw.get(key), dict) else value
        return load_config(raw)

    return make


@pytest.fixture
async def open_store(make_config):
    """A bare store, with no service behind it."""
    stores = []

    async def open_(**given):
        config = make_config(**given)
        stores.append(await Store(config.redis, config.name).open(config))
        return stores[-1]

    yield open_
    for store in stores:
        await store.close()


@pytest.fixture
async def rig(make_config):
    """`await rig(**config)` starts the real services on this event loop, with actors that are plain objects."""
    rigs = []

    async def start(**given):
        rigs.append(Rig(make_config(**given)))
        return await rigs[-1].start()

    yield start
    for started in rigs:
        await started.stop()
