"""Settings of the services' logs."""

from typing import Literal

from pydantic import ByteSize, Field

from rollstream.config.section import Section


class LogsConfig(Section):
    """The `logs` section: how the services log."""

    format: Literal["text", "json"] = "text"
    """The format of log records. With `json`, each is one object on one line."""
    level: Literal["debug", "info", "warning", "error"] = "info"
    """The lowest severity that is logged."""
    max_bytes: ByteSize = Field(ByteSize(32 << 20), ge=64 << 10)
    """The size at which a log file is rotated. One earlier file is kept, so each process's logs take twice this."""
