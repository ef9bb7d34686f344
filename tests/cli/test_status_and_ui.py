"""`status` and `ui` as commands, on a run that is not there yet, then up, then stopped. Its stack has only Redis."""

import asyncio
import json
import re
import urllib.error
import urllib.request

import psutil
import pytest

from rollstream.cluster.address import Address, write_address
from rollstream.config import load_config
from rollstream.stack.stack import open_stack
from tests.support.command import in_background, rollstream, write_config
from tests.support.rig import tasks
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def overview(url):
    try:
        with urllib.request.urlopen(f"{url}/api/overview") as response:
            return json.load(response)["status"]["waiting_for"]
    except urllib.error.HTTPError as error:
        return json.load(error)["error"]


async def test_both_follow_a_run_through_its_start_and_stop_and_leave_nothing_behind(tmp_path):
    path, logs = write_config(tmp_path), [tmp_path / "ui.log", tmp_path / "watch.log"]
    commands = [
        in_background("ui", path, "--port", 0, log=logs[0]),
        in_background("status", path, "--watch", "--json", log=logs[1]),
    ]

    async def both_say(words):
        await eventually(lambda: words in overview(url) and words in logs[1].read_text())

    try:
        url = (await eventually(lambda: re.search(r"http://127\.0\.0\.1:\d+", logs[0].read_text())))[0]
        await both_say("there is no run")
        async with open_stack(load_config(path)) as stack:
            write_address(stack.config, Address(redis=stack.store.client.url))
            await stack.store.batches.submit("b", tasks(3))
            await both_say("no scheduler is alive")
        await both_say("the run is stopped with 3 tasks pending")
        children = [child for command in commands for child in psutil.Process(command.pid).children(recursive=True)]
    finally:
        for command in commands:
            command.terminate()
        statuses = [await asyncio.to_thread(command.wait) for command in commands]

    assert statuses == [0, 0] and children and not any(child.is_running() for child in children)
    assert all(json.loads(line)["name"] == "run" for line in logs[1].read_text().splitlines() if line[0] == "{")
    text = rollstream("status", path, "--batch", "b").stdout
    assert "3 submitted, 3 pending" in text and re.search(r"q0 +b +queued", text)
    assert "there is no batch 'c'" in rollstream("status", path, "--batch", "c", expect=2).stderr
