"""Settings of the services' logs."""

from typing import Literal

from rollstream.config.section import Section


class LogsConfig(Section):
    """The `logs` section: how the services log."""

    format: Literal["text", "json"] = "text"
    """The format of log records. With `json`, each is one object on one line."""
    level: Literal["debug", "info", "warning", "error"] = "info"
    """The lowest severity that is logged."""
