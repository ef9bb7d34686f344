"""Plans the batches of each eval that `due_version` asks for."""

from collections.abc import Iterator

from rollstream.config.tasks import SourceConfig
from rollstream.producers.checkpoint import PlannedBatch
from rollstream.wire.batch_ids import eval_batch_id


def plan_batches(source: SourceConfig, size: int, version: int) -> Iterator[PlannedBatch]:
    """Split an eval set of `size` rows into the batches that evaluate `version`."""
    for part, first in enumerate(range(0, size, source.batch_size), 1):
        rows = range(first, min(first + source.batch_size, size))
        yield PlannedBatch.of(eval_batch_id(source.name, version, part), {source.name: rows}, "eval")
