"""The run's config: one pydantic model for each section of the YAML file."""

from rollstream.config.read import ConfigSource, load_config
from rollstream.config.root import Config

__all__ = ["Config", "ConfigSource", "load_config"]
