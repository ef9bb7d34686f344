"""The example whose sandbox survives its runner, with a scripted engine in place of the model."""

import json
import os
import signal
from pathlib import Path

import pytest

from rollstream.episodes.journal.entries import Returned
from tests.compat.background import background
from tests.stack.journals import journals
from tests.support.command import read_jsonl, rollstream

CONFIG = Path(__file__).resolve().parents[2] / "examples" / "sandbox" / "run.yaml"
ENTRIES = {"market": [120, -45, 30], "workshop": [-80, 200, -15]}

# It enters an amount, asks for the balance, and enters another. The next reply waits for the file `finish`.
ENGINE = f"""
import asyncio, json, pathlib
import numpy as np
from rollstream.engines.sim import SimEngine
from rollstream.wire.tokens import Tokens

class Scripted(SimEngine):
    async def generate(self, request, on_chunk=None):
        prompt = request.prompt.astype(np.uint8).tobytes().decode()
        first, second, third = {ENTRIES!r}["market" if "120 earned" in prompt else "workshop"]
        calls = [("enter", {{"amount": amount}}) for amount in (first, second, third)]
        calls.insert(1, ("balance", {{}}))
        texts = ["<tool_call>%s</tool_call>" % json.dumps({{"name": n, "arguments": a}}) for n, a in calls] + ["Done."]
        turn = prompt.count("<tool_response>")
        while turn == 3 and not pathlib.Path(__file__).with_name("finish").exists():
            await asyncio.sleep(0.02)
        ids = np.array([*texts[turn].encode(), 3], np.int32)
        return Tokens(ids, np.full(len(ids), -1, np.float32), "stop", [(0, len(ids), 0)])
"""


@pytest.mark.system
def test_a_killed_runners_episodes_go_on_in_their_sandboxes_which_are_removed_at_the_end(tmp_path):
    (tmp_path / "engine.py").write_text(ENGINE)
    (temporary := tmp_path / "tmp").mkdir()
    overrides = [f"dir={tmp_path / 'run'}", f"engine={{kind: '{tmp_path / 'engine.py'}:Scripted'}}", "runners.count=1"]

    def ledgers():
        files = temporary.glob("rollstream-sandbox-*/ledger.txt")
        return sorted([int(line) for line in file.read_text().split()] for file in files)

    def results_saved():
        return [sum(isinstance(entry, Returned) for entry in entries) for entries in journals(CONFIG, *overrides)]

    with background("run", CONFIG, *overrides, log=tmp_path / "log", environment={"TMPDIR": str(temporary)}) as run:
        run.until(lambda: results_saved() == [3] * 4)
        assert ledgers() == sorted([entries[:2] for entries in ENTRIES.values()] * 2)
        processes = json.loads(rollstream("status", CONFIG, *overrides, "--json").stdout)["processes"]
        os.kill(next(process["pid"] for process in processes if process["role"] == "runner"), signal.SIGKILL)
        (tmp_path / "finish").touch()
        assert run.process.wait(120) == 0, run.output()
    assert not list(temporary.glob("rollstream-sandbox-*"))

    rollstream("export", CONFIG, tmp_path / "out.jsonl", *overrides)
    rows = read_jsonl(tmp_path / "out.jsonl")
    # The reward is 1 only if the ledger has each of the task's entries exactly once.
    assert sorted((row["task_id"], row["reward"]) for row in rows) == sorted([(name, 1) for name in ENTRIES] * 2)
    # An episode that had started over in a new sandbox would have the right entries too.
    for row in rows:
        assert [name for name in json.loads(row["metrics"]) if name.endswith(":sum")] == ["tokens_resumed:sum"]
