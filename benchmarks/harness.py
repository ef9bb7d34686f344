"""The benchmarks' tasks, and a real stack on the `sim` engine with the ledger, fencing, advantages and archive on."""

import os
import re
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import psutil

import rollstream as rs
from benchmarks.baselines import scratch
from benchmarks.workflows import PROMPT, RESPONSE, SAMPLES
from rollstream.client.run import AsyncRun
from rollstream.rendering.tokenizer import ByteTokenizer
from rollstream.stack.embedded import server_command
from rollstream.stack.supervision.supervisor import Service, Supervisor

REPEATS = 3
Figures = dict[str, list[float]]
"""A value for each repeat, by name."""

_TEMPLATE_TOKENS = len(ByteTokenizer().render([{"role": "user", "content": ""}], open_reply=True))


def reference_tasks(count: int) -> list[rs.Task]:
    """Return tasks of SAMPLES samples each, whose prompts have PROMPT tokens once the chat template is applied."""
    return [rs.Task(prompt="x" * (PROMPT - _TEMPLATE_TOKENS), n=SAMPLES) for _ in range(count)]


def small_tasks(count: int) -> list[rs.Task]:
    return [rs.Task(prompt="2+2?") for _ in range(count)]


@asynccontextmanager
async def stack(workflow: str = "timed", /, *, durable: bool = True, **settings: Any) -> AsyncIterator[AsyncRun]:
    """Start a stack with a workflow from workflows.py. Unless `durable`, its Redis writes nothing to disk."""
    with ExitStack() as exits:
        folder = exits.enter_context(scratch())
        config = {
            "dir": folder / "run",
            "workflow": f"{Path(__file__).with_name('workflows.py')}:{workflow}",
            "engine": {"kind": "sim"},
            "sampling": {"max_tokens": RESPONSE},
            "training": {"groups_per_step": 64},
        }
        if not durable:
            command = server_command(folder / "redis", folder / "redis.sock", durable=False)
            exits.enter_context(Supervisor(folder)).add(Service("redis", command, os.environ))
            config["redis"] = f"unix://{folder}/redis.sock"
        async with rs.start_async(config | settings) as run:
            yield run


async def resident_mib(run: AsyncRun, *roles: str) -> float:
    """Return the total resident memory of the run's processes that have these roles."""
    pids = {process["pid"] for process in (await run.status())["processes"] if process["role"] in roles}
    return sum(psutil.Process(pid).memory_info().rss for pid in pids) / 2**20


def peak_bytes(pid: int) -> int:
    """Return the most memory that a process has had resident, as Linux records it."""
    (kib,) = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) * 1024
