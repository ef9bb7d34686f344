"""The drill's outside agent. It knows only the gateway's URL, and handles an outage by sending the request again."""

import asyncio
import secrets
from contextlib import suppress
from typing import Any

import aiohttp

from rollstream.errors import RollstreamError


class _SampleCancelledError(Exception):
    """The gateway's answer that a sample's task has stopped."""


async def play_samples(session: aiohttp.ClientSession, url: str) -> None:
    """Open a sample at the gateway, request one reply and finish the sample, over and over."""
    while True:
        # The reader's restore can make a running task too stale. The task is then queued again, or else counts as lost.
        with suppress(_SampleCancelledError):
            sample = await _post(session, f"{url}/samples", {})
            await _post(session, f"{sample['base_url']}/chat/completions", {"messages": sample["task"]["messages"]})
            await _post(session, sample["reward_url"], {})


async def _post(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> dict[str, Any]:
    """POST under one idempotency key until it succeeds, retrying connection errors, timeouts and status 503."""
    headers = {"Idempotency-Key": secrets.token_hex(8)}
    while True:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with session.post(url, json=body, headers=headers) as response:
                if response.status == 200:
                    return dict(await response.json())
                if response.status == 410 and (await response.json())["error"]["code"] == "sample_cancelled":
                    raise _SampleCancelledError
                if response.status != 503:
                    raise RollstreamError(f"the gateway refused an agent: {await response.text()}")
        await asyncio.sleep(0.2)
