"""Submitting batches, opening a run, outages, and damage to the archive."""

import asyncio
import shutil

import pytest

from rollstream.errors import FormatError, InputError, UnavailableError
from rollstream.store import Store
from rollstream.store.log.archive import Archive
from rollstream.wire import Task
from tests.support.rig import tasks


async def test_the_same_batch_from_two_clients_is_accepted_once(open_store):
    one, two = await open_store(), await open_store()
    accepted = await asyncio.gather(one.batches.submit("b", tasks(3)), two.batches.submit("b", tasks(3)))
    assert sorted(accepted) == [False, True] and (await one.ledger()).submitted == 3


async def test_a_batch_id_with_other_content_is_an_error(open_store):
    store = await open_store()
    await store.batches.submit("b", tasks(3))
    with pytest.raises(InputError, match="other content"):
        await store.batches.submit("b", tasks(3, n=2))
    assert (await store.ledger()).submitted == 3


@pytest.mark.parametrize(
    ("batch", "message"),
    [([], "no tasks"), ([Task(id="a"), Task(id="a")], "two tasks"), ([Task(id="a", reference=7)], "reference")],
)
async def test_a_bad_batch_is_refused_whole(open_store, batch, message):
    store = await open_store()
    with pytest.raises(InputError, match=message):
        await store.batches.submit("b", batch)
    assert (await store.ledger()).submitted == 0


async def test_a_batch_larger_than_lua_can_unpack_is_admitted_oldest_first(open_store):
    store = await open_store()
    await store.batches.submit("train", tasks(9000))
    await store.batches.submit("eval", tasks(2), "eval")
    await store.batches.submit("later", tasks(2))
    admission = await store.leases.admit(await store.leases.lead("me", 60), {}, 9003, 8)
    assert [task.batch for _, task, _ in admission.tasks] == ["train"] * 9000 + ["eval"] * 2 + ["later"]


async def test_runs_that_share_a_redis_are_apart(open_store):
    one, two = await open_store(name="one-of-two"), await open_store(name="two-of-two")
    await one.batches.submit("b", tasks(1))
    assert (await two.ledger()).submitted == 0 and await two.batches.submit("b", tasks(2))


async def test_a_newer_format_is_refused(open_store):
    store = await open_store()
    await store.client.call("HSET", store.client.key("meta"), "format", 99)
    with pytest.raises(FormatError, match="format 99"):
        await store.open()


async def test_an_unreachable_redis_is_named_without_its_password(tmp_path):
    store = Store(f"unix://user:hunter2@{tmp_path}/none.sock", "run", retry_timeout=0)
    with pytest.raises(UnavailableError, match=r"none\.sock") as caught:
        await store.open()
    assert "hunter2" not in str(caught.value)


async def test_a_call_is_retried_through_a_restart_that_empties_the_script_cache(open_store, own_redis):
    store = await open_store(redis=own_redis.url)
    await store.batches.submit("before", tasks(2))
    own_redis.kill()
    during = asyncio.create_task(store.batches.submit("during", tasks(1)))
    await asyncio.sleep(0)
    own_redis.start()
    assert await during and (await store.ledger()).submitted == 3


@pytest.mark.parametrize(("place", "message"), [(-1, "damaged"), (20, "damaged"), (4, "format"), (0, "not that of an")])
async def test_a_changed_byte_in_the_archive_is_never_delivered(rig, place, message):
    started = await rig()
    await started.roll(tasks(1))
    await started.history.flush(timeout=60)
    (path,) = Archive(started.config.dir).folder.glob("*.seg")
    content = bytearray(path.read_bytes())
    content[place] ^= 0x40
    path.write_bytes(content)
    # The copy of the file's records would stand in for damaged ones.
    shutil.rmtree(started.config.dir / "journal")
    with pytest.raises(FormatError, match=message):
        await started.delivered()
