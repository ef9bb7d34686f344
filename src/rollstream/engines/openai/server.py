"""The HTTP client for an OpenAI-compatible server.

A request is sent once and has no timeout of its own, since the sample's deadline bounds it.
"""

import os
import socket
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from rollstream.errors import InputError, RollstreamError, UnavailableError, describe


class ServerRefusedError(RollstreamError):
    """The server answered with an error status, or with a body that cannot be used."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def check_reachable(url: str) -> None:
    """Raise InputError if nothing listens at `url`, so that a first start does not wait for a wrong address."""
    parts = urlsplit(url)
    try:
        socket.create_connection((parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)), 10).close()
    except OSError as error:
        raise InputError(f"engine.url: nothing answers at {url} ({error.strerror or error})") from None


class Server:
    """An HTTP session with one server, authenticated by the key in an environment variable if that is set."""

    def __init__(self, url: str, key_variable: str) -> None:
        self.url, self._root = url, url.removesuffix("/v1")
        self._key_variable, self._key = key_variable, os.environ.get(key_variable, "").strip()
        self._session = aiohttp.ClientSession(
            # vLLM closes an idle connection after 5 s, which could race with a new request, so we close it sooner.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(sock_connect=30),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
        )

    async def api(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Call a route of the OpenAI API, with POST if there is a body and with GET otherwise."""
        return await self._send("GET" if body is None else "POST", self.url + path, body)

    async def control(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        """Call one of vLLM's own routes, which are outside `/v1`."""
        return await self._send(method, self._root + path, body)

    async def events(self, path: str, body: dict[str, Any]) -> AsyncGenerator[Any, None]:
        """POST to a route of the OpenAI API, and yield the data of each server-sent event."""
        url, rest = self.url + path, b""
        async with self._response("POST", url, body) as response:
            # aiohttp's own reader of lines refuses one as long as an event that repeats the prompt.
            async for data in response.content.iter_any():
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:") and (text := line[5:].strip()) != b"[DONE]":
                        event = _decode(text, url)
                        if isinstance(event, dict) and (error := event.get("error")):
                            status = error.get("code") if isinstance(error, dict) else None
                            raise self._refusal(url, status if isinstance(status, int) else 500, text)
                        yield event

    async def _send(self, method: str, url: str, body: dict[str, Any] | None) -> Any:
        async with self._response(method, url, body) as response:
            data = await response.read()
        return _decode(data, url) if data else None

    @asynccontextmanager
    async def _response(
        self, method: str, url: str, body: dict[str, Any] | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a successful response. Raises ServerRefusedError for any other, and UnavailableError if it breaks."""
        try:
            # A cancellation here closes the connection, which is how a server learns of an abort.
            async with self._session.request(method, url, json=body, allow_redirects=False) as response:
                if response.status >= 300:
                    raise self._refusal(url, response.status, await response.read())
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnavailableError(f"cannot reach {url}: {self._redact(describe(error))}") from None

    def _refusal(self, url: str, status: int, data: bytes) -> ServerRefusedError:
        if status in (401, 403):
            state = "refuses the key in" if self._key else "wants a key: set"
            return ServerRefusedError(f"{self.url} {state} the environment variable {self._key_variable}", status)
        text = " ".join(self._redact(data.decode(errors="replace")).split())
        return ServerRefusedError(f"{url} answers {status}: {text[:400]}", status)

    def _redact(self, text: str) -> str:
        """Remove the API key from a message, since servers quote what they were sent."""
        return text.replace(self._key, "***") if self._key else text

    async def close(self) -> None:
        await self._session.close()


def _decode(data: bytes, url: str) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        raise ServerRefusedError(f"{url} does not answer in JSON", 200) from None
