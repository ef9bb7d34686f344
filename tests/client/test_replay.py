"""A trainer that goes back to a checkpoint: the steps are replayed and say so, or the run goes back with it."""

import asyncio
import logging

import pytest

from rollstream.errors import FencedError, InputError, RollstreamError
from rollstream.producers import feeder
from rollstream.store.log.archive import Archive
from rollstream.store.log.lineage import Lineage
from rollstream.store.recovery.restore import restore_if_needed
from tests.support.rig import tasks
from tests.support.training import Trainer, questions, write_rows
from tests.support.waiting import eventually

PACED = {"groups_per_step": 2, "max_staleness": 1}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(feeder, "_POLL_INTERVAL", 0.01)
    monkeypatch.setattr("rollstream.client.reading.deadlock.GRACE", 0.2)


@pytest.fixture
def rows(tmp_path):
    return {"path": write_rows(tmp_path / "train.jsonl", range(12)), "n": 2, "batch_size": 2}


def versions(steps):
    return {version for step in steps for one in step.experiences for _, _, version in one.spans}


async def totals(started):
    ledger = await started.store.ledger()
    return ledger.submitted, ledger.pending, ledger.outcomes["delivered"], ledger.samples["delivered"], ledger.sealed


async def test_a_replay_is_marked_and_warned_of_once(rig, rows, caplog):
    started = await rig(tasks=rows, training={"groups_per_step": 2, "max_staleness": 0})
    first = Trainer(started.run)
    assert not any(step.replayed for step in await first.train(until=3))
    caplog.set_level(logging.WARNING)
    await eventually(lambda: started.history.step(4))
    steps = await (await Trainer(started.run).restore(first.states[1])).train()
    # Step 4 was never handed out, but weights that the trainer has given up sampled it.
    assert [(step.number, step.replayed) for step in steps] == [(2, True), (3, True), (4, True), (5, False), (6, False)]
    (warning,) = [record.getMessage() for record in caplog.records if "replayed" in record.getMessage()]
    assert all(words in warning for words in ("steps 2 to 3", "replay=False", "fresh=True", "rollstream fork"))


async def test_a_trainer_that_loads_no_state_is_told_that_it_does_not_start_over(rig, rows, caplog):
    started = await rig(tasks=rows, training=PACED)
    await Trainer(started.run).train(until=3)
    assert "fresh=True" not in caplog.text
    assert (await Trainer(started.run).train(until=4))[0].number == 4
    assert "goes on after step 3" in caplog.text and "fresh=True" in caplog.text


@pytest.mark.parametrize("training", [PACED, {"max_staleness": 1}, {"groups_per_step": 2}], ids=str)
@pytest.mark.parametrize(("source", "trained"), [("config", 4), ("config", None), ("submit", 4), ("submit", None)])
async def test_without_replay_the_later_steps_are_generated_anew(rig, rows, training, source, trained):
    started = await rig(tasks=rows if source == "config" else [], training=training)
    if source == "submit":
        for first in range(0, 12, 2):
            await started.run.submit(tasks(12, n=2)[first : first + 2], f"part-{first}")
        await started.run.end_of_data()
    old = Trainer(started.run)
    before = await old.train(until=trained)
    last_version = (await started.store.ledger()).version

    after = await (await Trainer(started.run).restore(old.states[2], replay=False)).train()
    assert [step.number for step in after] == [3, 4, 5, 6]
    assert min(versions(after)) > last_version and not any(step.replayed for step in after)
    assert sorted(questions(before[:2] + after)) == list(range(12))
    assert await totals(started) == (12, 0, 12, 24, 6)
    with pytest.raises(InputError, match="another run"):
        await started.run.reader("trainer").load_state_dict(old.states[4])

    # The archive alone gives the same run, and its steps are the new ones.
    await started.history.flush(120)
    for name in list(started.services):
        await started.kill_service(name)
    await started.store.client.call("DEL", *await started.store.client.keys())
    assert await restore_if_needed(started.store, started.config, Archive(started.config.dir))
    assert await totals(started) == (12, 0, 12, 24, 6)
    await started.run.end_of_data()
    again = [step async for step in started.run.reader("other").steps(timeout=120)]
    assert questions(again) == questions(before[:2] + after) and versions(again[2:]) == versions(after)


async def test_nothing_is_generated_until_the_checkpoints_weights_are_published(rig, rows):
    started = await rig(tasks=rows, training=PACED)
    await Trainer(started.run).train(until=3)
    new = Trainer(started.run)
    await new.reader.load_state_dict(None, replay=False)
    with pytest.raises(RollstreamError, match=r"until publish_weights is called.*after step 0"):
        await new.train()
    assert "waits for publish_weights with the weights of step 0" in (await started.run.status())["waiting_for"]
    await started.run.publish_weights(None, step=0)
    assert sorted(questions(await new.train())) == list(range(12))


async def test_with_nothing_to_replay_the_run_stays_as_it_is(rig, rows):
    started = await rig(tasks=rows, training=PACED)
    await eventually(lambda: started.history.step(2))
    trainer = await Trainer(started.run).restore(None, replay=False)
    await trainer.train(until=2)
    await (await Trainer(started.run).restore(trainer.states[2], replay=False)).train()
    assert not (await Lineage.read(started.history)).rewinds


@pytest.mark.parametrize("together", [True, False])
async def test_two_ranks_rewind_once(rig, rows, together):
    started = await rig(tasks=rows, training=PACED)
    old = Trainer(started.run)
    await old.train(until=4)
    ranks = [started.run.reader("trainer", rank, 2) for rank in range(2)]
    loads = [reader.load_state_dict(old.states[1], replay=False) for reader in ranks]
    await asyncio.gather(*loads) if together else await loads[0]
    await started.run.publish_weights(None, step=1)
    shares = [await anext(ranks[0].steps(timeout=120))]
    if not together:  # The second rank comes after the first has been handed a new step.
        await loads[1]
    shares.append(await anext(ranks[1].steps(timeout=120)))
    await shares[0].ack()
    assert sorted(questions(shares)) == [2, 3] and not any(share.replayed for share in shares)
    assert len((await Lineage.read(started.history)).rewinds) == 1


async def test_another_reader_that_has_read_superseded_steps_is_fenced(rig, rows):
    started = await rig(tasks=rows, training=PACED)
    old = Trainer(started.run)
    await old.train(until=3)
    watcher = started.run.reader("watcher").steps(timeout=120)
    for _ in range(3):
        await anext(watcher)
    with pytest.raises(InputError, match="only its trainer"):
        await started.run.reader("watcher").load_state_dict(None, replay=False)
    await Trainer(started.run).restore(old.states[1], replay=False)
    with pytest.raises(FencedError, match="rewound"):
        await anext(watcher)


async def test_a_trainer_that_reads_groups_gets_only_the_new_ones(rig, rows):
    started = await rig(tasks=rows, training={"groups_per_step": 2})
    assert len([group async for group in started.run.reader("trainer").groups(timeout=120)]) == 12
    trainer = await Trainer(started.run).restore(None, replay=False)
    groups = [group async for group in trainer.reader.groups(timeout=120)]
    assert len(groups) == 12 and {group.batch_id for group in groups}.isdisjoint(f"train-{n}" for n in range(1, 7))


async def test_a_rewind_takes_the_stage_back(rig, tmp_path):
    easy, hard = write_rows(tmp_path / "easy.jsonl", range(20)), write_rows(tmp_path / "hard.jsonl", range(100, 120))
    started = await rig(stages=[{"tasks": easy, "steps": 3}, {"tasks": hard, "steps": 2}], training=PACED)
    old = Trainer(started.run)
    assert sorted(questions(await old.train())) == [*range(6), *range(100, 104)]
    for step, rest in ((4, [102, 103]), (2, [4, 5, 100, 101, 102, 103])):
        assert (
            sorted(questions(await (await Trainer(started.run).restore(old.states[step], replay=False)).train()))
            == rest
        )
