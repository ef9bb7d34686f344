"""The source `seeds:N`, whose rows have only a seed, for environments that make their own problems."""

import re
from collections.abc import Iterator

from rollstream.config.tasks import SEEDS
from rollstream.producers.sources.record import SourceRow, UnreadableError


def seed_records(path: str) -> Iterator[SourceRow]:
    """Yield a row for each seed of `seeds:COUNT` or `seeds:FIRST-LAST`. The seed is also its task's id."""
    match = re.fullmatch(r"(?:(\d{1,18})-)?(\d{1,18})", path.removeprefix(SEEDS))
    if not match:
        raise UnreadableError(f"write {SEEDS}COUNT for the seeds from 0, or {SEEDS}FIRST-LAST")
    seeds = range(int(match[1]), int(match[2]) + 1) if match[1] else range(int(match[2]))
    for number, seed in enumerate(seeds, 1):
        yield SourceRow(number, {"id": seed, "seed": seed})
