"""The runs that each release stored are sound, and can be repaired, though they have no copy of their records."""

import shutil

import pytest

from rollstream.config import load_config
from rollstream.stack.open_run import open_run
from rollstream.stack.verify.inspection import verify
from rollstream.stack.verify.repair import repair
from rollstream.store.log.archive import Archive
from tests.compat.stored import RELEASES, copy_run
from tests.support.stored_run import flip, flip_in_group

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


@pytest.mark.parametrize("name", ["finished", "training", "gateway", "dead"])
async def test_a_stored_run_is_sound(release, name, tmp_path):
    report = await verify(load_config(copy_run(release / name, tmp_path)))
    assert (report.damage, report.missing, report.not_checked) == ([], [], []) and report.files


@pytest.mark.system
@pytest.mark.parametrize("fault", ["group", "records", "header", "last file and Redis"])
async def test_a_stored_run_is_repaired(release, fault, tmp_path):
    config = load_config(copy_run(release / "finished", tmp_path))
    first, last = Archive(config.dir).segments()
    if fault == "group":
        flip_in_group(last, next(outcome for outcome in reversed(last.stored) if outcome.offset))
    elif fault == "last file and Redis":
        last.path.unlink()
        shutil.rmtree(config.dir / "redis")
    else:
        flip(first.path, 40 if fault == "records" else 0)
    assert not (await verify(config)).sound
    report = await repair(config)
    assert report.sound and not report.missing and (await verify(config)).sound
    async with open_run(config) as run:
        ledger = await run.store.ledger()
    expected = {"group": (5, 1, False), "last file and Redis": (2, 0, False)}.get(fault, (6, 0, True))
    assert (ledger.outcomes["delivered"], ledger.pending_train, ledger.ended) == expected
