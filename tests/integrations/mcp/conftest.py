"""The scripted MCP server, over both transports."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import mcp_server
from tests.support.processes import alive


class ScriptedServer:
    """Settings for tests/support/mcp_server.py, and what its processes have logged."""

    def __init__(self, folder):
        self.log, self.process = Path(folder, "server.log"), None
        self._args = ["-I", "-S", mcp_server.__file__, str(self.log)]

    def stdio(self, **settings):
        return {"command": sys.executable, "args": self._args} | settings

    def http(self, sessions=False, **settings):
        command = [sys.executable, *self._args, "--http", "0"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        url = f"http://127.0.0.1:{int(self.process.stdout.readline())}/mcp{'?sessions' * sessions}"
        return {"url": url, "headers": {"Authorization": "Bearer ${TEST_TOKEN}"}} | settings

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.stdout.close()
            self.process.wait()

    def events(self):
        return [(int(pid), event) for pid, event in map(str.split, self.log.read_text().splitlines())]

    def calls(self):
        return [event for _, event in self.events() if event != "start"]

    def living(self):
        return [each.pid for each in alive(psutil.Process(pid) for pid, _ in self.events() if psutil.pid_exists(pid))]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_TOKEN", "open-sesame")
    yield (scripted := ScriptedServer(tmp_path))
    scripted.stop()
