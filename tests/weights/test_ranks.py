"""Two real FSDP ranks publish a mixture of experts."""

import asyncio
import os
import subprocess
import sys

import pytest

from rollstream.store.keys import Key


@pytest.mark.system
async def test_ranks_outwait_their_own_timeout_and_share_each_outcome(toy_rig, tmp_path):
    from safetensors.torch import load_file

    from tests.support.tiny import save_tiny_model
    from tests.weights import sharded_trainer

    served = save_tiny_model(tmp_path / "served", architecture="moe")
    trained = save_tiny_model(tmp_path / "trained", seed=1, architecture="moe")
    rig = await toy_rig(engine={"model": str(served), "args": {"dtype": "bfloat16"}}, training={"weights": "delta"})
    # Without the model's description, rank 0 waits as it does for an engine that is still starting.
    model_spec = await rig.store.weights.model_spec()
    await rig.store.client.call("HDEL", rig.store.client.key(Key.WEIGHTS), "intake")

    command = [sys.executable, sharded_trainer.__file__, rig.path, tmp_path]
    options = {"stdout": subprocess.PIPE, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}}
    ranks = [await asyncio.create_subprocess_exec(*command, str(rank), **options) for rank in range(2)]
    try:
        assert [await rank.stdout.readline() for rank in ranks] == [b"publishing\n"] * 2
        await asyncio.sleep(2 * sharded_trainer.TIMEOUT)
        await rig.store.weights.set_model_spec(model_spec)
        for rank in ranks:
            first, second, refusal = (await rank.communicate())[0].decode().splitlines()
            assert (first, second, rank.returncode) == ("1 full", "2 delta", 0)
            assert refusal.startswith("model.norm.weight holds NaN")
    finally:
        for rank in ranks:
            if rank.returncode is None:
                rank.kill()

    expected = {name: t.bfloat16() if t.ndim > 1 else t for name, t in load_file(trained / "model.safetensors").items()}
    found = load_file(rig.live("engine")[0].target._loader._kept.folder / "model-00001.safetensors")
    assert found.keys() == expected.keys() and all(found[name].equal(expected[name]) for name in found)
