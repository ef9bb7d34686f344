"""The example trainer when it is run again, on a fork, and on a step with no rows."""

import asyncio
import json
import runpy

import pytest

from rollstream.cli.handlers import fork
from rollstream.client.connect import open_store
from rollstream.config import load_config
from tests.support.rig import Rig
from tests.support.toy import EXAMPLES, toy_tasks, unrewarded
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def train(capsys):
    """An async function that runs train.py, and returns its reports and what it said besides."""

    async def train_(path, *options):
        capsys.readouterr()
        await asyncio.to_thread(runpy.run_path(str(EXAMPLES / "train.py"))["main"], list(map(str, (path, *options))))
        out, err = capsys.readouterr()
        return [json.loads(line) for line in out.splitlines()], err

    return train_


def same_weights(one, other):
    import torch

    one, other = (torch.load(path, weights_only=True)["model"] for path in (one, other))
    return all(torch.equal(one[name], other[name]) for name in one)


async def test_a_step_that_is_all_filtered_changes_no_weight_and_holds_nothing_up(toy_rig, train):
    rig = await toy_rig(training={"max_staleness": 0}, pipeline={"operators": ["zero_variance"]})
    for batch in (toy_tasks(2), unrewarded(2), toy_tasks(2)):
        await rig.run.submit(batch)
    await rig.run.end_of_data()
    reports, _ = await train(rig.path, "--lr=1e-3", "--save-every=1")
    assert [report["reward"] is None for report in reports] == [False, True, False]
    first, second, third = (rig.config.dir / f"trainer-{step}.pt" for step in (1, 2, 3))
    assert same_weights(first, second) and not same_weights(second, third)


async def test_it_resumes_never_replays_for_another_learning_rate_and_starts_a_fork(toy_rig, train, tmp_path):
    rig = await toy_rig(training={"groups_per_step": 2, "max_staleness": 0})
    folder = rig.config.dir
    await rig.run.submit(toy_tasks(8), "toy")
    await rig.run.end_of_data()
    first, _ = await train(rig.path, "--lr=1e-3", "--save-every=1")
    assert sorted(path.name for path in folder.glob("*.pt")) == [*(f"trainer-{s}.pt" for s in (2, 3, 4)), "trainer.pt"]
    reports, said = await train(rig.path, "--lr=1e-3")
    assert reports == [] and "Going on after step 4" in said and "--fresh" in said

    await asyncio.to_thread(
        fork.main, rig.path, path := tmp_path / "child.yaml", 2, [f"name={rig.config.name}-b"], None
    )
    child = Rig(load_config(path))
    config = child.config
    await (await open_store(config.redis, config.name, 10, config, owns_folder=True)).close()
    await child.start()
    try:
        await eventually(lambda: child.scheduler.leader and child.scheduler.leader.dispatcher.engines)
        await child.run.submit(toy_tasks(4), "more")
        await child.run.end_of_data()
        reports, _ = await train(path, "--lr=0", "--start-from", folder / "trainer-2.pt")
    finally:
        await child.stop()
    assert [(report["step"], report["replayed"]) for report in reports] == [(3, False), (4, False)]
    assert same_weights(child.config.dir / "trainer.pt", folder / "trainer-2.pt")

    for start, options in ((2, ["--start-from", folder / "trainer-2.pt", "--keep=9"]), (0, [])):
        (folder / "trainer.pt").unlink()
        reports, _ = await train(rig.path, "--lr=0", *options)
        assert [report["tasks"] for report in reports] == [report["tasks"] for report in first[start:]]
        assert not any(report["replayed"] for report in reports)
        assert all(report["mismatch/abs_max"] < 1e-3 for report in reports)
