"""Opens the streams to an MCP server, as its settings say, and keeps their secrets out of messages."""

import inspect
import os
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from rollstream.config.mcp import REFERENCE, McpServerConfig
from rollstream.errors import InputError, RollstreamError
from rollstream.util.commands import OutputPipe, guarded, quote_stderr, search_path

try:
    from mcp import StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client
    from mcp.shared._httpx_utils import create_mcp_http_client
except ImportError:
    raise InputError("`mcp_servers` needs the mcp package, 1.30 or later: pip install 'rollstream[mcp]'") from None

_STDERR_BYTES = 1 << 14
_CLOSE_SECONDS = 2.0
"""The timeout of the request that ends an HTTP session. mcp gives a process as long to end before it gets SIGTERM."""
_SHORTEST_SECRET = 4
"""A shorter value, such as `1`, is left in messages, which would otherwise be unreadable."""
# Release 2 of mcp refuses an event of more than 1 MiB by default, and an image may well be larger.
_HTTP_OPTIONS: dict[str, Any] = dict.fromkeys(
    {"max_sse_event_size"} & inspect.signature(streamable_http_client).parameters.keys()
)


class McpTransport:
    """The way to one server, with the environment variables of its settings filled in."""

    def __init__(self, name: str, settings: McpServerConfig, base: Path) -> None:
        """Raises InputError for a variable that is not set."""
        self.name, self.timeout = name, settings.timeout
        self.has_sessions = False
        """Whether the server has named an HTTP session. One that names none keeps no state in them."""
        self._secrets: set[str] = set()
        self._command = [self._fill(word) for word in (settings.command, *settings.args) if word is not None]
        self._cwd = base / Path(self._fill(settings.cwd or "")).expanduser()
        self._url = self._fill(settings.url or "")
        self._env = {key: self._fill(value) for key, value in settings.env.items()}
        self._headers = {key: self._fill(value) for key, value in settings.headers.items()}
        self._secrets.update(self._env.values(), self._headers.values())

    def _fill(self, text: str) -> str:
        for variable in REFERENCE.findall(text):
            if not os.environ.get(variable):
                raise InputError(
                    f"mcp_servers.{self.name}: the environment variable {variable} is not set "
                    "(for runners on other nodes, list it in `cluster.env`)"
                )
            self._secrets.add(os.environ[variable].strip())
        return REFERENCE.sub(lambda match: os.environ[match[1]], text)

    def without_secrets(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else text
        return text

    async def open(self, stack: AsyncExitStack) -> tuple[Any, Any, Callable[[], str]]:
        """Return the streams from and to the server, which `stack` closes, and a function that quotes its stderr."""
        if self._url:
            http = await stack.enter_async_context(create_mcp_http_client(self._headers))
            http.timeout = None  # Each request has the settings' timeout as a whole.
            http.event_hooks = {"response": [self._read_head]}
            streams = streamable_http_client(self._url, http_client=http, **_HTTP_OPTIONS)
            incoming, outgoing, *_ = await stack.enter_async_context(streams)
            stack.callback(setattr, http, "timeout", _CLOSE_SECONDS)
            return incoming, outgoing, str
        if not self._cwd.is_dir():
            raise RollstreamError(f"its `cwd` {self._cwd} is not a folder")
        stack.callback((stderr := OutputPipe(_STDERR_BYTES)).close)
        program, *args = guarded(self._command)
        env = {"PATH": search_path()} | self._env
        parameters = StdioServerParameters(command=program, args=args, env=env, cwd=self._cwd)
        incoming, outgoing = await stack.enter_async_context(stdio_client(parameters, stderr.writer))
        return incoming, outgoing, lambda: quote_stderr(self.without_secrets(stderr.text()))

    async def _read_head(self, response: Any) -> None:
        """End the connection at an HTTP error. Release 2 of mcp would report one as it reports a tool's own error."""
        self.has_sessions |= "mcp-session-id" in response.headers
        if response.is_error and response.request.method == "POST":
            raise RollstreamError(f"it answered with HTTP status {response.status_code} {response.reason_phrase}")
