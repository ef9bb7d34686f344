"""The gateway service. Any number may serve one run, each on a port of its own."""

import asyncio
import logging
import os
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import web

from rollstream.config import Config
from rollstream.config.gateway import GatewayConfig
from rollstream.errors import InputError
from rollstream.gateway.app import Routes, is_loopback
from rollstream.gateway.samples import Samples
from rollstream.store import Store
from rollstream.store.episodes.agent_sessions import AgentSessions
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.store.registry import HEARTBEAT_INTERVAL, this_process
from rollstream.util.aio import race

log = logging.getLogger(__name__)

KEY_VARIABLE = "ROLLSTREAM_GATEWAY_KEY"


def api_key_for(settings: GatewayConfig) -> str | None:
    """Return the gateway's API key, if one is set. Raises InputError if the host is not loopback and there is none."""
    key = os.environ.get(KEY_VARIABLE) or None
    if not key and not is_loopback(settings.host):
        raise InputError(f"gateway.host is {settings.host!r}, which is not loopback: set a key in {KEY_VARIABLE}")
    return key


async def run_gateway(config: Config, store: Store) -> None:
    settings, samples = config.gateway or GatewayConfig(), Samples(config, store)
    app = Routes(config, samples, api_key_for(settings)).app()
    checkpoint = Checkpoint(store.client, config.dir, "server")
    # An agent that hangs up while it waits for a sample must not be given one.
    server = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.5)
    await server.setup()
    try:
        await _listen(server, settings, (await checkpoint.load() or {}).get("url", ""))
        url = settings.url or _url(settings.host, server.addresses[0][1])
        await checkpoint.save({"url": url})
        log.info("listening at %s", url)
        await race(samples.sessions.follow(), _sweep_and_send_heartbeats(store, samples.sessions, url))
    finally:
        await server.cleanup()


async def _listen(server: web.AppRunner, settings: GatewayConfig, last_url: str) -> None:
    """Listen on the configured port. If that is 0, prefer the port of `last_url` to a new one."""
    if not settings.port and last_url:
        # The previous port is in the base URL of every open sample.
        with suppress(OSError, ValueError):
            return await web.TCPSite(server, settings.host, urlsplit(last_url).port or 0, backlog=4096).start()
    try:
        await web.TCPSite(server, settings.host, settings.port, backlog=4096).start()
    except OSError as error:
        raise InputError(f"the gateway cannot listen on {settings.host}, port {settings.port}: {error}") from None


def _url(host: str, port: int) -> str:
    host = socket.gethostname() if host in ("", "0.0.0.0", "::") else host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def _sweep_and_send_heartbeats(store: Store, sessions: AgentSessions, url: str) -> None:
    process = this_process("gateway")
    while True:
        await sessions.sweep()
        process.detail = {"url": url, **await sessions.counts()}
        await store.registry.heartbeat([process])
        await asyncio.sleep(HEARTBEAT_INTERVAL)
