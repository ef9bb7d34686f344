"""Checks that each reward can grade its tasks, and that it pays for right answers and for nothing else."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from statistics import median

from rollstream.check.findings import Finding, Status, by_cause, quoted
from rollstream.check.refusals import refused_tasks, with_graders
from rollstream.check.replies import bare_answers
from rollstream.check.scoring import MAX_CALL_SECONDS, OutOfTimeError, ReplyScorer
from rollstream.check.task_sets import TaskSet, is_plain, within
from rollstream.check.trials import Scored, Trial, Trials
from rollstream.config import Config
from rollstream.episodes.grader import BUILT_IN, Grader, Graders, RewardPart
from rollstream.util.formatting import counted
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
                findings.append(Finding("not_checked", "reward", subject, f"{why}; its arguments are valid"))
                continue
            scorer = ReplyScorer(config, part)
            for taskset, tasks in own_work:
                # A slow part may overrun its share, but leaves the others theirs.
                waiting -= 1
                scorer.deadline = end - waiting * share
                trials = await _run_trials(Trials(part, scorer, tasks), tasks, part, share)
                findings += _Analysis(config, grader, part, scorer, taskset, trials, subject).findings()
    return findings


def _no_reward(config: Config, tasksets: Sequence[TaskSet]) -> Finding:
    plain = any(is_plain(config, taskset.tasks[0]) for taskset in tasksets)
    if plain and (config.training or config.eval):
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


class _Analysis:
    """Turns the trials of one part on one task set into findings.

    A built-in's full reward is 1. Of a user's function neither that nor the form that it wants is known, so it is
    judged by how it ranks replies, and only a ranking that no wanted form explains is an error.
    """

    def __init__(
        self,
        config: Config,
        grader: Grader,
        part: RewardPart,
        scorer: ReplyScorer,
        taskset: TaskSet,
        trials: Sequence[Trial],
        subject: str,
    ) -> None:
        self._config, self._part, self._scorer, self._taskset, self._subject = config, part, scorer, taskset, subject
        self._trials, self._is_whole_reward = trials, len(grader.parts) == 1
        self._built_in = part.config.use in BUILT_IN
        self._scored = [trial for trial in trials if not trial.error]
        self._compared = [trial for trial in self._scored if trial.wrong]

    def findings(self) -> list[Finding]:
        if not self._trials:
            return [self._not_checked("the rewards are too slow to finish a task in time: try `rollstream debug`")]
        found = list(self._failures())
        if self._scored:
            found += self._judge_built_in() if self._built_in else self._judge_own()
        return [finding for finding in found if finding.is_problem] or found

    def _failures(self) -> Iterator[Finding]:
        errors = {id(trial.task): trial.error for trial in self._trials if trial.error}
        for task, cause, count in by_cause((trial.task, str(trial.error)) for trial in self._trials if trial.error):
            error = errors[id(task)]
            example = f"on the reply {quoted(error.reply)}: {cause}"
            if error.timed_out and self._scorer.timeout_was_cut:
                message = f"a call took more than {MAX_CALL_SECONDS:g} s, after which it was checked no further"
                remedy = "If it hangs, mend that. If it is only slow, run it with `where: scorer`."
                yield Finding("warning", "reward_slow", self._subject, message).at(task, example, remedy)
            elif not self._built_in and (not is_plain(self._config, task) or self._part.plugin.takes("experience")):
                yield self._not_checked(f"it may need what only a real episode has, and failed without: {cause}")
            else:
                remedy = "A task dies when its reward fails. Give a reply that cannot be read a low reward instead."
                status: Status = "error" if is_plain(self._config, task) else "warning"
                finding = Finding(status, "reward_fails", self._subject, f"it fails {self._on(count)}")
                yield finding.at(task, example, remedy if not self._built_in else "See the example's cause.", count)

    def _judge_built_in(self) -> list[Finding]:
        def earning(reply: str, full: bool) -> list[Trial]:
            return [t for t in self._scored if (s := getattr(t, reply)) and (s.value >= 1) == full]

        found = [*self._unpaid(earning("right", False)), *self._paid(earning("empty", True), earning("wrong", True))]
        if self._compared or found:
            return found or [self._sound("1")]
        empty = Finding("ok", "reward", self._subject, f"an empty reply does not earn it, {self._on_all(self._scored)}")
        return [empty, self._not_checked("a right and a wrong answer, since the tasks have no solutions that differ")]

    def _judge_own(self) -> list[Finding]:
        if not self._compared:
            answered = any(bare_answers(trial.task) for trial in self._scored)
            return [self._not_checked("all its tasks have one answer" if answered else "its tasks have no reference")]
        apart = [trial for trial in self._compared if trial.tells_apart]
        # A reward for style, such as brevity, may rank two answers apart by chance.
        if not apart or ("reference" not in self._scorer.fields_read and len(apart) < 0.8 * len(self._compared)):
            return [self._judge_indifferent()]
        full = median(trial.right.value for trial in apart if trial.right)
        low = median(trial.wrong.value for trial in apart if trial.wrong)
        paid = [trial for trial in self._compared if trial.right and trial.right.value > (full + low) / 2]
        unpaid = [trial for trial in self._compared if not trial.tells_apart and trial not in paid]
        empty, wrong = [t for t in paid if t.earns_as_much(t.empty)], [t for t in paid if not t.tells_apart]
        found = [*self._unpaid(unpaid), *self._paid(empty, wrong)]
        if hedged := [trial for trial in paid if trial.earns_as_much(trial.hedge)]:
            remedy = "Read one answer from a reply, such as its last, instead of searching it for the reference."
            message = "a list of guesses earns as much as the right answer"
            found.append(self._problem("warning", "pays_for_guesses", message, hedged, hedged[0].hedge, remedy))
        return found or [self._sound(f"{full:g}")]

    def _judge_indifferent(self) -> Finding:
        """Judge a user's function that does not prefer the right answer to another task's."""
        trials, read = self._compared, self._scorer.fields_read
        pays_empty = all(t.empty and t.empty.value > 0 and t.earns_as_much(t.empty) for t in trials)
        if "reference" in read:
            if pays_empty or all(trial.wrong and trial.wrong.value >= 1 for trial in trials):
                return next(self._paid(trials if pays_empty else [], trials))
            if "data" in read:
                return self._not_checked(
                    "it reads other columns too, so the reference may not be a reply that it wants"
                )
            if self._part.plugin.takes("experience"):
                return self._not_checked("it may need what only a real episode has, since no made-up reply earned it")
            message = "the reference, in any of the usual forms, earns no more than another task's answer"
            remedy = "If it wants a form of its own, try it with `rollstream debug`. If not, it can never be earned."
            return self._problem("warning", "reference_unpaid", message, trials, trials[0].right, remedy)
        constant = len({scored.value for t in trials for scored in (t.empty, t.right, t.wrong) if scored}) == 1
        if self._is_whole_reward and pays_empty and constant and not self._part.plugin.takes("experience"):
            return next(self._paid(trials, []))
        return self._not_checked("it never reads the task's reference, so it seems to score something else")

    def _unpaid(self, trials: Sequence[Trial]) -> Iterator[Finding]:
        if trials:
            message = "the reference, written as an answer, does not earn the full reward"
            remedy = "No reply may be able to. Correct those rows, or use a reward that can read them."
            yield self._problem("error", "reference_unpaid", message, trials, trials[0].right, remedy)

    def _paid(self, empty: Sequence[Trial], wrong: Sequence[Trial]) -> Iterator[Finding]:
        if empty:
            remedy = "The model would learn to say nothing. Make the reward, or the task's tests, require an answer."
            message = "an empty reply earns as much as a right one"
            yield self._problem("error", "pays_for_empty", message, empty, empty[0].empty, remedy)
        if wrong:
            remedy = "The model would learn to guess. Make the reward's comparison, or the task's tests, stricter."
            message = "another task's answer earns as much as the right one"
            yield self._problem("error", "pays_for_wrong", message, wrong, wrong[0].wrong, remedy)

    def _problem(
        self, status: Status, kind: str, message: str, trials: Sequence[Trial], shown: Scored | None, remedy: str
    ) -> Finding:
        assert shown is not None
        task = trials[0].task
        example = f"the reply {quoted(shown.reply)} earns {shown.value:g}"
        example += "" if task.reference is None else f", and the reference is {quoted(task.reference, 60)}"
        finding = Finding(status, kind, self._subject, f"{message}, {self._on(len(trials))}")
        return finding.at(task, example, remedy, len(trials))

    def _sound(self, full: str) -> Finding:
        message = f"the reference earns {full}, and an empty reply and another task's answer earn less"
        return Finding("ok", "reward", self._subject, f"{message}, {self._on_all(self._compared)}")

    def _not_checked(self, why: str) -> Finding:
        return Finding("not_checked", "reward", self._subject, f"on {self._taskset.subject}: {why}")

    def _on(self, count: int) -> str:
        return f"on {self._taskset.some(count, len(self._trials))} of {self._taskset.source.name!r}"

    def _on_all(self, trials: Sequence[Trial]) -> str:
        return f"on {counted(len(trials), 'task')} of {self._taskset.source.name!r}"
