"""What each built-in reward requires of its arguments and its task, and the reply that earns its full reward.

These run before anything is generated, also on runners, so nothing here imports sympy or starts a process.
"""

import re

from pydantic import Field, field_validator

from rollstream.config import Config
from rollstream.config.tasks import GYM, GYM_COLUMN
from rollstream.episodes.grader import Rules
from rollstream.errors import PermanentError
from rollstream.rewards.judging import PROMPT
from rollstream.rewards.numbers import read_reference
from rollstream.rewards.programs.suite import solution_of, suite_of
from rollstream.rewards.references import (
    accepted_answers,
    accepted_expressions,
    accepted_texts,
    expected_numbers,
    is_delimited,
    reference_of,
)
from rollstream.util.loading import suggest
from rollstream.wire import Task


class _ReferenceRules(Rules):
    def check_task(self, task: Task) -> None:
        reference_of(task)


class _ExactRules(_ReferenceRules):
    ignore_case: bool = False

    def reference_reply(self, task: Task) -> str | None:
        return accepted_texts(task)[0]


class _SymbolicRules(_ReferenceRules):
    def reference_reply(self, task: Task) -> str | None:
        answer = accepted_expressions(task)[0]
        return answer if "####" in answer or is_delimited(answer) else f"\\boxed{{{answer}}}"


class _MathRules(Rules):
    tolerance: float = Field(0, ge=0)

    def check_task(self, task: Task) -> None:
        expected_numbers(task)

    def reference_reply(self, task: Task) -> str | None:
        answers = accepted_answers(reference_of(task))
        return next((f"\\boxed{{{answer}}}" for answer in answers if read_reference(answer)), answers[0])


class _FormatRules(Rules):
    pattern: str | None = None

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"is not a regular expression: {error}") from None
        return pattern


class _LengthRules(Rules):
    limit: int | None = Field(None, ge=1)
    free: int | None = Field(None, ge=0)

    def check_settings(self, config: Config, max_tokens: int | None) -> None:
        limit = self.limit or max_tokens
        if self.free is not None and limit is not None and self.free >= limit:
            raise ValueError(f"free ({self.free}) must be under {'limit' if self.limit else 'max_tokens'} ({limit})")


class _CodeRules(Rules):
    field: str = Field("tests", min_length=1)
    partial: bool = False
    seconds: float = Field(5, gt=0, le=86400)
    megabytes: int = Field(1024, ge=16)

    def check_task(self, task: Task) -> None:
        suite_of(task, self.field)

    def reference_reply(self, task: Task) -> str | None:
        return solution_of(task)


class _JudgeRules(Rules):
    model: str = "judge"
    prompt: str = PROMPT
    scale: float = Field(10, gt=0)
    max_tokens: int = Field(512, ge=1)
    temperature: float = Field(0, ge=0)
    images: bool = True

    def check_settings(self, config: Config, max_tokens: int | None) -> None:
        if not config.models:
            raise ValueError("it needs an auxiliary model, and the config lists none under `models`")
        if self.model not in config.engines:
            raise ValueError(f"the config lists no model {self.model!r}: {suggest(self.model, config.models)}")
        if "{response}" not in self.prompt:
            raise ValueError("its prompt has no {response}")


class _ReasoningGymRules(Rules):
    tag: str | None = Field("answer", pattern=r"^\w+$")

    def check_task(self, task: Task) -> None:
        if GYM_COLUMN not in task.data:
            raise PermanentError(f"task {task.id!r} is not from a task set whose path is {GYM}NAME")

    def reference_reply(self, task: Task) -> str | None:
        if task.reference is None:
            return None
        return f"<{self.tag}>{task.reference}</{self.tag}>" if self.tag else str(task.reference)


RULES: dict[str, type[Rules]] = {
    "math": _MathRules,
    "exact": _ExactRules,
    "format": _FormatRules,
    "length": _LengthRules,
    "symbolic": _SymbolicRules,
    "code": _CodeRules,
    "judge": _JudgeRules,
    "reasoning_gym": _ReasoningGymRules,
}
