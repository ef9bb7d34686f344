"""Random series of rewinds, forks, replays and losses of Redis, after which each task is still used once an epoch."""

import os
import random
from collections import Counter

import pytest

from rollstream.producers import feeder
from rollstream.store.log.archive import Archive
from rollstream.store.log.lineage import Lineage
from rollstream.store.recovery.restore import restore_if_needed
from rollstream.store.recovery.rewind import JournalLedger
from rollstream.wire.journal import Outcome
from tests.support.training import Trainer, forked, write_rows

ROWS, EPOCHS = 14, 2
CODE = """
import asyncio

def half(response, task, experience):
    return float(experience.sample == 0 and not task.data["flat"])

async def uneven(task, ctx):
    await asyncio.sleep(task.row % 3 / 100)  # Tasks then finish out of order, and some are running at a rewind.
    chat = ctx.chat(task.messages)
    await chat.generate()
    return chat.experience()
"""


def random_settings(rng, folder):
    sets = [
        {"path": write_rows(folder / f"{name}.jsonl", numbers, flat=lambda n: n % 5 == 3), "epochs": EPOCHS, "n": 2}
        for name, numbers in rng.choice([[("all", range(ROWS))], [("a", range(9)), ("b", range(9, ROWS))]])
    ]
    sets[0] |= {"batch_size": rng.choice([2, 3]), "selector": rng.choice(["sequential", "shuffle"])}
    training = {"groups_per_step": rng.choice([None, 2, 3]), "max_staleness": rng.choice([None, 0, 2])}
    settings = {"tasks": sets, "training": training, "workflow": "code.py:uneven", "reward": "code.py:half"}
    evals = {"tasks": write_rows(folder / "held.jsonl", range(2), flat=lambda n: False), "every_steps": 2}
    return settings | {"pipeline": {"operators": ["zero_variance"]}, "eval": evals | {"at_end": False}}


async def lose_redis(rig, started, settings):
    config = started.config
    await started.stop()
    started.services.clear()
    store = await started.new_store()
    await store.client.call("DEL", *await store.client.keys())
    await restore_if_needed(store, config, Archive(config.dir))
    return await rig(**settings | {"name": config.name, "dir": config.dir})


# ROLLSTREAM_TEST_SEEDS=200 searches further.
@pytest.mark.parametrize("seed", range(int(os.environ.get("ROLLSTREAM_TEST_SEEDS", 3))))
async def test_each_task_is_used_once_an_epoch_whatever_happens(rig, make_config, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(feeder, "_POLL_INTERVAL", 0.01)
    (tmp_path / "code.py").write_text(CODE)
    rng = random.Random(seed)
    settings = random_settings(rng, tmp_path)
    started, step, states = await rig(**settings), 0, {0: None}
    trainer = Trainer(started.run)
    for _ in range(4):
        trained = await trainer.train(until=step + rng.randint(1, 4))
        states |= trainer.states
        step = rng.randint(0, trained[-1].number if trained else step)
        if (event := rng.choice(["rewind", "rewind", "fork", "replay", "lose Redis"])) == "fork":
            started = await forked(rig, make_config, started, step, **settings)
        elif event == "lose Redis":
            started = await lose_redis(rig, started, settings)
        trainer = await Trainer(started.run).restore(states[step], replay=event == "replay" or rng.random() < 0.2)
    await trainer.train()
    evaluations = await started.run.evaluations(timeout=120)

    lineage = await Lineage.read(started.history)
    records = [record async for page in started.history.replay() for record in page]
    ends = [one for one in records if isinstance(one, Outcome) and not lineage.is_superseded(one)]
    used = Counter((one.summary.taskset, one.summary.row) for one in ends if one.kind == "train")
    assert list(used.values()) == [EPOCHS] * ROWS
    assert [one.step for one in evaluations] == list(range(0, len(lineage.steps) + 1, 2))
    ledger = await started.store.ledger()
    assert +Counter(ledger.outcomes) == Counter(one.outcome for one in ends)
    assert (ledger.submitted, ledger.pending, ledger.sealed) == (len(ends), 0, len(lineage.steps))
    await (journal := JournalLedger()).catch_up(started.history)
    assert sum(batch.size for batch in journal.batches.values()) == ledger.submitted
    await started.history.flush(120)
    assert (await started.store.ledger()).bytes == 0
