"""The code example and a judge on whole stacks, with the `sim` engine instead of a model."""

import json
from pathlib import Path

import pytest

from tests.support.command import read_jsonl, rollstream, write_config, write_jsonl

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


@pytest.mark.slow
def test_the_pipeline_finds_its_judge_on_ray(ray_address, tmp_path):
    write_jsonl(tmp_path / "tasks.jsonl", [{"prompt": "?"}])
    models = {"judge": {"kind": "sim", "args": {"replies": ["Score: 7"]}}}
    config = write_config(tmp_path, ray=ray_address, tasks="tasks.jsonl", models=models, reward="judge")
    rollstream("run", config)
    rollstream("export", config, tmp_path / "out.jsonl")

    assert [row["reward"] for row in read_jsonl(tmp_path / "out.jsonl")] == [0.7]
