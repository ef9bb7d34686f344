"""Implements `rollstream export`: writes a run's experiences to a file, and says what it has left out."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rollstream.client.export.groups import Omissions
from rollstream.client.export.rows import Selection, export
from rollstream.config import Config
from rollstream.errors import DamagedError, FormatError, InputError
from rollstream.stack.open_run import open_run
from rollstream.stack.verify.checks import lost_tail
from rollstream.store.log.archive import Archive
from rollstream.store.recovery.checkpoints import FILES
from rollstream.util.formatting import counted
from rollstream.util.logs import for_stdout


def main(config: Config, out: Path, selection: Selection, skip_damaged: bool) -> None:
    if any(out.resolve() == Path(source.path).resolve() for source in config.sources):
        raise InputError(f"{out} is one of the run's task files: export to another name")
    omitted = Omissions(Archive(config.dir), skip_damaged)
    try:
        count, missing = asyncio.run(export_run(config, out, selection, omitted))
    except DamagedError as error:
        raise FormatError(f"{error}. To export the rest now, add `--skip-damaged`") from None
    print(f"Wrote {count:,} {'pairs' if selection.pairs else 'chats' if selection.chat else 'experiences'} to {out}")
    for line in _omissions(omitted):
        print(for_stdout(line))
    if missing:
        print(f"The run lacks {counted(missing, 'task')}: see `rollstream verify CONFIG`")


async def export_run(config: Config, out: Path, selection: Selection, omitted: Omissions) -> tuple[int, int]:
    """Write the file. Returns its number of rows, and the number of tasks that the run has lost."""
    async with open_run(config) as run:
        last = (await run.store.log.head()).step
        if selection.steps and not selection.evals and min(first for first, _ in selection.steps.ranges) > last:
            raise InputError(f"--steps: the run has only reached step {last}")
        # Where Redis was restored only up to a gap, the archive reaches further.
        archive, end = Archive(config.dir), (await run.store.log.head()).position
        end = max([end, *(start.position for start in archive.starts())])
        with suppress(DamagedError):
            end = max(end, archive.end().position)
        # A host that cannot see the run's folder exports from Redis alone.
        if (config.dir / FILES["config"]).exists():
            omitted.lost_tail = await lost_tail(run.store, archive)
        return await export(run.history, end, out, selection, omitted), (await run.store.ledger()).lost


def _omissions(omitted: Omissions) -> Iterator[str]:
    if omitted.skip_damaged:
        yield f"Skipped {counted(len(omitted.damaged), 'damaged group')}"
    for gap in sorted(omitted.gaps, key=lambda gap: gap.start):
        groups = counted(gap.end.offset - gap.start.offset, "more delivered group") if gap.end else "all that follows"
        yield f"Skipped {groups}: {gap.what}"
    if omitted.superseded:
        yield f"Left out {counted(len(omitted.superseded), 'superseded group')}, from before the run went back"
    for reason, count in omitted.unpaired.most_common():
        yield f"No pair from {counted(count, 'group')} {reason}"
    if omitted.lost:
        yield f"Left out {counted(len(omitted.lost), 'lost group')}, set aside by a repair and not generated again"
