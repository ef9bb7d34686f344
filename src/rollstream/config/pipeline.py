"""Settings of what happens to a group between its last sample and the archive."""

from pydantic import ByteSize, Field

from rollstream.config.section import Section


class PipelineConfig(Section):
    keep_text: bool = True
    """Deliver each reply's text and messages beside its token ids."""
    max_bytes: ByteSize = ByteSize(1 << 30)
    """Admission pauses while Redis holds this much that is not yet archived and acknowledged."""
    archive_every: float = Field(10, gt=0)
    """Seconds after which finished groups are written to the archive, if they have not filled a file before."""
