import rollstream as rs


async def solve(task: rs.Task, ctx: rs.Context):
    chat = ctx.chat(task.messages)
    reply = await chat.generate()
    if rs.rewards.math(reply.content, task) == 1:
        return chat.experience(reward=1.0)
    chat.add("user", "That is wrong. Try again.")
    reply = await chat.generate()
    return chat.experience(reward=0.5 * rs.rewards.math(reply.content, task))
