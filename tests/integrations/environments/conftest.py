import textwrap

import pytest

from rollstream.check.full import check
from rollstream.wire import Task
from tests.support.scripted import user_file


@pytest.fixture
def play(rig, tmp_path):
    """Return a function that plays tasks in the environment `Env` of a user's source, which becomes `play.user`.

    It returns each task's experiences, or the reason why it is dead.
    """

    async def run(source="", tasks=None, config={}, **environment):  # noqa: B006
        run.user = user_file(tmp_path, textwrap.dedent(source))
        settings = {"workflow": "env", "environment": {"use": "user.py:Env"} | environment}
        run.rig = await rig(**settings | {"runners": {"count": 1, "slots": 64}, "scheduler": {"retries": 0}} | config)
        return await run.again(tasks or [Task(id="0")])

    async def again(tasks):
        batch = await run.rig.run.submit(tasks)
        reasons = {each.task_id: each.reason async for each in batch.outcomes(120)}
        groups = {group.task_id: group.experiences for group in await run.rig.delivered() if group.batch_id == batch.id}
        return [groups.get(task.id) or reasons[task.id] for task in tasks]

    run.again = again
    return run


@pytest.fixture
def problems(make_config):
    """Return a function that checks a config of the `env` workflow, and lists its problems as text."""

    async def find(environment, **config):
        settings = {"workflow": "env", "environment": environment, "tasks": "seeds:3"} | config
        found = [finding for finding in await check(make_config(**settings)) if finding.is_problem]
        return [f"{finding.status}: {finding.message}: {finding.example}" for finding in found]

    return find
