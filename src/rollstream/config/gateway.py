"""Settings of the gateway."""

from pydantic import Field

from rollstream.config.section import Section


class GatewayConfig(Section):
    """The `gateway` section: where the endpoint for outside agents listens."""

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key, in the environment variable ROLLSTREAM_GATEWAY_KEY."""
    port: int = Field(8010, ge=0, le=65535)
    """The port to listen on. 0 picks a free one, which is reused after a restart if it is still free."""
    url: str | None = Field(None, pattern=r"^https?://\S+$")
    """The URL at which agents reach the gateway, if not at `host` and `port`: behind a proxy or in a container, say."""
