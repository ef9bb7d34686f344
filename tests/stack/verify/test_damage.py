"""Each kind of damage to a finished run: what `verify` says, what still opens, and what a repair brings back."""

import asyncio
import json
import shutil
import tracemalloc

import pytest

from rollstream.errors import DamagedError, FormatError, InputError
from rollstream.monitoring.status import status
from rollstream.stack.open_run import open_run
from rollstream.stack.stack import open_stack
from rollstream.stack.verify import archive_files
from rollstream.stack.verify.inspection import verify
from rollstream.stack.verify.repair import repair
from rollstream.stack.verify.report import VerifyReport
from rollstream.store.client import RedisClient
from rollstream.store.log.archive import Archive
from rollstream.store.log.streams import Mark
from rollstream.util import files
from rollstream.wire.journal import Outcome
from tests.support.stored_run import cut, flip, flip_in_group

ALL = sorted(f"t{row}" for row in range(24))
REMEDY = "rollstream verify CONFIG"


def lose_redis(run):
    shutil.rmtree(run.dir / "redis")


def ids(outcomes):
    return [outcome.task_id for outcome in outcomes]


# Each of these damages a run, and returns the file that `verify` must name and the tasks whose groups are unreadable.
def bit_in_group(run):
    segment = run.files_with_groups()[1]
    flip_in_group(segment, segment.stored[-1])
    return segment.path, ids(segment.stored[-1:])


def bit_at(byte, bit=1):
    def damage(run):
        flip(path := run.files_with_groups()[0].path, byte, bit)
        return path, []

    return damage


def file_lost(index):
    def damage(run):
        (segment := run.files_with_groups()[index]).path.unlink()
        return segment.path, ids(segment.stored)

    return damage


def last_file_cut(run):
    segment = run.files_with_groups()[-1]
    cut(segment.path, 10)
    return segment.path, ids(segment.stored[-1:])


def bit_in_copy(run):
    flip(path := run.files_with_groups()[0].copy, 40)
    return path, []


def case(damage, with_redis, name, quick=False):
    name += ", with Redis" if with_redis else ", Redis lost"
    return pytest.param(damage, with_redis, id=name, marks=() if quick else pytest.mark.system)


async def assert_repaired(run, before):
    """Repair a run that had the files `before`, resume it, and check that it has every task once."""
    report = await repair(run.config)
    assert report.sound and report.repaired and not report.missing
    kept = set(run.contents().values())
    assert all(digest in kept for path, digest in before.items() if path.parts[0] in ("archive", "journal"))
    assert (await verify(run.config)).damage == []
    ledger = await run.finish()
    assert (ledger.submitted, ledger.outcomes["delivered"], ledger.samples["delivered"], ledger.lost) == (24, 24, 48, 0)
    exported, omitted = await run.exported()
    assert exported == ALL and not omitted.lost


@pytest.mark.parametrize(
    ("damage", "with_redis"),
    [
        case(bit_in_group, True, "a bit in a group", quick=True),
        case(bit_in_group, False, "a bit in a group"),
        case(file_lost(-1), False, "the last file lost", quick=True),
        case(file_lost(-1), True, "the last file lost"),
        case(file_lost(1), False, "a middle file lost"),
        case(last_file_cut, True, "the last file cut short"),
        case(bit_at(0), True, "a bit in the magic"),
        # A lower bit might give an earlier version, under which the file reads the same.
        case(bit_at(4, 0x80), False, "a bit in the format"),
        case(bit_at(9), False, "a bit in the length"),
        case(bit_at(40), False, "a bit in the records"),
        case(bit_in_copy, True, "a bit in the records' copy"),
    ],
)
async def test_damage_to_the_archive_is_named_skipped_and_repaired(finished, damage, with_redis):
    path, tasks = damage(finished)
    if not with_redis:
        lose_redis(finished)
    before = finished.contents()

    (found,) = (await verify(finished.config)).damage
    assert str(path) in found.message and [group.task for group in found.groups] == tasks
    exported, omitted = await finished.exported(skip_damaged=True)
    assert exported == sorted(set(ALL) - set(tasks)) and len(omitted.damaged) == len(tasks)
    if tasks:
        with pytest.raises(DamagedError, match=REMEDY):
            await finished.exported()
    assert finished.contents() == before
    await assert_repaired(finished, before)


async def assert_failed(run):
    async with open_run(run.config) as opened:
        current = await status(opened.store, stopped=True)
    assert current["state"] == "failed" and REMEDY in current["waiting_for"]


async def assert_refused(run, match):
    """Check that the run neither starts nor claims to be done, and that both name the remedy."""
    await assert_failed(run)
    with pytest.raises((DamagedError, InputError), match=f"{match}.*{REMEDY}"):
        async with open_stack(run.config):
            pass


async def test_a_run_that_lacks_its_last_file_is_not_done_and_does_not_start(finished):
    path, _ = file_lost(-1)(finished)
    lose_redis(finished)
    await assert_refused(finished, f"lacks the file {path}")


@pytest.mark.system
@pytest.mark.parametrize("with_redis", [True, False], ids=["with Redis", "Redis lost"])
@pytest.mark.parametrize("where", ["middle", "end"])
async def test_files_that_have_no_copy_of_their_records_are_fed_again(finished, where, with_redis):
    segments = finished.files_with_groups()
    later = [segment for segment in Archive(finished.dir).segments() if segment.start >= segments[-1].start]
    for segment in [segments[1]] if where == "middle" else later:
        segment.path.unlink()
    shutil.rmtree(finished.dir / "journal")
    if not with_redis:
        lose_redis(finished)
    if where == "middle" or with_redis:
        exported, omitted = await finished.exported(skip_damaged=True)
        gone = segments[1 if where == "middle" else -1]
        assert exported == sorted(set(ALL) - set(ids(gone.stored))) and len(omitted.gaps) == 1
        with pytest.raises(DamagedError, match="lacks the file"):
            await finished.exported()
    if where == "middle" and with_redis:
        await assert_failed(finished)
    else:
        await assert_refused(finished, "archive")
    assert not (await verify(finished.config)).sound
    await assert_repaired(finished, finished.contents())


@pytest.mark.system
async def test_a_loss_is_found_again_once_the_record_of_its_repair_is_lost(finished):
    earlier = Archive(finished.dir).starts()
    _, tasks = bit_in_group(finished)
    await repair(finished.config)
    for start in set(Archive(finished.dir).starts()) - set(earlier):
        for path in Archive(finished.dir).paths(start):
            path.unlink()
    lose_redis(finished)

    await assert_failed(finished)
    (found,) = (await verify(finished.config)).damage
    assert [group.task for group in found.groups] == tasks
    await assert_repaired(finished, finished.contents())


def zeros_at_end(run):
    with (path := run.redis_file("*.incr.aof")).open("ab") as file:
        file.write(bytes(4096))
    return path


def zeros_in_middle(run):
    data = (path := run.redis_file("*.incr.aof")).read_bytes()
    path.write_bytes(data[: len(data) // 2] + bytes(4096) + data[len(data) // 2 + 4096 :])
    return path


def unknown_command(run):
    flip(path := run.redis_file("*.incr.aof"), path.read_bytes().rindex(b"\r\nXADD\r\n") + 2)
    return path


def bit_in(pattern, byte):
    def damage(run):
        flip(path := run.redis_file(pattern), byte)
        return path

    return damage


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        pytest.param(zeros_at_end, "incr.aof ends in zeros", marks=pytest.mark.slow),
        pytest.param(zeros_in_middle, "incr.aof is damaged", marks=pytest.mark.system),
        pytest.param(unknown_command, "Redis refuses its files", marks=pytest.mark.system),
        pytest.param(bit_in("*.base.*", -12), "base.rdb is damaged", marks=pytest.mark.system),
        pytest.param(bit_in("*.manifest", 2), "manifest is damaged", marks=pytest.mark.system),
    ],
)
async def test_damage_to_the_embedded_servers_files_is_named_and_repaired(finished, damage, words):
    damaged = damage(finished).read_bytes()
    before = finished.contents()
    (found,) = (await verify(finished.config)).damage
    assert found.kind == "redis" and words in found.message
    assert (await finished.exported())[0] == ALL and finished.contents() == before
    # A start gives up only after several seconds of restarts, so it is tried once for each source of its message.
    await (assert_refused(finished, words) if damage in (zeros_at_end, unknown_command) else assert_failed(finished))
    await assert_repaired(finished, before)
    assert damaged in [path.read_bytes() for path in (finished.dir / "damaged").rglob("appendonly.*")]


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "fault", "with_redis"),
    [
        ("explorer_meta.json", "a changed digit", False),
        ("explorer_meta.json", "missing", False),
        ("explorer_meta.json", "cut short", True),
        ("config.json", "a changed digit", False),
        ("config.json", "missing", True),
    ],
)
async def test_a_checkpoint_file_is_named_and_written_again(finished, name, fault, with_redis):
    path = finished.dir / name
    if fault == "a changed digit":
        flip(path, path.read_bytes().index(b'index": 24' if "explorer" in name else b'"seed": 0') + 8)
        json.loads(path.read_bytes())
    else:
        cut(path, 20) if fault == "cut short" else path.unlink()
    if not with_redis:
        lose_redis(finished)
    assert name in (await verify(finished.config)).damage[0].message
    assert (await finished.exported())[0] == ALL
    await assert_repaired(finished, finished.contents())


async def test_a_file_of_a_newer_release_is_refused_and_left_alone(finished):
    segment = finished.files_with_groups()[0]
    for path in (segment.path, segment.copy):
        flip(path, 4, 64)
    for command in (verify, repair):
        with pytest.raises(FormatError, match="upgrade rollstream"):
            await command(finished.config)
    assert not (finished.dir / "damaged").exists()


class Killed(BaseException):
    pass


@pytest.mark.system
async def test_a_repair_that_dies_after_any_write_can_be_repeated(finished, tmp_path, monkeypatch):
    bit_in_group(finished)
    file_lost(-1)(finished)
    zeros_at_end(finished)
    cut(finished.dir / "explorer_meta.json", 20)
    before, left, sync, run = finished.contents(), [0], files.sync, RedisClient.run

    def count_down():
        left[0] -= 1
        if left[0] == 0:
            raise Killed

    async def run_then_die(client, name, *args, **more):
        reply = await run(client, name, *args, **more)
        if name in ("recovery/lose", "log/archived", "tasks/submit"):
            count_down()
        return reply

    def sync_then_die(path):
        sync(path)
        if path.is_relative_to(tmp_path):
            count_down()

    monkeypatch.setattr(files, "sync", sync_then_die)
    monkeypatch.setattr(RedisClient, "run", run_then_die)
    for writes in range(1, 100):
        left[0], copy = writes, finished.copy(tmp_path / str(writes))
        try:
            await repair(copy.config)
            break
        except Killed:
            pass
        assert (await repair(copy.config)).sound and (await verify(copy.config)).sound
        async with open_run(copy.config) as opened:
            ledger = await opened.store.ledger()
        exported, omitted = await copy.exported()
        assert (ledger.submitted, ledger.lost, ledger.outcomes["delivered"]) == (24, 0, len(exported))
        assert ledger.pending == len(omitted.lost) == 24 - len(exported) > 1
        kept = set(copy.contents().values())
        assert all(digest in kept for path, digest in before.items() if path.parts[0] == "archive")
    assert 12 < writes < 99


async def test_a_large_group_is_checked_without_being_held_in_memory(tmp_path):
    size = 48 << 20
    outcome = Outcome(1, "a", "big", "train", "delivered", offset=1, size=size, position=1, time=1)
    segment = await asyncio.to_thread(Archive(tmp_path).write, Mark(), [outcome], {1: bytes(size)})
    with segment.path.open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\1")
    tracemalloc.start()
    try:
        ((_, (found,)),) = archive_files.scan(Archive(tmp_path), VerifyReport())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [group.task for group in found.groups] == ["big"] and peak < size / 4
