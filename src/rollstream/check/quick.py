"""The cheap part of `rollstream check`, which every start of a run does. It calls no reward."""

import logging
import time
from collections.abc import Container

from rollstream.check.findings import Finding
from rollstream.check.leaks import leaks
from rollstream.check.rewards.refusals import Graded, refused_tasks, with_graders
from rollstream.check.rows import unused_columns
from rollstream.check.task_sets import TaskSet, read_start, sources_of
from rollstream.check.templates import check_templates_quickly
from rollstream.config import Config
from rollstream.episodes.grader import Graders
from rollstream.errors import InputError
from rollstream.store.recovery.checkpoints import FILES
from rollstream.util.logs import printable

log = logging.getLogger(__name__)

_SECONDS = 0.2
"""The time for which tasks are shown to their rewards."""
_ROWS = 5000
"""How many tasks at the start of each set are examined. More are read, to find bad rows."""


def check_tasks(config: Config, places: Container[str] = ()) -> None:
    """Log what looks wrong with the tasks. Rewards that run in `places` are imported, to learn their arguments.

    Raises InputError for a bad file or row, and if a run that has not begun could grade no task of one of its sets.
    """
    tasksets = [read_start(config, source, kind, _ROWS) for source, kind in sources_of(config)]
    graders, begun = Graders(config, places), (config.dir / FILES["config"]).exists()
    findings = list(leaks(config, tasksets))
    for taskset in tasksets:
        examined = _examine(graders, taskset, _SECONDS / len(tasksets))
        if taskset.whole and not begun and all(one.refusal for one in examined):
            first = min(examined, key=lambda one: one.task.row or 0)
            raise InputError(f"no task of {taskset.subject} can be graded: {first.refusal}")
        findings += [*refused_tasks(taskset, examined), *unused_columns(config, taskset)]
    for finding in findings:
        if finding.is_problem:
            log.warning("warning: %s", printable(_one_line(finding)))


def check_templates(config: Config) -> None:
    """Log what looks wrong with the chat templates. Raises InputError for a setting under which tasks must die."""
    findings = list(check_templates_quickly(config))
    if errors := [finding for finding in findings if finding.status == "error"]:
        raise InputError(errors[0].message)
    for message in dict.fromkeys(finding.message for finding in findings if finding.is_problem):
        log.warning("warning: %s", printable(message))


def _examine(graders: Graders, taskset: TaskSet, seconds: float) -> list[Graded]:
    """Find the rewards of a sample of tasks. It goes on past `seconds` for as long as every task is refused."""
    examined, deadline, any_accepted = [], time.monotonic() + seconds, False
    for one in with_graders(graders, taskset.shuffled):
        examined.append(one)
        any_accepted = any_accepted or not one.refusal
        if any_accepted and time.monotonic() > deadline:
            break
    return examined


def _one_line(finding: Finding) -> str:
    example = f"Row {finding.row}: {(finding.example or '').rstrip('.')}"
    return f"{finding.subject}: {finding.message}. {example}. {finding.remedy}"
