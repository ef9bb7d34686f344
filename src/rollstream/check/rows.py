"""Checks what task sets hold, with no tokenizer: duplicates, empty prompts, and columns that were left out."""

import re
from collections.abc import Iterator, Sequence

from rollstream.check.findings import Finding, quoted
from rollstream.check.task_sets import TaskSet, bare_answers, identity_of, is_plain, question_of
from rollstream.config import Config
from rollstream.producers.sources.columns import column_of, parse_cell
from rollstream.rewards.references import text_of
from rollstream.util.formatting import counted
from rollstream.wire import Task
from rollstream.wire.messages import labelled_text

_PART_OF_QUESTION = re.compile(
    r"(?i)body|contexts?|passages?|paragraphs?|article|story|documents?|table|premise|hypothesis|sentence[ _]?\d?"
    r"|instructions?|input|question|problem|query|starter[ _]?code|system([ _]?prompt)?"
    r"|options|choices|candidates|endings|(option|choice)[ _]?[a-j\d]"
)
"""The names under which data sets keep text that the model needs in order to answer."""
_ROWS_SEARCHED = 200
"""How many rows are searched for unused columns."""


def check_rows(config: Config, taskset: TaskSet) -> Iterator[Finding]:
    """Yield the findings on one set's rows."""
    subject, count = taskset.subject, len(taskset.tasks)
    read = counted(count, "task") if taskset.whole else f"the first {count:,} tasks"
    columns = ", ".join(f"{role} from {column!r}" for role, column in taskset.used.items())
    yield Finding("ok", "read", subject, f"read {read} of {taskset.source.path}{columns and ', with '}{columns}")
    if taskset.skipped:
        remedy = "Mend them. `rollstream tasks CONFIG` names the first ten, with their lines."
        message = f"{counted(taskset.skipped, 'bad row')} will be skipped"
        yield Finding("warning", "skipped_rows", subject, message, taskset.skipped, remedy=remedy)
    yield from _duplicates(config, taskset)
    yield from _empty_prompts(config, taskset)
    yield from _reference_in_template(taskset)
    yield from _references_outside_options(taskset)
    yield from unused_columns(config, taskset)
    yield from _groups_without_advantage(config, taskset)


def _duplicates(config: Config, taskset: TaskSet) -> Iterator[Finding]:
    firsts: dict[tuple[str, str], Task] = {}
    repeats: list[tuple[Task, Task]] = []
    for task in taskset.tasks:
        system = "".join(labelled_text(m.get("content")) for m in task.messages if m["role"] == "system")
        if (first := firsts.setdefault((system, identity_of(config, task)), task)) is not task:
            repeats.append((first, task))
    if not repeats:
        yield Finding("ok", "duplicates", taskset.subject, "no prompt is repeated")
    if same := [(first, task) for first, task in repeats if first.reference == task.reference]:
        first, task = same[0]
        message = f"{taskset.some(len(same))} repeat the prompt of an earlier one"
        example = f"{quoted(question_of(task))} is also row {first.row}"
        remedy = "Remove them, unless they are meant to weigh more. For more samples of each prompt, raise `n`."
        yield Finding("warning", "duplicates", taskset.subject, message).at(task, example, remedy, len(same))
    if conflicts := [(first, task) for first, task in repeats if first.reference != task.reference]:
        first, task = conflicts[0]
        message = f"{taskset.some(len(conflicts))} have the prompt of an earlier one, but another reference"
        example = (
            f"{quoted(question_of(task))} has the reference {quoted(task.reference, 40)}, "
            f"and in row {first.row} {quoted(first.reference, 40)}"
        )
        remedy = "Correct the wrong reference, or list all accepted answers in one row."
        if differing := [name for name, value in task.data.items() if repr(first.data.get(name)) != repr(value)]:
            remedy += f" If the column {differing[0]!r} belongs to the question, {_template_with(differing[:1])}"
        finding = Finding("warning", "conflicting_references", taskset.subject, message)
        yield finding.at(task, example, remedy, len(conflicts))


def _empty_prompts(config: Config, taskset: TaskSet) -> Iterator[Finding]:
    if empty := [task for task in taskset.tasks if is_plain(config, task) and not question_of(task).strip()]:
        finding = Finding("warning", "empty_prompts", taskset.subject, f"{taskset.some(len(empty))} ask nothing")
        remedy = "Remove them, or name the right column in `columns.prompt`."
        yield finding.at(empty[0], f"its prompt is {quoted(question_of(empty[0]))}", remedy, len(empty))


def _reference_in_template(taskset: TaskSet) -> Iterator[Finding]:
    task, column = taskset.tasks[0], taskset.used.get("reference")
    for role, name in taskset.used.items():
        if role.startswith("{") and name == column:
            message = f"the template's {role} shows the model the reference"
            remedy = f"Take {role} out of `template`, or write {{{role}}} for the braces themselves."
            finding = Finding("warning", "reference_in_prompt", taskset.subject, message)
            yield finding.at(task, quoted(question_of(task)), remedy)


def _references_outside_options(taskset: TaskSet) -> Iterator[Finding]:
    """Warn of multiple-choice tasks whose reference is nowhere in the prompt, so that no option is right."""
    if not (column := taskset.used.get("options") or taskset.used.get("option A")):
        return
    if strays := [task for task in taskset.tasks if _is_no_option(task) and parse_cell(column_of(task.data, column))]:
        message = f"{taskset.some(len(strays))} have a reference that is none of their options"
        example = f"the reference is {quoted(strays[0].reference, 40)}, and the prompt {quoted(question_of(strays[0]))}"
        finding = Finding("warning", "reference_not_an_option", taskset.subject, message)
        yield finding.at(strays[0], example, "Write the reference as an option's label or its text.", len(strays))


def _is_no_option(task: Task) -> bool:
    answers, question = bare_answers(task), question_of(task)
    return bool(answers) and not any(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", question) for answer in answers)


def unused_columns(config: Config, taskset: TaskSet) -> Iterator[Finding]:
    """Warn of columns that are named like a part of the question, and whose text the model is not shown."""
    tasks = [task for task in taskset.tasks[:_ROWS_SEARCHED] if is_plain(config, task)]
    used = {column.partition(".")[0] for column in taskset.used.values()}
    unused: dict[str, Task] = {}
    for task in tasks:
        shown = " ".join(" ".join(map(text_of, task.messages)).split())
        for name, value in task.data.items():
            if name not in used and _PART_OF_QUESTION.fullmatch(str(name)) and not _is_shown(value, shown):
                unused.setdefault(name, task)
    if unused:
        name, task = next(iter(unused.items()))
        message = f"the model is not shown what looks like a part of the question: {', '.join(map(repr, unused))}"
        remedy = f"If the model needs it, {_template_with(list(unused))}"
        finding = Finding("warning", "unused_columns", taskset.subject, message)
        yield finding.at(task, f"{name!r} holds {quoted(task.data[name])}", remedy)
    elif tasks:
        yield Finding("ok", "unused_columns", taskset.subject, "no unused column looks like a part of the question")
    else:
        yield Finding("not_checked", "unused_columns", taskset.subject, "unused columns: the workflow may use any")


def _is_shown(value: object, prompt: str) -> bool:
    """Return whether all the text in a cell is in the prompt."""
    if isinstance(value, list | dict):
        return all(_is_shown(item, prompt) for item in (value.values() if isinstance(value, dict) else value))
    return value is None or " ".join(str(value).split()) in prompt


def _template_with(columns: Sequence[str]) -> str:
    placeholders = "\\n\\n".join(f"{{{name}}}" for name in (*columns, "prompt"))
    return f'give the set a template such as "{placeholders}".'


def _groups_without_advantage(config: Config, taskset: TaskSet) -> Iterator[Finding]:
    """Warn if a trainer's groups have no different samples for the estimator to compare."""
    estimator = config.pipeline.advantage
    if not (config.training and taskset.kind == "train" and estimator and ":" not in estimator.use):
        return
    if not all(is_plain(config, task) for task in taskset.tasks):
        return
    if all(task.n == 1 for task in taskset.tasks):
        cause, effect = "n is 1", "each advantage is just its reward"
        remedy = "Raise the set's `n`, or set `pipeline.advantage: null` if the trainer has a critic."
    elif all(task.sampling.get("temperature", config.sampling.temperature) == 0 for task in taskset.tasks):
        cause, effect, remedy = "the temperature is 0", "every advantage is 0", "Raise `sampling.temperature`."
    else:
        return
    message = f"{cause}, so `{estimator.use}` has no different samples to compare, and {effect}"
    yield Finding("warning", "no_advantage", taskset.subject, message, remedy=remedy)
