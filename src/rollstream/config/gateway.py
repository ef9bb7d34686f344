"""Settings of the gateway."""

from pydantic import Field

from rollstream.config.section import Section


class GatewayConfig(Section):
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key, in the environment variable ROLLSTREAM_GATEWAY_KEY."""
    port: int = Field(8010, ge=0, le=65535)
    """0 takes a free one, and keeps to it over restarts while it can."""
    url: str | None = Field(None, pattern=r"^https?://\S+$")
    """Where agents reach it, if not at `host` and `port`: behind a proxy or in a container, say."""
