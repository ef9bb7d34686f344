"""The part of `rollstream check` for environments: it makes and resets them, and takes no step."""

import asyncio
from collections.abc import Iterator, Sequence
from copy import deepcopy

from rollstream.check.findings import Finding, by_cause, quoted
from rollstream.check.task_sets import TaskSet, workflow_of
from rollstream.config import Config
from rollstream.errors import PermanentError, describe
from rollstream.integrations.environments.environment import Environment
from rollstream.integrations.environments.observations import Parts, joined
from rollstream.integrations.environments.session import ServerFullError
from rollstream.integrations.environments.workflow import EnvWorkflow, EpisodeSpec
from rollstream.wire import Task

_SECONDS = 60.0
"""The time for making and resetting one environment twice."""
_WORKFLOW_ARGS = {"environment", "max_turns"}


async def check_environments(config: Config, tasksets: Sequence[TaskSet]) -> list[Finding]:
    """Return the findings on every task of the `env` workflow, and on a reset for each environment and set of keys."""
    workflow, findings = EnvWorkflow(config), list(_advantages(config))
    for taskset in tasksets:
        firsts: dict[tuple[Environment, frozenset[str]], tuple[Task, EpisodeSpec]] = {}
        refused = []
        for task in taskset.tasks:
            # The check of all workflows reports unknown arguments.
            if workflow_of(config, task) == "env" and task.workflow_args.keys() <= _WORKFLOW_ARGS:
                try:
                    spec = workflow.spec(task, taskset.kind, "", **task.workflow_args)
                    firsts.setdefault((spec.environment, frozenset(spec.reset)), (task, spec))
                except PermanentError as error:
                    refused.append((task, str(error)))
        for task, cause, count in by_cause(refused):
            message = f"{taskset.some(count)} will die at once, since their environment cannot play them"
            findings.append(Finding("error", "environment", taskset.subject, message).at(task, cause, None, count))
        findings += _unused_columns(taskset, list(firsts.values()))
        findings += [await _trial(taskset.subject, task, spec) for task, spec in firsts.values()]
    return findings


async def _trial(subject: str, task: Task, spec: EpisodeSpec) -> Finding:
    """Reset an environment twice with one seed, and compare what the model would see."""

    async def first_observations() -> list[Parts]:
        shown = []
        for _ in range(2):
            while True:
                async with spec.environment.open(spec.seed) as session:
                    try:
                        transition = await session.reset(deepcopy(spec.reset))
                    except ServerFullError:  # It may not have freed the first reset's session yet.
                        await asyncio.sleep(0.2)
                        continue
                    await session.check_action()
                    shown.append(await spec.environment.show(session, transition))
                    break
        return shown

    name, trial = f"environment {spec.environment.settings.use!r}", asyncio.create_task(first_observations())
    await asyncio.wait([trial], timeout=_SECONDS)
    if not trial.done():
        trial.cancel()
        await asyncio.wait([trial], timeout=5)
        return Finding("not_checked", "environment", subject, f"{name}, which was not reset within {_SECONDS:g} s")
    try:
        first, second = trial.result()
    except ConnectionError as error:
        return Finding("not_checked", "environment", subject, f"{name}, which cannot be reached from here: {error}")
    except Exception as error:
        finding = Finding("error", "environment", subject, f"{name} cannot start an episode")
        return finding.at(task, describe(error), "Mend `environment` in the config, or that row.")
    if first != second:
        finding = Finding("warning", "environment_not_seeded", subject, f"{name} starts differently with the same seed")
        remedy = "Have `reset` use its `seed`, or a group's samples get different problems and a crash loses its turns."
        return finding.at(task, f"{quoted(joined(first))}, and then {quoted(joined(second))}", remedy)
    message = f"{name} starts the same twice with the seed {spec.seed}"
    return Finding("ok", "environment", subject, message).at(task, quoted(joined(first), 400))


def _unused_columns(taskset: TaskSet, examples: Sequence[tuple[Task, EpisodeSpec]]) -> Iterator[Finding]:
    """Warn of columns that reach neither the environment nor the model, unless the config's reward may read them."""
    used = {"seed", "reset", *(column.partition(".")[0] for column in taskset.used.values())}
    for task, spec in examples:
        if spec.environment.settings.rewards != "config" and (unused := [key for key in task.data if key not in used]):
            message = f"the environment is not given the columns {', '.join(map(repr, unused))}"
            remedy = "If they are arguments of its `reset`, put them in a map in the column `reset`."
            example = f"{unused[0]!r} holds {quoted(task.data[unused[0]])}"
            yield Finding("warning", "environment_columns", taskset.subject, message).at(task, example, remedy)
            return


def _advantages(config: Config) -> Iterator[Finding]:
    """Warn of rewards for each turn under an estimator that only compares their means."""
    estimator = config.pipeline.advantage
    if not estimator or ":" in estimator.use or estimator.args.get("per_turn"):
        return
    for settings in config.environment.values():
        if settings.rewards in ("per_turn", "to_go"):
            message = (
                f"with `rewards: {settings.rewards}`, every turn gets the advantage of the mean of its episode's "
                "rewards, which depends on the episode's length"
            )
            remedy = f"Use `rewards: sum`, or `pipeline.advantage: {{use: {estimator.use}, args: {{per_turn: true}}}}`."
            yield Finding("warning", "mean_of_turns", f"environment {settings.use!r}", message, remedy=remedy)
