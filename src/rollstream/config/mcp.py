"""Settings of an MCP server whose tools the model may call."""

import re
from typing import Literal, Self

from pydantic import Field, model_validator

from rollstream.config.section import Section

REFERENCE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
"""`${NAME}`, which stays in the config, so that only the process which connects sees the value."""


class McpServerConfig(Section):
    """An entry of `mcp_servers`: a `command` to run, or a `url`. In any text, `${NAME}` is an environment variable."""

    command: str | None = None
    """The program of a server that speaks over standard input and output."""
    args: list[str] = []
    """The program's arguments."""
    env: dict[str, str] = Field({}, repr=False)
    """The program's environment, beside `HOME`, `LOGNAME`, `PATH`, `SHELL`, `TERM` and `USER`."""
    cwd: str | None = None
    """The folder that the program runs in. By default, `base`."""
    url: str | None = Field(None, repr=False)
    """The address of a server that speaks streamable HTTP."""
    headers: dict[str, str] = Field({}, repr=False)
    """Headers for each request to `url`, such as `Authorization: Bearer ${TOKEN}`."""
    type: Literal["stdio", "http", "streamable-http"] | None = None
    """The transport, as other MCP clients' configs name it. It follows from `command` or `url`."""
    shared: bool = False
    """Whether a runner's episodes share one process or session. By default each episode has its own."""
    only: list[str] | None = Field(None, min_length=1)
    """The names of the tools to offer. By default, all."""
    record: Literal["auto", "reads", "all", "none"] = "auto"
    """Which calls [the journal answers](mcp.md#after-a-crash). `auto` goes by the transport and the tools' hints."""
    timeout: float = Field(60, gt=0)
    """Seconds that the server has to start, and to answer each call."""

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either `command` or `url`")
        has, others = ("command", ["headers"]) if self.command else ("url", ["args", "env", "cwd"])
        if stray := [key for key in others if getattr(self, key)]:
            raise ValueError(f"`{stray[0]}` has no meaning for a server with a `{has}`")
        if self.type and (self.type == "stdio") != bool(self.command):
            raise ValueError(f"a server with a `{has}` cannot have `type: {self.type}`")
        if self.url and not self.url.startswith(("http://", "https://", "${")):
            raise ValueError("`url` must begin with http:// or https://")
        texts = [self.command, self.cwd, self.url, *self.args, *self.env.values(), *self.headers.values()]
        if any("${" in REFERENCE.sub("", text or "") for text in texts):
            raise ValueError("an environment variable is written `${NAME}`, with no prefix and no default")
        return self
