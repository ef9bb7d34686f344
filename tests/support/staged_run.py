"""A run of the command whose tasks finish in stages, each when the test says so."""

from contextlib import suppress

import rollstream as rs
from tests.support.command import write_config, write_jsonl
from tests.support.waiting import until

# Each stage of the run waits for a file, so the test knows that its kills come in mid-run.
WORKFLOW = """
import asyncio, pathlib

async def solve(task, ctx):
    while not (pathlib.Path(__file__).parent / f"stage{task.data['stage']}").exists():
        await asyncio.sleep(0.02)
    chat = ctx.chat(task.messages)
    await chat.generate()
    return chat.experience()
"""


def staged_config(folder, stages, **settings):
    rows = [{"id": f"q{i}", "question": f"question {i}", "answer": "4", "stage": i // 8} for i in range(8 * stages)]
    write_jsonl(folder / "tasks.jsonl", rows)
    (folder / "flow.py").write_text(WORKFLOW)
    return write_config(
        folder,
        tasks={"path": "tasks.jsonl", "n": 2, "batch_size": 5},
        workflow="flow.py:solve",
        reward="math",
        engine={"kind": "sim", "args": {"replies": ["4", "5"]}},
        scheduler={"leader_ttl": 2},
        **settings,
    )


def pass_stage(config, stage):
    """Let a stage through, and return the status once it is delivered and the next is running."""
    (config.parent / f"stage{stage}").touch()

    def arrived():
        with suppress(rs.RollstreamError), rs.connect(config, timeout=1) as run:
            status = run.status()
            actors = [p for p in status["processes"] if p["role"] in ("runner", "engine") and p["state"] == "up"]
            return (
                status["outcomes"]["delivered"] == 8 * (stage + 1) and status["running"] and len(actors) > 1 and status
            )

    return until(arrived, 300)
