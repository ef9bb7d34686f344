"""The config's MCP servers in one process: their tools, the connection that an episode uses, and what is recorded."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import Any, Literal

from rollstream.config import Config, McpServerConfig
from rollstream.episodes.journal.steps import run_step
from rollstream.errors import InputError, RollstreamError
from rollstream.integrations.mcp.connection import Json, McpConnection
from rollstream.integrations.mcp.results import tool_result
from rollstream.integrations.mcp.transport import McpTransport
from rollstream.util.bridge import BackgroundBridge
from rollstream.util.loading import suggest
from rollstream.workflows.configured_tools import ToolServers
from rollstream.workflows.context import Context
from rollstream.workflows.tool_schemas import ServedTool


class McpServers(ToolServers):
    """The servers of `mcp_servers`. `ToolServers` describes the methods."""

    def __init__(self, config: Config) -> None:
        """Open each server once, to list its tools. Raises InputError."""
        self._servers = [
            _McpServer(settings, McpTransport(name, settings, config.base))
            for name, settings in config.mcp_servers.items()
        ]
        # The caller may be on an event loop, or on none.
        with closing(BackgroundBridge()) as bridge:
            bridge.run(self._list_tools())
        self.schemas = {server.name: list(server.schemas.values()) for server in self._servers}

    async def _list_tools(self) -> None:
        for error in await asyncio.gather(*(server.list_tools() for server in self._servers), return_exceptions=True):
            if error:
                raise InputError(str(error)) if isinstance(error, RollstreamError) else error

    @asynccontextmanager
    async def episode(self, ctx: Context) -> AsyncIterator[dict[str, Callable[..., Any]]]:
        uses = [_ServerInEpisode(server, ctx) for server in self._servers]
        try:
            yield {
                name: ServedTool(schema, partial(use.run, name), ctx._bridge)
                for use in uses
                for name, schema in use.server.schemas.items()
            }
        finally:
            await McpConnection.close_all([own for use in uses if (own := use.end())])
        # A workflow, or an agent framework in it, may have caught the error and shown it to the model.
        if failure := next((use.failure for use in uses if use.failure), None):
            raise failure

    async def close(self) -> None:
        await McpConnection.close_all([connection for server in self._servers for connection in server.connections])


class _McpServer:
    """One entry of `mcp_servers`."""

    def __init__(self, settings: McpServerConfig, transport: McpTransport) -> None:
        self.name, self.settings, self._transport = transport.name, settings, transport
        self.tools: dict[str, Json] = {}
        self.schemas: dict[str, Json] = {}
        self.connections: set[McpConnection] = set()
        self._shared: McpConnection | None = None
        self._record = settings.record

    async def list_tools(self) -> None:
        connection = self.connect()
        try:
            await connection.opened()
        finally:
            await McpConnection.close_all([connection])
        names = [tool["name"] for tool in connection.tools]
        for name in self.settings.only or names:
            if name not in names:
                raise InputError(f"the MCP server {self.name!r} has no tool {name!r}: {suggest(name, names)}")
            if names.count(name) > 1:
                raise InputError(f"the MCP server {self.name!r} lists two tools named {name!r}")
            tool = self.tools[name] = connection.tools[names.index(name)]
            function = {"name": name, "description": tool.get("description", ""), "parameters": tool["inputSchema"]}
            self.schemas[name] = {"type": "function", "function": function}
        if not self.tools:
            raise InputError(f"the MCP server {self.name!r} lists no tools")
        if self._record == "auto":
            self._record = self._default_record()

    def _default_record(self) -> Literal["all", "reads", "none"]:
        if self.settings.url and (self.settings.shared or not self._transport.has_sessions):
            return "all"  # The server's state outlives the runner, so a write that is sent again would run twice.
        # Writes may rebuild another state than the first run's, and a recorded read of it would hide that.
        return "reads" if all(self.hint(tool, "readOnlyHint") for tool in self.tools) else "none"

    def connect(self) -> McpConnection:
        self.connections.add(connection := McpConnection(self._transport))
        connection.task.add_done_callback(lambda _: self.connections.discard(connection))
        return connection

    async def shared_connection(self) -> McpConnection:
        """Return the runner's one connection, which is opened anew if it has ended."""
        if self._shared:
            await self._shared.wait_for_ping()
        if not self._shared or self._shared.has_ended:
            self._shared = self.connect()
        return self._shared

    def hint(self, tool: str, name: str, default: bool = False) -> bool:
        return bool(self.tools[tool].get("annotations", {}).get(name, default))

    def is_recorded(self, tool: str) -> bool:
        """Return whether the journal answers a tool's calls after a crash. docs/mcp.md gives the reasons."""
        if self._record == "reads":
            return self.hint(tool, "readOnlyHint") and self.hint(tool, "openWorldHint", default=True)
        return self._record == "all"

    def check_unchanged(self, tool: str, connection: McpConnection) -> None:
        """Raise RollstreamError if a connection's tool is not the one whose schema and hints are in use."""
        listed = next((each for each in connection.tools if each["name"] == tool), {})
        if any(listed.get(key) != self.tools[tool].get(key) for key in ("inputSchema", "annotations")):
            raise RollstreamError(
                f"the MCP server {self.name!r} has changed or dropped its tool {tool!r}: start the run again"
            )


class _ServerInEpisode:
    """One episode's use of a server. Its connection is opened by the first call that the journal does not answer."""

    def __init__(self, server: _McpServer, ctx: Context) -> None:
        self.server, self._ctx = server, ctx
        self.failure: RollstreamError | None = None
        self._connection: McpConnection | None = None
        """The connection that has this episode's state. No other can replace it, since that would lack the state."""
        self._is_over = False

    async def run(self, tool: str, arguments: Json) -> Any:
        async def call(given: Json) -> Any:
            return await self._call(tool, given)

        call.__qualname__ = tool  # Messages about a step name it by this.
        try:
            if not self.server.is_recorded(tool):
                return await call(arguments)
            once = not self.server.hint(tool, "readOnlyHint") and not self.server.hint(tool, "idempotentHint")
            return await run_step(self._ctx._sampler.scope(), partial(call, arguments), once)
        except RollstreamError as error:  # After a crash this may come from the journal, and not from the server.
            self.failure = self.failure or error
            raise

    def end(self) -> McpConnection | None:
        """Refuse further calls, and return the connection to close, if the episode has one of its own."""
        self._is_over = True
        return None if self.server.settings.shared else self._connection

    async def _call(self, tool: str, arguments: Json) -> Any:
        connection = await self._connection_for(tool)
        await connection.opened()
        self.server.check_unchanged(tool, connection)
        result = await connection.call(tool, arguments)
        if all(block["type"] == "text" for block in result["content"]):
            return tool_result(tool, result)
        # To check an image takes long enough to hold up the runner's other samples.
        return await asyncio.to_thread(tool_result, tool, result)

    async def _connection_for(self, tool: str) -> McpConnection:
        if self._is_over:
            raise RollstreamError(f"the MCP tool {tool!r} belongs to an episode that is over: take it from this `ctx`")
        if self._connection:
            return self._connection
        is_shared = self.server.settings.shared
        connection = await self.server.shared_connection() if is_shared else self.server.connect()
        if not is_shared or not self.server.hint(tool, "readOnlyHint"):
            self._connection = connection
        return connection
