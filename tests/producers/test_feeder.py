"""The feeder on real Redis: what it submits, when it stops, and what it does after a kill or an edit."""

import asyncio
import json
import random
from collections import Counter

import pytest

from rollstream.config import load_config
from rollstream.errors import InputError, RollstreamError
from rollstream.producers import feeder
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.store.tasks.batches import Batches
from rollstream.wire.journal import Outcome, Submitted
from tests.support.command import write_jsonl
from tests.support.waiting import eventually

CODE = """
import asyncio, os, threading

async def flaky(task, ctx):
    while task.data.get("gate") and not os.path.exists(task.data["gate"]):
        await asyncio.sleep(0.01)
    if task.data.get("fails"):
        raise ValueError("this row always fails")
    chat = ctx.chat(task.messages)
    await chat.generate()
    return chat.experience()

def by_rate(response, task, experience, scale=1):
    return scale * float(experience.sample < task.data.get("rate", 1) * task.n)

class Backwards:
    def __init__(self, tasks, seed, repeat=False):
        self.size, self.repeat = len(tasks), repeat
    def pick(self, epoch, index, count):
        return [0] * count if self.repeat else range(self.size - 1 - index, self.size - 1 - index - count, -1)

class OnThreads(Backwards):
    calls = 0
    def feedback(self, row, rewards):
        assert threading.current_thread() is not threading.main_thread()
        self.calls += 1
    def state_dict(self):
        assert threading.current_thread() is not threading.main_thread()
        return self.calls
"""


@pytest.fixture(autouse=True)
def small_window(monkeypatch, tmp_path):
    """Shrink the feeder's window, which is then eight tasks with one runner of two slots."""
    monkeypatch.setattr(feeder, "MIN_WINDOW", 1)
    monkeypatch.setattr(feeder, "_POLL_INTERVAL", 0.01)
    (tmp_path / "code.py").write_text(CODE)


@pytest.fixture
def start(rig):
    return lambda **given: rig(**{"runners": {"count": 1, "slots": 2}, "scheduler": {"retries": 0}} | given)


@pytest.fixture
def rows(tmp_path):
    def write(count, name="train", **columns):
        made = [
            {"id": f"{name[0]}{i}", "prompt": f"{name} {i}"} | {k: f(i) for k, f in columns.items()}
            for i in range(count)
        ]
        return write_jsonl(tmp_path / f"{name}.jsonl", made)

    return write


async def feeder_done(started):
    await asyncio.wait_for(started.services.pop("feeder"), 120)


async def journal(started, kind):
    return [record async for page in started.history.replay() for record in page if isinstance(record, kind)]


async def submitted_ids(started):
    """Return the ids of the finished tasks, in the order in which they were submitted."""
    return [outcome.task_id for outcome in sorted(await journal(started, Outcome), key=lambda outcome: outcome.seq)]


async def feed_again(started, make_config, **given):
    await started.store.batches.end_of_data(False)
    started.config = make_config(**given)
    await started.start_service("feeder", feeder.run_feeder)
    await feeder_done(started)


class KilledError(BaseException):
    pass


@pytest.mark.parametrize(
    "choice",
    [
        {"selector": "sequential"},
        {"selector": "shuffle"},
        {"selector": "random"},
        {"selector": "easy_to_hard", "selector_args": {"columns": "level"}},
        {"selector": "code.py:Backwards"},
    ],
    ids=lambda choice: choice["selector"],
)
@pytest.mark.slow
async def test_a_feeder_killed_at_random_points_submits_what_an_uninterrupted_one_does(
    start, rows, tmp_path, monkeypatch, choice
):
    shared = {"epochs": 2, "batch_size": 4} | choice
    sets = [{"path": rows(size, name, level=lambda i: i * 7 % 5)} | shared for name, size in (("a", 13), ("b", 6))]
    uninterrupted = await start(tasks=sets, name=f"alone{random.getrandbits(32)}", dir=tmp_path / "alone")
    await feeder_done(uninterrupted)

    rng, kills = random.Random(choice["selector"]), 0

    def killable(write):
        async def maybe_killed(writer, *args, **kwargs):
            by_feeder = writer._client is store.client
            if by_feeder and rng.random() < 0.6 / (1 + kills):
                raise KilledError
            result = await write(writer, *args, **kwargs)
            if by_feeder and rng.random() < 0.6 / (1 + kills):
                raise KilledError
            return result

        return maybe_killed

    killed = await start()
    store = await killed.new_store()
    monkeypatch.setattr(Batches, "submit", killable(Batches.submit))
    monkeypatch.setattr(Checkpoint, "save", killable(Checkpoint.save))
    config = uninterrupted.config.model_copy(update={"name": killed.config.name, "dir": killed.config.dir})
    while True:
        try:
            await asyncio.wait_for(feeder.run_feeder(config, store), 120)
            break
        except KilledError:
            kills += 1

    def content(batches):
        return [(batch.batch, batch.digest) for batch in batches]

    assert kills >= 3 and len(await submitted_ids(killed)) == 38
    assert content(await journal(killed, Submitted)) == content(await journal(uninterrupted, Submitted))


@pytest.mark.slow
async def test_the_difficulty_selector_learns_from_pass_rates_and_keeps_it_when_killed(start, rows, tmp_path):
    path = rows(24, rate=lambda i: (0, 0.5, 1, 1)[i % 4])
    tasks = {"path": path, "n": 8, "batch_size": 2, "selector": "difficulty"}
    started = await start(tasks=tasks | {"epochs": 4}, reward="code.py:by_rate", runners={"count": 1, "slots": 8})
    await feeder_done(started)
    before = len(await submitted_ids(started))

    # The next feeder has only the checkpoint to go by, since the selector has already had the journal's feedback.
    saved = json.loads((tmp_path / "run" / "explorer_meta.json").read_text())
    assert saved["latest_iteration"] == 48 and saved["position"] > 96
    started.config.tasks[0].epochs = 5
    await started.start_service("feeder", feeder.run_feeder)
    await feeder_done(started)

    resumed = (await submitted_ids(started))[before:]
    assert len(resumed) == 24 and sum(int(name[1:]) % 4 == 1 for name in resumed) >= 18  # A random pick gives 6.


async def wipe(started):
    await started.store.client.call("DEL", *await started.store.client.keys())
    await started.run.status()  # Waits for the restore.


@pytest.mark.slow
async def test_redis_wiped_under_the_feeder_loses_no_task_and_repeats_none(start, rows, tmp_path):
    gate = tmp_path / "gate"
    path = rows(40, gate=lambda i: str(gate) if i >= 10 else None)
    started = await start(
        tasks={"path": path, "batch_size": 4}, workflow="code.py:flaky", scheduler={"leader_ttl": 0.5}
    )

    async def at_the_gate():
        ledger = await started.store.ledger()
        return ledger.outcomes["delivered"] >= 8 and ledger.pending

    await eventually(at_the_gate)
    await started.history.flush(60)
    await wipe(started)
    gate.touch()
    await feeder_done(started)

    assert Counter(group.task_id for group in await started.delivered()) == {f"t{i}": 1 for i in range(40)}
    ledger = await started.store.ledger()
    assert (ledger.submitted, ledger.pending, ledger.lost, ledger.ended) == (40, 0, 0, True)


@pytest.mark.slow
async def test_the_data_still_ends_where_redis_is_wiped_after_the_feeder_has_exited(start, rows):
    started = await start(tasks=rows(6), training={"groups_per_step": 4, "max_staleness": None})
    await feeder_done(started)
    await wipe(started)
    assert [len(step.groups) async for step in started.run.reader().steps(timeout=120)] == [4, 2]


async def test_sets_are_mixed_by_size_or_by_weight_within_each_batch(start, rows, tmp_path):
    big, small = rows(12, "big"), rows(4, "small")
    by_size = await start(tasks=[{"path": big, "batch_size": 4}, small])
    await feeder_done(by_size)
    assert [name[0] for name in await submitted_ids(by_size)] == list("bbbs" * 4)
    assert (await submitted_ids(by_size))[:4] == ["big/b0", "big/b1", "big/b2", "small/s0"]

    sets = [{"path": big, "batch_size": 4, "weight": 1}, {"path": small, "weight": 3}]
    training = {"groups_per_step": 8}
    by_weight = await start(tasks=sets, steps=3, training=training, name=f"w{by_size.config.name}", dir=tmp_path / "w")
    await feeder_done(by_weight)
    assert Counter(name[0] for name in await submitted_ids(by_weight)) == {"b": 6, "s": 18}


async def test_steps_larger_than_the_window_are_filled_although_tasks_are_dropped(start, rows):
    path = rows(10, fails=lambda i: i % 5 == 0)
    training = {"groups_per_step": 20, "max_staleness": 1}
    started = await start(tasks={"path": path, "batch_size": 4}, steps=2, training=training, workflow="code.py:flaky")
    sizes = [len(step.groups) async for step in started.run.reader().steps(timeout=120)]

    ledger = await started.store.ledger()
    assert sizes == [20, 20] and (ledger.outcomes["delivered"], ledger.outcomes["dead"], ledger.pending) == (40, 10, 0)


async def test_without_groups_per_step_a_step_is_a_batch(start, rows):
    started = await start(tasks={"path": rows(6), "batch_size": 3}, steps=5)
    await feeder_done(started)
    assert (await started.store.ledger()).sealed == 5 and len(await submitted_ids(started)) == 15


@pytest.mark.slow
async def test_a_step_count_does_not_feed_a_broken_workflow_for_ever(start, rows):
    path, runners = rows(16, fails=lambda i: True), {"count": 1, "slots": 32}
    settings = {"runners": runners, "scheduler": {"pause_after_dead": None}}
    started = await start(tasks=path, steps=2, training={"groups_per_step": 64}, workflow="code.py:flaky", **settings)
    with pytest.raises(RollstreamError, match=r"none of the last \d+ tasks was delivered"):
        await feeder_done(started)


async def test_only_a_window_of_the_file_is_in_redis(start, rows):
    started = await start(
        tasks={"path": rows(500), "batch_size": 2}, training={"groups_per_step": 4, "max_staleness": 0}
    )

    async def paused():
        ledger = await started.store.ledger()
        return ledger.sealed == 1 and ledger.queued > 4 and ledger

    assert (await eventually(paused)).submitted <= 4 + 8 + 2


async def test_stages_follow_each_other_with_their_own_settings_and_resume_in_the_right_one(start, rows, make_config):
    stages = [
        {"tasks": {"path": rows(3, "warm"), "batch_size": 2}, "sampling": {"max_tokens": 2}, "steps": 3},
        {"tasks": {"path": rows(4, "main"), "n": 2, "limit": 2}, "reward_args": {"scale": 3}},
    ]
    started = await start(stages=stages, reward="code.py:by_rate")
    await feeder_done(started)
    stages[1]["tasks"]["limit"] = 4
    await feed_again(started, make_config, stages=stages, reward="code.py:by_rate")

    assert await submitted_ids(started) == ["w0", "w1", "w2", "w0", "w1", "m0", "m1", "m2", "m3"]
    made = {(g.task_id[0], len(e.response_ids), e.reward) for g in await started.delivered() for e in g.experiences}
    assert made == {("w", 2, 1), ("m", 8, 3)}
    assert json.loads((started.config.dir / "stage_meta.json").read_text())["latest_stage"] == 1


async def test_a_raised_limit_more_rows_and_more_epochs_go_on_where_the_run_ended(start, rows, make_config):
    path = rows(7)
    started = await start(tasks={"path": path, "batch_size": 4, "limit": 5})
    await feeder_done(started)
    await feed_again(started, make_config, tasks={"path": path, "batch_size": 4})
    await feed_again(started, make_config, tasks={"path": rows(8), "batch_size": 4, "epochs": 2})
    assert await submitted_ids(started) == [f"t{i}" for i in range(8)] * 2


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({}, {"template": "Q: {prompt}"}, "the first 4 tasks differ"),
        ({}, {"limit": 2}, "the first 4 tasks differ"),
        ({}, {"selector": "shuffle"}, "started with the selector 'sequential'"),
        ({"selector": "shuffle"}, {"limit": 6}, "has 6 tasks now and had 4"),
        ({}, {"name": "other"}, "task set 'train', which is gone"),
    ],
)
async def test_a_change_to_what_was_used_is_refused(start, rows, make_config, before, after, message):
    tasks = {"path": rows(6), "limit": 4} | before
    started = await start(tasks=tasks)
    await feeder_done(started)
    with pytest.raises(InputError, match=message):
        await feed_again(started, make_config, tasks=tasks | after)
    assert (await started.store.ledger()).submitted == 4


@pytest.mark.parametrize("edited_row", [0, 30])
@pytest.mark.slow
async def test_a_file_rewritten_under_the_run_is_read_again_and_checked(start, rows, edited_row):
    def write(edited):
        return rows(40, filler=lambda i: "xy"[i == edited] * 8000)

    training = {"groups_per_step": 4, "max_staleness": 0}
    started = await start(tasks={"path": write(None), "batch_size": 2}, training=training)
    await anext(started.run.reader().steps(timeout=120))
    write(edited_row)
    await started.store.open(
        started.config.model_copy(
            update={"training": started.config.training.model_copy(update={"max_staleness": None})}
        )
    )
    # An empty event wakes the scheduler.
    await started.store.client.call("XADD", started.store.client.key("events"), "*", "changes", b"\x90")

    if edited_row == 0:
        with pytest.raises(InputError, match=r"the first \d+ tasks differ"):
            await feeder_done(started)
    else:
        await feeder_done(started)
        assert await submitted_ids(started) == [f"t{i}" for i in range(40)]
        assert [g.task_id for g in await started.delivered() if g.task.data["filler"][0] == "y"] == ["t30"]


async def test_a_selector_learns_off_the_event_loop_where_slowness_would_pass_for_a_freeze(start, rows, tmp_path):
    tasks = {"path": rows(8), "batch_size": 1, "selector": "code.py:OnThreads"}
    await feeder_done(await start(tasks=tasks, reward="code.py:by_rate"))
    assert json.loads((tmp_path / "run/explorer_meta.json").read_text())["taskset_states"][0]["learned"] > 0


async def test_a_selector_that_repeats_a_row_is_named(start, rows):
    started = await start(tasks={"path": rows(4), "selector": "code.py:Backwards", "selector_args": {"repeat": True}})
    with pytest.raises(InputError, match=r"selector 'code.py:Backwards' of train: pick must return 4 different"):
        await feeder_done(started)


async def test_a_row_one_token_over_the_limit_is_dead_at_once_with_both_lengths(start, tmp_path):
    probe = await start(tasks=write_jsonl(tmp_path / "probe.jsonl", [{"prompt": "x" * 40}]))
    await feeder_done(probe)
    length = (await probe.delivered())[0].experiences[0].prompt_length

    path = write_jsonl(tmp_path / "t.jsonl", [{"prompt": "x" * size} for size in (39, 41, 38)])
    again = {"name": f"l{probe.config.name}", "dir": tmp_path / "l", "scheduler": {"retries": 5, "backoff": 600}}
    started = await start(tasks=path, engine={"max_length": length}, **again)
    await feeder_done(started)

    (dead,) = await started.store.batches.dead()
    assert dead.task_id == "1" and str(length + 1) in dead.reason and str(length) in dead.reason
    assert len(await started.delivered()) == 2


async def test_the_feeder_waits_while_redis_is_full(start, rows, own_redis):
    started = await start(redis=own_redis.url)
    await started.store.client.call("CONFIG", "SET", "maxmemory", 1)
    started.config.tasks = load_config({"engine": {"kind": "sim"}, "tasks": rows(5)}).tasks
    await started.start_service("feeder", feeder.run_feeder)

    async def refused():
        return "OOM" in str(await started.store.client.call("INFO", "errorstats"))

    await eventually(refused)
    await started.store.client.call("CONFIG", "SET", "maxmemory", 0)
    await feeder_done(started)
    assert await submitted_ids(started) == [f"t{i}" for i in range(5)]


async def test_a_checkpoint_is_written_for_each_refill_and_not_for_each_batch(start, rows, monkeypatch):
    saves, save = [], Checkpoint.save
    monkeypatch.setattr(feeder, "MIN_WINDOW", 1024)
    monkeypatch.setattr(Checkpoint, "save", lambda self, state: saves.append(state) or save(self, state))
    await feeder_done(await start(tasks={"path": rows(100), "batch_size": 1}, runners={"count": 1, "slots": 64}))
    assert [state["latest_iteration"] for state in saves if "open" in state][:1] == [100]
    assert saves[-1]["open"] == []
