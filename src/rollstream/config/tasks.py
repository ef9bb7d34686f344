"""Settings of the task files that a run feeds itself from."""

from pydantic import Field

from rollstream.config.section import LocalPath, Section


class TaskSetConfig(Section):
    path: LocalPath
    """A task file."""
    n: int = Field(1, ge=1)
    """Samples of each task."""
    batch_size: int = Field(16, ge=1)
    """Tasks submitted together."""
    limit: int | None = Field(None, ge=1)
    """Read only the first rows."""
