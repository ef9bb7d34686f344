"""Checks a run's folder, whether the run is up or stopped, and changes nothing."""

import asyncio

from rollstream.config import Config
from rollstream.errors import InputError, UnavailableError
from rollstream.stack.open_run import OpenRun, open_run
from rollstream.stack.verify import aof, archive_files, checks
from rollstream.stack.verify.report import Damage, VerifyReport
from rollstream.store.log.archive import Archive
from rollstream.store.recovery.resume import require_run


async def verify(config: Config) -> VerifyReport:
    """Read the archive, the checkpoints and the embedded server's files, and return what is damaged."""
    require_run(config)
    report, archive = VerifyReport(), Archive(config.dir)
    report.damage += checks.damaged_checkpoints(config).values()
    try:
        async with open_run(config) as run:
            await _compare(config, run, archive, report)
    except (UnavailableError, InputError) as error:
        if config.redis == "embedded":
            raise
        report.not_checked.append(f"the folder against Redis: {error}")
    for _, found in await asyncio.to_thread(list, archive_files.scan(archive, report)):
        report.damage += found
    return report


async def _compare(config: Config, run: OpenRun, archive: Archive, report: VerifyReport) -> None:
    """Add the damage that takes Redis to find."""
    store, redis = run.store, list(run.redis_damage)
    if config.redis == "embedded" and not run.stopped:
        redis += await asyncio.to_thread(_live_damage, config)
    report.damage += [Damage("redis", message) for message in redis]
    report.damage += await checks.missing_checkpoints(config, store, live=not run.stopped)
    if gap := await checks.lost_tail(store, archive):
        report.damage.append(archive_files.describe_gap(gap))
    report.damage += (await checks.disagreeing_checkpoints(config, store)).values()
    unfed, report.missing = await checks.sort_missing(config, store, with_open=False)
    if unfed:
        report.damage.append(checks.describe_unfed(unfed))


def _live_damage(config: Config) -> list[str]:
    """Return the damage to the files of a running server. It must show twice, since the server also replaces files."""
    found = None
    for _ in range(2):
        try:
            found = aof.find_damage(config.dir / "redis", live=True)
        except FileNotFoundError:
            continue
        if not found:
            return []
    return [found.message] if found else []
