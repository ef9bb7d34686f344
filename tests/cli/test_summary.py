"""What `run` prints as it goes, and at the end."""

import asyncio
import threading

from rollstream import Task
from rollstream.cli.display.pace import Pace
from rollstream.cli.display.progress import progress
from rollstream.cli.display.summary import summary
from rollstream.cli.display.tracking import track
from rollstream.engines import client
from rollstream.monitoring.status import status
from rollstream.util.aio import cancel
from tests.support.rig import tasks
from tests.support.waiting import eventually


async def test_the_summary_counts_only_this_times_tokens_and_its_hints_keep_no_password(rig, workflow):
    started = await rig(workflow=workflow, scheduler={"retries": 0})
    await started.roll(tasks(5, n=2))
    pace = Pace(await started.store.ledger())
    await started.roll([*tasks(2, n=2), Task(id="bad", prompt="?", data={"fail": "no\nsandbox"})])
    pace.update(await started.run.status())
    arguments = ["my run.yaml", "redis=redis://:secret@127.0.0.1"]
    text = await summary(started.store, started.history, pace, started.config, arguments)

    for part in ("8: 7 delivered, 1 dead", "0.500 over 14 samples", "(32 tokens in", "'bad': ValueError: no sandbox"):
        assert part in text
    assert "rollstream dead list 'my run.yaml' redis=redis://:***@127.0.0.1" in text and "secret" not in text


async def test_the_summarys_sample_is_a_rewarded_one_even_if_the_first_group_has_none(rig):
    started = await rig(reward="math", engine={"args": {"replies": ["4"]}})
    for prompt, reference in [("2+3?", "5"), ("2+2?", "4"), ("2+4?", "6")]:
        await started.roll([Task(prompt=prompt, reference=reference)])
    text = await summary(started.store, started.history, Pace(await started.store.ledger()), started.config, ["r.yaml"])
    assert "Sample       2+2?\n             -> 4  (reward 1)" in text


async def test_progress_names_the_wait_for_the_tokenizer(rig, monkeypatch, capsys):
    release, load = threading.Event(), client.load_renderer
    monkeypatch.setattr(client, "load_renderer", lambda *spec: release.wait(120) and load(*spec))
    started = await rig()
    batch = await started.run.submit(tasks(3))

    async def actors_are_up():
        current = await status(started.store)
        return current["runners"]["healthy"] and current["engines"]["healthy"]

    await eventually(actors_are_up)
    tracking = asyncio.create_task(track(started.store, Pace(await started.store.ledger())))
    try:
        assert "loading the tokenizer" in await eventually(lambda: capsys.readouterr().err)
    finally:
        release.set()
        await cancel(tracking)
    assert (await batch.wait(timeout=120)).outcomes["delivered"] == 3


async def test_outside_a_terminal_progress_is_a_plain_line_that_is_not_repeated(open_store, capsys):
    store = await open_store()
    await store.batches.submit("b", tasks(3))
    with progress(Pace(await store.ledger())) as show:
        for _ in range(3):
            show(await status(store))
    assert capsys.readouterr().err == "0/3 tasks so far | no scheduler is alive\n"
