"""Real servers for tests."""

import os
import tempfile
from pathlib import Path

import redis

from rollstream.stack.embedded import server_command
from rollstream.stack.ray import head as ray_head
from rollstream.stack.supervision import processes
from tests.support.waiting import until


class RedisServer:
    """A Redis server on a private Unix socket. ROLLSTREAM_TEST_REDIS names another binary to test against."""

    def __init__(self, durable):
        self._scratch = tempfile.TemporaryDirectory(prefix="rs-", dir="/tmp")
        self.folder = Path(self._scratch.name)
        self.url = f"unix://{self.folder}/redis.sock"
        self._command = server_command(self.folder / "data", self.folder / "redis.sock", durable=durable)
        self._command[0] = os.environ.get("ROLLSTREAM_TEST_REDIS", self._command[0])

    def client(self):
        return redis.Redis.from_url(self.url, protocol=2)

    def start(self):
        self.process = processes.spawn(self._command, os.environ, self.folder / "log")
        until(self._answers)

    def _answers(self):
        try:
            with self.client() as client:
                return client.ping()
        except redis.ConnectionError:
            return False

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._scratch.cleanup()


class RayHead:
    """A context manager that runs a Ray head on loopback, and gives its address."""

    def __init__(self, runtime):
        self._runtime = runtime

    def __enter__(self):
        environment = ray_head.head_environment(self._runtime, {})
        self._process = processes.spawn(ray_head.head_command(self._runtime), environment, self._runtime / "log")
        until(lambda: ray_head.address_file(self._runtime).exists() or self._process.poll() is not None, 300)
        assert self._process.poll() is None, (self._runtime / "log").read_text()
        return ray_head.address_file(self._runtime).read_text()

    def __exit__(self, *_):
        processes.kill(processes.family(self._process.pid))
        self._process.wait()
