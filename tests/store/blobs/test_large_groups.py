"""Groups too large for one command, from a workflow to a reader, and through what may go wrong on the way."""

import asyncio
import threading

import numpy as np
import pytest

from rollstream.pipeline import verdicts
from rollstream.store.blobs import blobs
from rollstream.store.blobs.blobs import Blobs
from rollstream.store.blobs.reference import INLINE_BYTES, Reference
from rollstream.store.client import RedisClient
from rollstream.store.keys import Key
from rollstream.wire import Task
from tests.support.waiting import eventually

MB = 1_000_000
CODE = """
import numpy as np
async def solve(task, ctx):
    chat = ctx.chat(task.messages)
    await chat.generate()
    one = chat.experience(reward=task.data.get("reward", 1.0))
    count = task.data["bytes"] // task.n
    if task.data.get("lazy"):
        one.arrays["extra"] = np.broadcast_to(np.uint8(1), (len(one.response_ids), count))
    else:
        one.info["extra"] = np.random.default_rng(ctx.sample).integers(0, 256, count, np.uint8)
    return one
def first_byte(response, task, experience):
    return float(experience.info["extra"][0])
def inflate(group):
    group.experiences[0].info["more"] = np.zeros(2_000_000, np.uint8)
    return group
"""


def sized(name, size, n=2, **data):
    return Task(id=name, prompt="?", n=n, data={"bytes": size, **data})


def check(group):
    assert [one.sample for one in group.experiences] == list(range(group.task.n))
    for one in group.experiences:
        expected = np.random.default_rng(one.sample).integers(0, 256, group.task.data["bytes"] // group.task.n, "u1")
        assert np.array_equal(one.info["extra"], expected) and not one.info["extra"].flags.writeable


async def blob_keys(store):
    return [key for key in await store.client.keys() if "blob" in key.rpartition("}")[2]]


async def no_blobs(store):
    return not await blob_keys(store) and not (await store.ledger()).bytes


@pytest.fixture
def start(rig, tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    return lambda **given: rig(**{"workflow": "mine.py:solve", "scheduler": {"slice_size": 1}} | given)


async def test_a_group_passes_a_redis_that_takes_no_value_over_a_mebibyte(start, own_redis):
    own_redis.client().config_set("proto-max-bulk-len", "1mb", "client-query-buffer-limit", "1mb")
    rig = await start(redis=own_redis.url, training={"groups_per_step": 3})
    await rig.run.submit([sized("large", 12 * MB), sized("in many slices", 3 * MB, n=12), sized("small", 100)])
    await rig.run.submit([sized("eval", 2 * MB)], kind="eval")
    reader = rig.run.reader()
    step = await anext(reader.steps(timeout=60))
    assert len(step.groups) == 3 and await blob_keys(rig.store)

    await step.ack()
    await eventually(lambda: _settled(rig))
    await rig.history.flush(60)
    await eventually(lambda: no_blobs(rig.store))
    await reader.load_state_dict(None)
    for group in step.groups + (await anext(reader.steps(timeout=60))).groups:
        check(group)


async def _settled(rig):
    return not (await rig.store.ledger()).pending


async def test_small_groups_are_delivered_while_a_large_one_is_on_its_way(start, monkeypatch):
    go, write = asyncio.Event(), Blobs._write

    async def stall_at_the_end(self, reference, data):
        await write(self, reference, data)
        await go.wait()

    monkeypatch.setattr(Blobs, "_write", stall_at_the_end)
    rig = await start(runners={"count": 1}, pipeline={"max_bytes": 1 * MB})
    large = await rig.run.submit([sized("large", 6 * MB, n=1)])
    await eventually(lambda: _holds(rig, 6 * MB))
    assert (await rig.roll([sized(str(index), 100) for index in range(20)])).outcomes["delivered"] == 20
    go.set()
    assert (await large.wait(timeout=60)).outcomes["delivered"] == 1


async def test_a_worker_goes_on_while_it_encodes_a_large_group(start, monkeypatch):
    entered, go, encode, waits = threading.Event(), threading.Event(), verdicts.encode_within, []

    def slow_for_the_large(group, limit):
        if group.task_id == "large":
            entered.set()
            waits.append(go.wait(timeout=30))
        return encode(group, limit)

    monkeypatch.setattr(verdicts, "encode_within", slow_for_the_large)
    rig = await start()
    large = await rig.run.submit([sized("large", 6 * MB, n=1)])
    await eventually(entered.is_set)
    assert (await rig.roll([sized("small", 100)])).outcomes["delivered"] == 1
    go.set()
    assert (await large.wait(timeout=60)).outcomes["delivered"] == 1 and waits == [True]


async def _holds(rig, size):
    return (await rig.store.ledger()).bytes >= size


async def test_a_blob_that_lost_a_piece_is_written_again(start, monkeypatch):
    write, written = Blobs._write, []

    async def lose_every_other(self, reference, data):
        # Writing only some pieces leaves what a failover to a replica that lags would.
        written.append(reference)
        await write(self, reference._replace(size=INLINE_BYTES) if len(written) % 2 else reference, data)

    monkeypatch.setattr(Blobs, "_write", lose_every_other)
    rig = await start(pipeline={"operators": ["mine.py:inflate"]})
    await rig.roll([sized("large", 2 * MB, n=1)])
    assert len(written) == 4, "the runner and the pipeline each write twice"
    (group,) = await rig.delivered()
    check(group)
    await rig.history.flush(60)
    await eventually(lambda: no_blobs(rig.store))


@pytest.mark.parametrize("fault", [None, "lost reply", "another base"])
async def test_the_pipeline_sends_only_the_pieces_that_it_has_changed(start, monkeypatch, fault):
    run, sent, bases = RedisClient.run, [], []

    async def record(self, name, args, payloads=(), more_keys=()):
        sent.extend(map(len, payloads))
        if revision := isinstance(args, dict) and args.get("revision"):
            bases.append(revision["base"].encode())
            if fault == "lost reply":
                await run(self, name, args, payloads, more_keys)
            elif fault == "another base":
                revision["base"] = "R1-0:1"
        return await run(self, name, args, payloads, more_keys)

    monkeypatch.setattr(RedisClient, "run", record)
    rig = await start(scheduler={}, training={"groups_per_step": 1})
    assert (await rig.roll([sized("large", 9 * MB)])).outcomes["delivered"] == 1
    assert sum(sent) // (9 * MB) == (2 if fault == "another base" else 1)
    step = await anext(rig.run.reader().steps(timeout=60))
    check(step.groups[0])
    assert [one.advantage for one in step.experiences] == [0, 0]
    await rig.store.blobs.collect()
    with pytest.raises(blobs.BlobGoneError):
        await rig.store.blobs.resolve(*bases)
    await step.ack()
    await rig.history.flush(60)
    await eventually(lambda: no_blobs(rig.store))


async def test_a_retried_group_that_is_revised_leaves_no_bytes_counted(start, monkeypatch):
    rig = await start(scheduler={})
    with monkeypatch.context() as patch:
        patch.setattr(verdicts, "encode_within", lambda *_: 1 / 0)
        await rig.roll([sized("large", 9 * MB)])
    (dead,) = await rig.store.batches.dead()
    await rig.store.batches.retry([dead.seq])
    await eventually(lambda: _settled(rig))
    (group,) = await rig.delivered()
    check(group)
    await rig.history.flush(60)
    await eventually(lambda: no_blobs(rig.store))


async def test_a_blob_outlives_its_expiry_only_while_its_writer_lives(open_store, monkeypatch):
    monkeypatch.setattr(blobs, "EXPIRY", 0.3)
    store, data, staged = await open_store(), bytes(MB), asyncio.Future()

    async def write():
        async with store.blobs.staged(data, 1) as reference:
            staged.set_result(reference)
            await asyncio.Event().wait()

    async def expiry():
        return await store.client.call("ZSCORE", store.client.key(Key.UNOWNED_BLOBS), Reference.parse(await staged).id)

    async def renewed(first):
        return await expiry() > first

    async def collected():
        await store.blobs.collect()
        return await no_blobs(store)

    writer = asyncio.create_task(write())
    first = await expiry()
    await eventually(lambda: renewed(first))
    assert await store.blobs.resolve(await staged) == data
    writer.cancel()
    await eventually(collected)


@pytest.mark.parametrize(
    ("task", "operators"),
    [
        (sized("one slice", 2 * MB, n=1), []),
        (sized("its slices together", 2 * MB, n=4), []),
        (sized("more than the machine has", 10**15, n=1, lazy=True), []),
        (sized("after an operator", 100), ["mine.py:inflate"]),
    ],
    ids=lambda value: getattr(value, "id", ""),
)
async def test_a_group_past_the_limit_is_dead_with_both_sizes(start, task, operators):
    rig = await start(pipeline={"max_group_bytes": 1_200_000, "operators": operators})
    await rig.roll([task])
    (dead,) = await rig.store.batches.dead()
    words, _, limit = dead.reason.rpartition(" bytes, and pipeline.max_group_bytes is ")
    assert int(words.rpartition(" ")[2].replace(",", "")) > 1_200_000 and limit.startswith("1,200,000")
    await eventually(lambda: _without(rig, "blob"))


async def _without(rig, word):
    return not any(word in key.rpartition("}")[2] for key in await rig.store.client.keys())


@pytest.mark.slow
async def test_a_scorer_gets_a_large_experience(start, own_redis):
    from rollstream.pipeline.scoring.scorer import run_scorer

    own_redis.client().config_set("proto-max-bulk-len", "1mb")
    rig = await start(redis=own_redis.url, reward={"use": "mine.py:first_byte", "where": "scorer"})
    await rig.start_service("scorer", run_scorer)
    await rig.roll([sized("large", 4 * MB, reward=None)])
    assert not await rig.store.batches.dead()
    (group,) = await rig.delivered()
    check(group)
    assert [one.reward for one in group.experiences] == [one.info["extra"][0] for one in group.experiences]


async def test_a_page_of_groups_is_bounded_by_bytes(start, monkeypatch):
    monkeypatch.setattr("rollstream.store.log.history._PAGE_BYTES", 1.5 * MB)
    rig = await start(training={})
    await rig.roll([sized(str(index), MB, n=1) for index in range(3)])
    assert [len(await rig.history.groups(after, 64)) for after in (0, 2, 3)] == [2, 1, 0]
