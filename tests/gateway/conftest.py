"""Fixtures that start a rig with a gateway, and an agent to call it."""

import aiohttp
import openai
import pytest

from rollstream.gateway.service import run_gateway
from rollstream.store.recovery.checkpoints import Checkpoint
from tests.support.waiting import eventually


class Agent:
    """An external agent that calls a rig's gateway over HTTP."""

    def __init__(self, rig, http):
        self.rig, self.http, self._clients = rig, http, []

    async def start_gateway(self):
        await self.rig.store.registry.forget_processes()
        await self.rig.start_service("gateway", run_gateway)

        async def is_up():
            return self.rig.services["gateway"].done() or "gateway" in [
                p.role for p in await self.rig.store.registry.processes()
            ]

        await eventually(is_up)
        self.url = (await Checkpoint(self.rig.store.client, None, "server").load())["url"]

    async def post(self, url, body=None, expect=200, **options):
        async with self.http.post(url if "://" in url else self.url + url, json=body, **options) as response:
            answer = await response.json()
        assert response.status == expect, answer
        return answer.get("error") or answer

    async def open(self, group=None, **options):
        return await self.post("/samples", {"group": group}, **options)

    async def say(self, sample, *texts, expect=200, headers=None, **more):
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        body = {"model": "any", "messages": messages, **more}
        answer = await self.post(sample["base_url"] + "/chat/completions", body, expect, headers=headers)
        return answer["choices"][0]["message"]["content"] if expect == 200 else answer

    async def reward(self, sample, reward, expect=200, **more):
        return await self.post(sample["reward_url"], {"reward": reward, **more}, expect)

    def client(self, sample, **options):
        self._clients.append(openai.AsyncOpenAI(base_url=sample["base_url"], api_key="unused", **options))
        return self._clients[-1]

    async def counts(self):
        async with self.http.get(self.url + "/health") as response:
            return (await response.json())["samples"]

    async def groups(self, count=1):
        async def enough():
            return len(groups := await self.rig.delivered()) >= count and groups

        return await eventually(enough)

    async def close(self):
        for client in self._clients:
            await client.close()


@pytest.fixture
async def gateway(rig):
    agents = []
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as http:

        async def start(**config):
            agents.append(Agent(await rig(**{"gateway": {"port": 0}, "sampling": {"max_tokens": 100}} | config), http))
            await agents[-1].start_gateway()
            return agents[-1]

        yield start
        for agent in agents:
            await agent.close()


@pytest.fixture
async def messages_client():
    """Return a function that makes Anthropic's client for a sample. It validates each reply and event."""
    import anthropic

    clients = []

    def client(sample):
        options = {"base_url": sample["anthropic_base_url"], "api_key": "unused", "_strict_response_validation": True}
        clients.append(anthropic.AsyncAnthropic(**options))
        return clients[-1]

    yield client
    for each in clients:
        await each.close()
