"""The episode drill's tasks and workflows: episodes that change a sandbox on every turn, and single long replies."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from rollstream.drill import workload
from rollstream.drill.episodes import engine, sandbox
from rollstream.episodes.journal.steps import recorded
from rollstream.wire import Experience, Task
from rollstream.workflows.context import Context

TURNS = 30
_WORKFLOWS = ("recorded", "rerun", "recorded", "long_reply")
_EFFECT_SHARE = 0.02
"""The share of an episode's time that its effects take. A kill within a `once` effect starts its episode over."""

_apply_once = recorded(sandbox.apply, once=True)


def settings(folder: Path, turn_seconds: float) -> dict[str, Any]:
    """Return the config of a run in which a turn and its effect take `turn_seconds` on average."""
    latency = turn_seconds * (1 - _EFFECT_SHARE) * engine.TOKENS_PER_STEP / workload.TOKENS
    return {
        "engine": {
            "kind": f"{engine.__name__}:{engine.CountingEngine.__name__}",
            "count": 2,
            "args": {"latency": latency, "spread": 0.3, "folder": str(folder)},
        },
        "sampling": workload.SETTINGS["sampling"],
        "workflow": {name: f"{__name__}:{name}_workflow" for name in _WORKFLOWS},
        "reward": f"{workload.__name__}:grade",
        "cleanup": f"{sandbox.__name__}:destroy_attempt",
        "episode_cleanup": f"{sandbox.__name__}:destroy_episode",
        "runners": workload.SETTINGS["runners"],
        "scheduler": workload.SETTINGS["scheduler"],
    }


def make_task(number: int, folder: Path, turn_seconds: float, turns: int = TURNS) -> Task:
    """Build a task. Of every four, two have `once` effects, one has plain effects, and one is a single reply."""
    data = {"folder": str(folder), "turns": turns, "effect_seconds": turn_seconds * _EFFECT_SHARE}
    workflow = _WORKFLOWS[number % len(_WORKFLOWS)]
    return Task(id=str(number), prompt=f"drill episode {number}", n=workload.SAMPLES, workflow=workflow, data=data)


def reply_lengths(task: Task) -> list[int]:
    """Return the number of tokens in each of a sample's replies. A long reply has as many as a whole episode."""
    turns = task.data["turns"]
    return [turns * workload.TOKENS] if task.workflow == "long_reply" else [workload.TOKENS] * turns


async def recorded_workflow(task: Task, ctx: Context) -> Experience:
    """Play an episode in a sandbox that outlives its runner, and whose effects must not be repeated."""
    return await _play(task, ctx, sandbox.EPISODE + ctx.episode_id, _apply_once)


async def rerun_workflow(task: Task, ctx: Context) -> Experience:
    """Play an episode with no recorded step, so that each attempt builds a sandbox of its own."""
    return await _play(task, ctx, sandbox.ATTEMPT + ctx.attempt_id, sandbox.apply)


async def long_reply_workflow(task: Task, ctx: Context) -> Experience:
    workload.log_start(task, ctx)
    chat = ctx.chat(task.messages)
    await chat.generate(max_tokens=reply_lengths(task)[0])
    return chat.experience()


async def _play(task: Task, ctx: Context, name: str, apply: Callable[..., Awaitable[str]]) -> Experience:
    workload.log_start(task, ctx)
    chat, act = ctx.chat(task.messages), partial(apply, name, seconds=task.data["effect_seconds"])
    for turn in range(task.data["turns"]):
        reply = await chat.generate()
        chat.add("user", await act(sandbox.effect_of(turn, reply.text)))
    return chat.experience(info={"sandbox": name})
