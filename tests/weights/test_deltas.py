"""Deltas through real Redis and services. `sim` stands in for a model, and what each engine is given is recorded."""

import shutil
import tempfile

import numpy as np
import pytest
from safetensors.numpy import load_file

from rollstream.client.run import AsyncRun
from rollstream.engines.sim import SimEngine
from rollstream.errors import FormatError, InputError, RollstreamError
from rollstream.weights import checkpoint, delta, snapshot
from tests.support.waiting import eventually


def weights_of(step):
    """Return weights of which each step changes another 1%, with a sign of zero that only their bytes show."""
    table = np.random.default_rng(0).normal(size=(3, 20_000)).astype(np.float32)
    for number in range(step):
        table[:, number::100] += 0.5
    return {"a": table[0], "b": table[1:], "zero": np.array(-0.0 if step % 2 else 0.0)}


def as_bytes(weights):
    return {name: array.tobytes() for name, array in weights.items()}


class DeltaRun:
    """A run under `training.weights: delta`."""

    def __init__(self, rig, given):
        self.rig, self.given = rig, given

    async def publish(self, step, run=None, **how):
        return await (run or self.rig.run).publish_weights(weights_of(step), step=step, **how)

    async def kinds(self, *steps, **how):
        return [(await self.publish(step, **how)).kind for step in steps]

    async def serves(self, *steps):
        """Wait until the engines hold exactly the weights of these steps."""
        expected = [as_bytes(weights_of(step)) for step in steps]
        await eventually(lambda: [self.given.get(e.target._engine) for e in self.rig.live("engine")] == expected)

    def kept(self):
        return {int(path.name.split("-")[1]): path for path in (self.rig.config.dir / "weights").iterdir()}


@pytest.fixture
async def run(rig, monkeypatch, tmp_path):
    given, real = {}, SimEngine.load

    async def load(engine, folder, version):
        files = folder.glob("*.safetensors")
        given[engine] = as_bytes({name: array for path in files for name, array in load_file(path).items()})
        await real(engine, folder, version)

    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(SimEngine, "load", load)
    monkeypatch.setattr(checkpoint, "SHARD_BYTES", 100_000)
    monkeypatch.setattr(delta, "_BLOCK_BYTES", 30_000)
    started = await rig(engine={"count": 2}, training={"weights": "delta"})
    await eventually(lambda: started.scheduler.leader and len(started.scheduler.leader.dispatcher.engines) == 2)
    return DeltaRun(started, given)


async def test_deltas_are_small_and_exact_and_a_full_version_ends_each_chain(run, monkeypatch, tmp_path):
    monkeypatch.setattr(snapshot, "MAX_CHAIN", 2)
    sent = []
    for step in range(1, 6):
        sent.append(await run.publish(step))
        await run.serves(step, step)
    assert [publication.kind for publication in sent] == ["full", "delta", "delta", "full", "delta"]
    assert sent[1].bytes < sent[0].bytes / 10
    assert run.kept().keys() == {4, 5}
    assert len(list((tmp_path / "tmp").iterdir())) == 3  # The trainer and each engine keep one copy.
    await run.rig.run.close()
    assert len(list((tmp_path / "tmp").iterdir())) == 2


async def test_engines_that_are_new_or_were_left_out_catch_up(run):
    assert await run.kinds(1, 2) + await run.kinds(3, 4, engines=[1]) == ["full", "delta", "delta", "delta"]
    await run.serves(2, 4)
    await run.rig.live("engine")[0].kill()
    await run.serves(2, 4)
    await run.publish(5)
    await run.serves(5, 5)


async def test_a_trainer_that_does_not_wait_and_one_with_no_config_send_deltas_too(run):
    by_url = AsyncRun(await run.rig.new_store(), run.rig.config.dir)
    assert await run.kinds(1, 2, 3, 4, run=by_url, wait=False) == ["full", "delta", "delta", "delta"]
    await run.serves(4, 4)
    await by_url.close()


async def test_the_next_version_is_full_whenever_engines_might_lack_its_base(run):
    another_trainer = AsyncRun(await run.rig.new_store(), run.rig.config.dir)
    await run.kinds(1, 2)
    assert await run.kinds(3, run=another_trainer) + await run.kinds(4, 5) == ["full", "full", "delta"]
    await another_trainer.close()
    shutil.rmtree(run.kept()[4])
    assert await run.kinds(6, 7) == ["full", "delta"]
    assert (await run.rig.run.publish_weights({"other": np.ones(3)}, step=8)).kind == "full"


async def test_weights_that_are_refused_leave_the_chain_as_it_was(run):
    await run.publish(1)
    with pytest.raises(InputError, match="NaN"):
        await run.rig.run.publish_weights(weights_of(2) | {"zero": np.array(np.nan)}, step=2)
    assert await run.kinds(3) == ["delta"]
    await run.serves(3, 3)


async def test_a_damaged_copy_refuses_the_delta_and_the_next_version_mends_it(run):
    await run.publish(1)
    flip_a_bit(run.kept()[1] / "model-00001.safetensors")
    with pytest.raises(RollstreamError, match=r"version 2 .* refused.* a checksum does not match"):
        await run.publish(2)
    await run.serves(1, 1)
    assert await run.kinds(3) == ["full"]
    await run.serves(3, 3)


async def test_a_new_engine_serves_nothing_from_a_damaged_chain(run):
    await run.kinds(1, 2, 3)
    flip_a_bit(run.kept()[2] / "delta.bin")
    await run.rig.live("engine")[0].kill()

    async def lost():
        return (await run.rig.store.weights.view()).serving.lost

    assert "damaged" in await eventually(lost)
    assert await run.kinds(4) == ["full"]
    await run.serves(4, 4)


async def test_deltas_stop_once_they_add_up_to_a_full_version(run):
    random = np.random.default_rng(0)
    noise = [{"w": random.integers(0, 256, 50_000, np.uint8)} for _ in range(3)]
    assert [(await run.rig.run.publish_weights(each, step=1)).kind for each in noise] == ["full", "delta", "full"]


def test_a_delta_from_a_newer_release_is_refused(tmp_path):
    (tmp_path / "delta.json").write_text('{"format": 2}')
    with pytest.raises(FormatError, match="upgrade rollstream"):
        delta.apply_deltas(tmp_path, [tmp_path], tmp_path)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
