"""The built-in workflows `chat` and `tools`. `outside` needs the store, and is in runners/agent_session.py."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollstream.errors import PermanentError
from rollstream.util.loading import suggest
from rollstream.wire import Experience, Task
from rollstream.workflows.context import Context
from rollstream.workflows.tool_schemas import schema_of


async def chat(task: Task, ctx: Context) -> Experience:
    """Sample one reply to the task's messages."""
    conversation = ctx.chat(task.messages)
    await conversation.generate()
    return conversation.experience()


async def tools(
    task: Task, ctx: Context, max_turns: int = 8, per_turn: bool = False, only: Sequence[str] | None = None
) -> list[Experience]:
    """Sample replies and run the tools that they call, until a reply calls none.

    Args:
        task: The task, whose messages start the conversation.
        ctx: The sample's context, which has the config's tools.
        max_turns: The most replies. If the last still calls a tool, the episode's `finish_reason` is `length`.
        per_turn: Whether to return one experience for each reply.
        only: The names of the tools to offer. By default, the task's `tools`, or else all of the config's.
    """
    if max_turns < 1:
        raise PermanentError(f"max_turns must be at least 1, not {max_turns}")
    if task.tools and only is None:
        _select_tools(ctx.tools, [schema_of(tool)["function"]["name"] for tool in task.tools])
        conversation = ctx.chat(task.messages)
    else:
        conversation = ctx.chat(task.messages, tools=_select_tools(ctx.tools, only))
    calls = 0
    for turn in range(1, max_turns + 1):
        reply = await conversation.generate()
        if not reply.tool_calls or turn == max_turns:
            break
        calls += len(await conversation.run_tools(reply))
    experiences = conversation.experiences(
        per_turn=per_turn, metrics={"turns": turn - (not len(reply.ids)), "tool_calls": calls}
    )
    if reply.tool_calls:
        experiences[-1].finish_reason = "length"
    return experiences


def _select_tools(known: Mapping[str, Callable[..., Any]], names: Sequence[str] | None) -> list[Callable[..., Any]]:
    for name in names or ():
        if name not in known:
            raise PermanentError(f"the config's `tools` has no {name!r}: {suggest(name, known)}")
    return [known[name] for name in (known if names is None else names)]
