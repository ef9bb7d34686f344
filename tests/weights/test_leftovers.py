"""What a killed publisher leaves is gone after the next start, and what a live one is writing is not."""

import os
import subprocess
import sys
import tempfile

from rollstream.weights.cleanup import remove_unannounced
from rollstream.weights.transports.folder import FolderTransport
from rollstream.weights.transports.leftovers import new_tag, temporary_folder

PUBLISHER = """
import os, pathlib, signal, sys
from rollstream.weights.transports.folder import FolderTransport
from rollstream.weights.transports.leftovers import new_tag, temporary_folder

transport = FolderTransport(pathlib.Path("weights"))
for step in (1, 2):
    with transport.sending(f"step-{step}-{new_tag()}") as folder:
        (folder / "model.safetensors").touch()
with transport.sending(f"step-3-{new_tag()}"), temporary_folder(sys.argv[1]):
    os.kill(os.getpid(), signal.SIGKILL)
"""


async def test_only_what_a_killed_publisher_had_not_announced_is_removed(open_store, tmp_path, monkeypatch):
    store, weights, temporary = await open_store(), tmp_path / "weights", tmp_path / "tmp"
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setenv("TMPDIR", str(temporary))
    live, elsewhere = f"step-4-{new_tag()}", f".step-5-{'0' * 16}ffffff"
    with FolderTransport(weights).sending(live), temporary_folder(store.cluster_id) as in_use:
        (weights / elsewhere).mkdir()
        subprocess.run([sys.executable, "-c", PUBLISHER, store.cluster_id], cwd=tmp_path)
        assert (len(os.listdir(weights)), len(os.listdir(temporary))) == (5, 2)
        (announced,) = weights.glob("step-1-*")
        await store.weights.publish(1, announced.name, "folder")
        for old in (".step-6-0123456789ab", "my-own"):
            (weights / old).mkdir()
            os.utime(weights / old, (0, 0))

        await remove_unannounced(store, tmp_path)
        assert set(os.listdir(weights)) == {announced.name, f".{live}", elsewhere, "my-own"}
        assert list(temporary.iterdir()) == [in_use]
