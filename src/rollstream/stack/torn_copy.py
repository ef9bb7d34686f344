"""Makes a copy of a live run's folder whole. Its files were copied at different moments, so they may disagree."""

import asyncio
import logging

from rollstream.cluster.identity import is_torn, read_stamp, write_stamp
from rollstream.config import Config
from rollstream.errors import InputError
from rollstream.stack.verify.repair import repair
from rollstream.store.recovery.resume import require_run
from rollstream.util.logs import printable

log = logging.getLogger(__name__)


async def mend_if_torn(config: Config) -> None:
    """Repair the run's folder if it is such a copy and has not been resumed yet. Call this before locking it."""
    if not await asyncio.to_thread(is_torn, config.dir):
        return
    try:
        require_run(config)
    except InputError:
        return  # The original had stored nothing yet, or it is another run, which opening the store reports.
    # Going back leaves every step whole. Tasks that came through the API exist only in Redis, so such a run keeps that.
    report = await repair(config, go_back=bool(config.plan))
    if report.repaired:
        log.warning("%s", printable(" ".join([f"{config.dir} was copied while its run was up.", *report.actions])))
    if report.sound and (stamp := read_stamp(config.dir)):
        write_stamp(config.dir, stamp.copy_id)
