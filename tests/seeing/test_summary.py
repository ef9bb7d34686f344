"""What `run` prints as it goes, and at the end."""

from rollstream import Task
from rollstream.cli.pace import Pace
from rollstream.cli.progress import progress
from rollstream.cli.summary import summary
from rollstream.metrics.status import status
from tests.support.rig import tasks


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


async def test_outside_a_terminal_progress_is_a_plain_line_that_is_not_repeated(open_store, capsys):
    store = await open_store()
    await store.batches.submit("b", tasks(3))
    with progress(Pace(await store.ledger())) as show:
        for _ in range(3):
            show(await status(store))
    assert capsys.readouterr().err == "0/3 tasks so far | no scheduler is alive\n"
