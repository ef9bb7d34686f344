"""Turns what one part of a reward paid for made-up replies into findings."""

from collections.abc import Iterator, Sequence
from statistics import median

from rollstream.check.findings import Finding, Status, by_cause, quoted
from rollstream.check.rewards.scoring import MAX_CALL_SECONDS, ReplyScorer
from rollstream.check.rewards.trials import Scored, Trial
from rollstream.check.task_sets import TaskSet, is_plain, workflow_of
from rollstream.config import Config
from rollstream.episodes.grader import BUILT_IN, Grader, RewardPart
from rollstream.util.formatting import counted
from rollstream.wire import Task

_REQUIRE_AN_ANSWER = "The model would learn to say nothing. Make the reward, or the task's tests, require an answer."


class Analysis:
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
        self._takes_experience = part.plugin.takes("experience")
        self._scored = [trial for trial in trials if not trial.error]
        self._compared = [trial for trial in self._scored if trial.wrong]

    def findings(self) -> list[Finding]:
        if not self._trials:
            return [self._not_checked("the rewards are too slow to finish a task in time: try `rollstream debug`")]
        found = list(self._failures())
        if self._scored:
            found += self._judge_built_in() if self._built_in else [*self._judge_own(), *self._missing_references()]
            found += self._wants_a_copy()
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
            elif not self._built_in and self._may_need_episode(task):
                yield self._not_checked(f"it may need what only a real episode has, and failed without: {cause}")
            else:
                # A made-up experience has no real token ids, on which a user's function may depend.
                is_certain = is_plain(self._config, task) and (self._built_in or not self._takes_experience)
                message = f"it fails {self._on(count)}"
                finding = Finding("error" if is_certain else "warning", "reward_fails", self._subject, message)
                yield finding.at(task, example, self._remedy_for(cause), count)

    def _may_need_episode(self, task: Task) -> bool:
        """Return whether a run may give the part more than one reply to the task as it was read."""
        return not is_plain(self._config, task) or (
            self._takes_experience and workflow_of(self._config, task) != "chat"
        )

    def _remedy_for(self, cause: str) -> str:
        if self._built_in:
            return "See the example's cause."
        if "signal" in cause and self._part.config.where != "scorer":
            return "It runs in a thread, where signals do not work. Give it `where: scorer`."
        return "Mend it: a task dies when its reward fails. A reply that it cannot read should get a low reward."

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
            answered = any(trial.right for trial in self._scored)
            why = "all its tasks have one answer" if answered else "its tasks have no reference"
            return [self._judge_empty_reply(why)]
        apart, read = [trial for trial in self._compared if trial.tells_apart], self._scorer.fields_read
        # A reward for style, such as brevity, may rank two answers apart by chance.
        if not (apart and read) or ("reference" not in read and len(apart) < 0.8 * len(self._compared)):
            return [self._judge_indifferent()]
        full = median(trial.right.value for trial in apart if trial.right)
        low = median(trial.wrong.value for trial in apart if trial.wrong)
        paid = [trial for trial in self._compared if trial.right and trial.right.value > (full + low) / 2]
        unpaid = [trial for trial in self._compared if not trial.tells_apart and trial not in paid]
        empty, wrong = [t for t in paid if t.earns_as_much(t.empty)], [t for t in paid if not t.tells_apart]
        # Where a column picks the grader, as verl's `data_source` does, some references may be tests and no answers.
        found = [*self._unpaid(unpaid, "warning" if "data" in read else "error"), *self._paid(empty, wrong)]
        if hedged := [trial for trial in paid if trial.earns_as_much(trial.hedge)]:
            remedy = "Read one answer from a reply, such as its last, instead of searching it for the reference."
            message = "a list of guesses earns as much as the right answer"
            found.append(self._problem("warning", "pays_for_guesses", message, hedged, hedged[0].hedge, remedy))
        return found or [self._sound(f"{full + 0:g}")]

    def _judge_empty_reply(self, why: str) -> Finding:
        """Judge a user's function whose full reward is unknown, for the reason `why`, by the empty reply alone."""
        paid = [t for t in self._scored if t.empty and t.empty.value >= 1 and not self._may_need_episode(t.task)]
        if paid and (self._is_whole_reward or "data" in self._scorer.fields_read):
            message = "an empty reply earns 1 or more"
            return self._problem("warning", "pays_for_empty", message, paid, paid[0].empty, _REQUIRE_AN_ANSWER)
        return self._not_checked(why)

    def _missing_references(self) -> Iterator[Finding]:
        """Warn of tasks without a reference, if that is all that a user's function has to go by."""
        bare = [t for t in self._scored if t.task.reference is None and is_plain(self._config, t.task)]
        if bare and self._scorer.fields_read & {"reference", "data"} == {"reference"}:
            message = "it reads the task's reference, and there is none"
            remedy = "Give those rows an `answer`, or name its column in `columns.reference`."
            yield self._problem("warning", "missing_references", message, bare, bare[0].empty, remedy)

    def _wants_a_copy(self) -> Iterator[Finding]:
        copied = [trial for trial in self._compared if trial.reworded]
        if copied and all(t.reworded and t.wrong and t.reworded.value == t.wrong.value for t in copied):
            message = "the reference is a worked solution, and only a copy of all of it earns the reward"
            remedy = "Compare final answers, as `math` does, or name a column of bare answers in `columns.reference`."
            yield self._problem("error", "reference_unpaid", message, copied, copied[0].reworded, remedy)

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
            if self._takes_experience and self._may_need_episode(trials[0].task):
                return self._not_checked("it may need what only a real episode has, since no made-up reply earned it")
            message = "the reference, in any of the usual forms, earns no more than another task's answer"
            remedy = "If it wants a form of its own, try it with `rollstream debug`. If not, it can never be earned."
            return self._problem("warning", "reference_unpaid", message, trials, trials[0].right, remedy)
        constant = len({scored.value for t in trials for scored in (t.empty, t.right, t.wrong) if scored}) == 1
        if self._is_whole_reward and pays_empty and constant and not self._takes_experience:
            return next(self._paid(trials, []))
        if "data" in read:
            return self._judge_empty_reply("it grades by other columns, and no made-up reply stood out")
        return self._not_checked("it never reads the task's reference, so it seems to score something else")

    def _unpaid(self, trials: Sequence[Trial], status: Status = "error") -> Iterator[Finding]:
        if trials:
            message = "the reference, written as an answer, does not earn the full reward"
            remedy = "No reply may be able to. Correct those rows, or use a reward that can read them."
            yield self._problem(status, "reference_unpaid", message, trials, trials[0].right, remedy)

    def _paid(self, empty: Sequence[Trial], wrong: Sequence[Trial]) -> Iterator[Finding]:
        if empty:
            message = "an empty reply earns as much as a right one"
            yield self._problem("error", "pays_for_empty", message, empty, empty[0].empty, _REQUIRE_AN_ANSWER)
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
