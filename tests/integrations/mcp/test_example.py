"""examples/mcp, whose server is the mcp package's own, over both transports."""

import base64
import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from rollstream.config import load_config
from tests.support.rig import Rig, tasks
from tests.support.scripted import assert_exact, script, user_file
from tests.support.vision import noise
from tests.support.waiting import eventually

EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "mcp"
pytestmark = pytest.mark.system


def shopper(prompt):
    wanted = re.findall(r"(\d) (pen|notebook|stapler)s", prompt)
    calls = [("prices", {}), ("add_to_cart", {"item": "pen", "quantity": "some"})]
    calls += [("add_to_cart", {"item": item, "quantity": int(count)}) for count, item in wanted]
    if (turn := prompt.count("</tool_response>")) < len(calls):
        return f"<tool_call>{json.dumps({'name': calls[turn][0], 'arguments': calls[turn][1]})}</tool_call>"
    return prompt.rpartition("<tool_response>")[2].partition("<")[0].strip()


async def test_the_example_fills_a_cart_for_each_episode(make_config, monkeypatch):
    served, own = script(monkeypatch, shopper), make_config()
    overrides = ["engine.kind=sim", "sampling.max_tokens=200", "tasks.n=1", "runners.count=1"]
    overrides += [f"{key}={getattr(own, key)}" for key in ("redis", "dir", "name")]
    rig = await Rig(load_config(EXAMPLE / "run.yaml", overrides)).start()
    try:

        async def both():
            return len(groups := await rig.delivered()) == 2 and groups

        experiences = [experience for group in await eventually(both) for experience in group.experiences]
    finally:
        await rig.stop()
    assert sorted((one.response, one.reward) for one in experiences) == [("26", 1), ("51", 1)]
    prices, refusal = [message["content"] for message in experiences[0].messages if message["role"] == "tool"][:2]
    assert json.loads(prices)["pen"] == 3 and refusal.startswith("Error: ") and "quantity" in refusal
    assert_exact(experiences, served)


OVER_HTTP = """
import socket, sys, uvicorn
from mcp.types import ImageContent
from shop import server

@server.tool(annotations={"readOnlyHint": True})
def photo() -> list[ImageContent]:
    return [ImageContent(type="image", mimeType="image/png", data=open(sys.argv[2]).read())]

uvicorn.Server(uvicorn.Config(server.streamable_http_app())).run([socket.socket(fileno=int(sys.argv[1]))])
"""
WORKFLOW = """
SEEN = []

async def flow(task, ctx):
    SEEN.extend([await ctx.tools["add_to_cart"](item="pen", quantity=2), await ctx.tools["photo"]()])
    chat = ctx.chat(task.messages)
    await chat.generate()
    return chat.experience(1.0)
"""


async def test_the_same_server_over_http_sends_an_image_of_more_than_a_megabyte(rig, tmp_path):
    picture, user = noise(0, 640, 640), user_file(tmp_path, WORKFLOW)
    (data := tmp_path / "photo").write_bytes(base64.b64encode(picture.data))
    assert data.stat().st_size > 1 << 20
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-B", "-c", OVER_HTTP, str(listener.fileno()), data]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        process = subprocess.Popen(command, cwd=EXAMPLE, pass_fds=[listener.fileno()])
    try:
        started = await rig(workflow="user.py:flow", mcp_servers={"shop": {"url": url}}, runners={"count": 1})
        await started.roll(tasks(1))
        assert ["6", [picture]] == user.SEEN
    finally:
        process.kill()
        process.wait()
