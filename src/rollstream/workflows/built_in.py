"""The built-in workflows. `outside`, which needs the store, has a module of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollstream.errors import PermanentError
from rollstream.util.loading import suggest
from rollstream.wire import Experience, Task
from rollstream.workflows.context import Context


async def chat(task: Task, ctx: Context) -> Experience:
    """One reply to the task's messages."""
    conversation = ctx.chat(task.messages)
    await conversation.generate()
    return conversation.experience()


async def tools(
    task: Task, ctx: Context, max_turns: int = 8, per_turn: bool = False, only: Sequence[str] | None = None
) -> list[Experience]:
    """Replies with the config's tools at hand, or `only` some, until one calls no tool."""
    if max_turns < 1:
        raise PermanentError(f"max_turns must be at least 1, not {max_turns}")
    conversation, calls = ctx.chat(task.messages, tools=_chosen(ctx.tools, only)), 0
    for turn in range(1, max_turns + 1):
        reply = await conversation.generate()
        if not reply.tool_calls or turn == max_turns:
            break
        calls += len(await conversation.run_tools(reply))
    made = conversation.experiences(
        per_turn=per_turn, metrics={"turns": turn - (not len(reply.ids)), "tool_calls": calls}
    )
    if reply.tool_calls:
        made[-1].finish_reason = "length"
    return made


def _chosen(known: Mapping[str, Callable[..., Any]], names: Sequence[str] | None) -> list[Callable[..., Any]]:
    for name in names or ():
        if name not in known:
            raise PermanentError(f"the config's `tools` has no {name!r}: {suggest(name, known)}")
    return [known[name] for name in (known if names is None else names)]
