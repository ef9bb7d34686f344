"""Journals in Redis: fenced, safe to repeat, counted, and gone with their samples."""

import pytest

from rollstream.cluster.ids import ActorId
from rollstream.drill.leftovers import leftovers
from rollstream.episodes.journal.entries import Totals, decode_batches, encode_batch
from rollstream.errors import FencedError, FormatError
from rollstream.monitoring.status import status
from rollstream.store.episodes.journals import JournalWrite
from rollstream.store.keys import Key
from rollstream.wire.failure import Failure
from rollstream.wire.leases import Commit, Lease, Slice
from tests.support.crashes import saved
from tests.support.rig import tasks
from tests.support.waiting import eventually


class Leased:
    """A store with one task of two samples, whose slice is leased."""

    async def open(self, store):
        self.store, self.attempts = store, 0
        await store.batches.submit("b", tasks(1, n=2))
        self.epoch = await store.leases.lead("test", 600)
        await store.leases.admit(self.epoch, {}, 2, 2)
        self.lease = await self.grant()
        return self

    async def grant(self):
        self.attempts += 1
        lease = Lease(1, 0, f"token{self.attempts}", self.attempts, [0, 1], 1, "b", "train", b"")
        assert await self.store.leases.grant(self.epoch, [(ActorId.parse("runner-0.1"), lease)]) == [True]
        return lease

    async def append(self, batch, data, *, lease=None, sample=0, episode=0, whole=False):
        write = JournalWrite(1, 0, (lease or self.lease).token, sample, episode, batch, whole=whole)
        return (await self.store.journals.append([(write, data)]))[0]

    async def commit(self, done, **fields):
        return (await self.store.leases.commit([(Commit(1, 0, self.lease.token, done, **fields), b"payload")]))[0]

    async def data(self, sample=0):
        return (await self.store.journals.read(self.lease, sample)).data

    async def size(self):
        return (await self.store.ledger()).journal_bytes


@pytest.fixture
async def leased(open_store):
    return await Leased().open(await open_store())


async def test_only_the_holder_of_the_current_lease_writes_or_reads_a_journal(leased):
    first = leased.lease
    assert await leased.append(1, b"one") == "ok"
    await leased.store.leases.revoke(leased.epoch, [(1, 0, Slice(token=first.token))])
    leased.lease = await leased.grant()

    assert await leased.append(2, b"late", lease=first) == "fenced"
    with pytest.raises(FencedError):
        await leased.store.journals.read(first, 0)
    assert await leased.store.journals.read(leased.lease, 0) == (first.token, 0, 1, b"one")


async def test_a_batch_that_is_sent_again_changes_nothing_and_one_after_a_gap_is_refused(leased):
    codes = [await leased.append(*each) for each in [(1, b"a"), (1, b"a"), (2, b"b"), (1, b"a"), (4, b"d")]]
    assert (codes, await leased.data()) == (["ok"] * 4 + ["gap"], b"ab")
    assert [await leased.append(4, b"abcd", whole=True) for _ in range(2)] == ["ok", "ok"]
    assert (await leased.data(), await leased.size()) == (b"abcd", 4)


async def test_a_new_episode_replaces_the_journal_for_good(leased):
    for batch, data, episode in [(1, b"old", 0), (1, b"new!", 1), (2, b"late", 0)]:
        await leased.append(batch, data, episode=episode)
    assert (await leased.data(), await leased.size()) == (b"new!", 4)


async def test_an_early_commit_takes_effect_once_keeps_the_lease_and_deletes_its_journals(leased):
    await leased.append(1, b"zero")
    await leased.append(1, b"one", sample=1)
    assert not await leased.commit([0], early=True, without_task=True)
    assert [await leased.commit([0], early=True) for _ in range(2)] == [True, True]
    assert (await leased.size(), (await leased.store.ledger()).bytes) == (3, len(b"payload"))
    assert (await leased.append(2, b"late"), await leased.data(1)) == ("fenced", b"one")

    assert await leased.commit([1])
    (result,) = await leased.store.results.take("worker", 10, 0)
    assert (len(result.parts), await leased.size()) == (2, 0)


@pytest.mark.parametrize("ending", ["dead", "cancel", "partial"])
async def test_journals_vanish_however_their_task_ends(leased, ending):
    await leased.append(1, bytes(2 << 20), sample=1)
    if ending == "dead":
        await leased.store.leases.dead_letter(leased.epoch, [(1, Failure("no"))])
    else:
        await leased.store.batches.cancel("b", "asked", ending)
        await leased.commit([0])
    assert await leased.size() == 0 and Key.EPISODES not in await leftovers(leased.store.client)


async def test_journals_count_toward_max_bytes_and_status_names_them(crashing):
    source = """
        GO = asyncio.Event()

        async def flow(task, ctx):
            await ctx.step(bytes, 600_000)
            await GO.wait()
            chat = ctx.chat(task.messages)
            await chat.generate()
            return chat.experience(1.0)
    """
    run = await crashing(source, pipeline={"max_bytes": 1 << 20})
    await run.rig.run.submit(tasks(2))

    async def is_full():
        return (await run.rig.store.ledger()).journal_bytes > 1 << 20

    await eventually(is_full)
    later = await run.rig.run.submit(tasks(1))

    async def is_named():
        found = await status(run.rig.store, batch=later.id)
        assert (found["held"], found["queued"]) == ("journals", 1)
        return "in the journals of running samples" in found["waiting_for"]

    await eventually(is_named)
    run.user.GO.set()
    assert (await later.wait(timeout=120)).outcomes["delivered"] == 1


async def test_a_runner_writes_its_journal_anew_if_redis_has_lost_part_of_it(crashing):
    source = """
        GO = asyncio.Event()

        async def flow(task, ctx):
            await ctx.step(LOG.append, "first", once=True)
            await GO.wait()
            await ctx.step(LOG.append, "second", once=True)
            await crash_point()
            chat = ctx.chat(task.messages)
            await chat.generate()
            return chat.experience(1.0)
    """
    run = await crashing(source)
    batch, client = await run.rig.run.submit(tasks(1)), run.rig.store.client
    await eventually(lambda: run.user.LOG)
    await eventually(lambda: client.call("HEXISTS", client.key(Key.EPISODES), "1:0:2"))
    await saved(run.rig)
    await client.call("DEL", client.key(Key.EPISODES))
    run.user.GO.set()
    await run.crash()
    await run.result(batch)
    assert run.user.LOG == ["first", "second"]


def test_a_journal_from_a_newer_release_is_refused():
    with pytest.raises(FormatError, match="a sample's journal has format 9"):
        list(decode_batches(b"\x09" + encode_batch(Totals(), [])[1:]))
