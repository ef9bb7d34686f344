"""Checks that each reward can grade its tasks, and that it pays for right answers and for nothing else."""

import time
from collections.abc import Sequence
from contextlib import suppress

from rollstream.check.findings import Finding
from rollstream.check.rewards.analysis import Analysis
from rollstream.check.rewards.refusals import refused_tasks, with_graders
from rollstream.check.rewards.scoring import OutOfTimeError, ReplyScorer
from rollstream.check.rewards.trials import Trial, Trials
from rollstream.check.task_sets import TaskSet, is_plain, within
from rollstream.config import Config
from rollstream.episodes.grader import BUILT_IN, Grader, Graders, RewardPart
from rollstream.wire import Task

_MAX_TRIALS_OF_BUILT_IN = 500
_MAX_TRIALS_OF_OWN = 100
"""A user's reward may call a service that costs money, so it gets fewer tasks."""
_WITHOUT_RIGHT_ANSWER = {"format": "it scores a reply's form", "length": "it scores a reply's length"}


async def check_rewards(config: Config, graders: Graders, tasksets: Sequence[TaskSet], seconds: float) -> list[Finding]:
    """Return the findings on every part of every reward, in about `seconds`, or twice that if calls are slow."""
    end = time.monotonic() + 2 * seconds
    if not graders.named:
        return [_no_reward(config, tasksets)]
    findings: list[Finding] = []
    work: list[tuple[Grader, TaskSet, list[Task]]] = []
    for taskset in tasksets:
        examined = list(with_graders(graders, within(seconds / 4 / len(tasksets), taskset.shuffled)))
        findings += refused_tasks(taskset, examined)
        for grader in graders.named.values():
            if tasks := [one.task for one in examined if one.grader is grader]:
                work.append((grader, taskset, tasks))
    waiting = sum(not _why_untestable(part) for grader, *_ in work for part in grader.parts)
    share = seconds * 3 / 4 / max(1, waiting)
    for grader in graders.named.values():
        own_work = [(taskset, tasks) for chosen, taskset, tasks in work if chosen is grader]
        for part in grader.parts:
            subject = f"reward {part.name!r}" + (f" of {grader.name!r}" if len(graders.named) > 1 else "")
            if why := _why_untestable(part) or (not own_work and "none of the config's tasks can be graded by it"):
                valid = "; its arguments are valid" if own_work or part.config.use in BUILT_IN else ""
                findings.append(Finding("not_checked", "reward", subject, why + valid))
                continue
            scorer = ReplyScorer(config, part)
            for taskset, tasks in own_work:
                # A slow part may overrun its share, but leaves the others theirs.
                waiting -= 1
                scorer.hurry_at, scorer.deadline = time.monotonic() + share, end - waiting * share
                trials = await _run_trials(Trials(part, scorer, tasks), tasks, part, share)
                findings += Analysis(config, grader, part, scorer, taskset, trials, subject).findings()
    return findings


def _no_reward(config: Config, tasksets: Sequence[TaskSet]) -> Finding:
    plain = any(is_plain(config, taskset.tasks[0]) for taskset in tasksets)
    distils = any(operator.use == "teacher" for operator in config.pipeline.operators)
    if plain and ((config.training and not distils) or config.eval):
        message = "the config has no `reward` and the workflow gives none, so nothing will be scored"
        return Finding("warning", "no_reward", "reward", message, remedy="Set `reward`.")
    why = "the config has no `reward`" + ("" if plain else ", so the workflow gives it")
    return Finding("not_checked", "reward", "reward", why)


def _why_untestable(part: RewardPart) -> str | None:
    if part.plugin.takes("models"):
        return "it needs a model"
    return _WITHOUT_RIGHT_ANSWER.get(part.config.use) if part.config.weight else "its weight is 0"


async def _run_trials(runner: Trials, tasks: Sequence[Task], part: RewardPart, seconds: float) -> list[Trial]:
    trials = []
    most = _MAX_TRIALS_OF_BUILT_IN if part.config.use in BUILT_IN else _MAX_TRIALS_OF_OWN
    with suppress(OutOfTimeError):
        for task in within(seconds, tasks[:most]):
            trials.append(trial := await runner.run(task))
            if trial.error and trial.error.timed_out:
                break
    return sorted(trials, key=lambda trial: trial.task.row or 0)
