"""The built-in workflows."""

from rollstream.wire import Experience, Task
from rollstream.workflows.context import Context

BUILT_IN = {"chat": "rollstream.workflows.built_in:chat"}


async def chat(task: Task, ctx: Context) -> Experience:
    """One reply to the task's messages."""
    conversation = ctx.chat(task.messages)
    await conversation.generate()
    return conversation.experience()
