"""Loads the tools that the config names: its functions, and those of its MCP servers."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from rollstream.config import Config
from rollstream.errors import InputError, PermanentError
from rollstream.util.loading import load
from rollstream.workflows.context import Context
from rollstream.workflows.tools import Toolbox

_MCP_SERVERS = "rollstream.integrations.mcp.servers:McpServers"


class ToolServers(Protocol):
    """Servers that have tools. They are loaded by name, since their client is an optional extra."""

    schemas: dict[str, list[dict[str, Any]]]
    """The schemas of each server's tools, by the server's name."""

    def episode(self, ctx: Context) -> AbstractAsyncContextManager[dict[str, Callable[..., Any]]]:
        """Give one episode its tools by name. On leaving, raise the error of any server that failed it."""

    async def close(self) -> None:
        """End every connection."""


class ConfiguredTools:
    """All of the config's tools."""

    def __init__(self, config: Config) -> None:
        """Import the functions, and ask each server for its tools. Raises InputError."""
        functions = [load("tool", spec, {}, config.base) for spec in config.tools]
        try:
            self.schemas = Toolbox(functions).schemas
        except PermanentError as error:
            raise InputError(f"tools: {error}") from None
        self.functions: dict[str, Callable[..., Any]] = {
            schema["function"]["name"]: function for schema, function in zip(self.schemas, functions, strict=True)
        }
        self.servers: ToolServers | None = None
        if config.mcp_servers:
            self.servers = load("integration", _MCP_SERVERS, {}, config.base)(config)
            self._add_served(self.servers)

    def _add_served(self, servers: ToolServers) -> None:
        owners = dict.fromkeys(self.functions, "the config's `tools`")
        for server, schemas in servers.schemas.items():
            for name in (schema["function"]["name"] for schema in schemas):
                if name in owners:
                    raise InputError(
                        f"{owners[name]} and the MCP server {server!r} both have a tool named {name!r}: "
                        "leave one out with the server's `only`"
                    )
                owners[name] = f"the MCP server {server!r}"
            self.schemas += schemas
