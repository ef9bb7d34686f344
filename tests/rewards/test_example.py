"""The code example from its own config, on a whole stack, with `sim` in the model's place."""

import json
from pathlib import Path

import pytest

from tests.support.command import read_jsonl, rollstream

CONFIG = Path(__file__).resolve().parents[2] / "examples/code_task/run.yaml"
RIGHT = "```python\ndef double(x): return 2 * x\nreverse = lambda text: text[::-1]\n```"
HALF = "```python\ndouble = lambda x: 4\nreverse = lambda text: ''\n```"
SUM = "```python\nprint(sum(map(int, input().split())))\n```"


@pytest.mark.slow
def test_run_starts_scorers_for_the_code_task(ray_address, tmp_path):
    overrides = [f"dir={tmp_path}/run", f"ray={ray_address}", "runners.count=1", "pipeline.workers=2", "tasks.n=6"]
    overrides += ["engine.kind=sim", f"engine.args.replies={json.dumps([RIGHT, HALF, SUM])}", "sampling.max_tokens=200"]
    rollstream("run", CONFIG, *overrides)
    rollstream("export", CONFIG, tmp_path / "out.jsonl", *overrides)
    rows = read_jsonl(tmp_path / "out.jsonl")

    assert len(rows) == 18 and {row["reward"] for row in rows} == {0, 0.5, 1}
    for row in rows:
        expected = {SUM: 1} if row["task_id"] == "sum" else {RIGHT: 1, HALF: 0.5}
        assert row["reward"] == expected.get(row["response"], 0)
    logs = {path.stem for path in (tmp_path / "run/logs").iterdir()}
    assert {"scorer", "scorer-1", "pipeline", "pipeline-1"} <= logs
