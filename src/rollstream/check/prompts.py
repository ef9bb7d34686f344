"""Checks the prompts as the model will see them: the template's round trip, and their lengths against the limits."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from statistics import median_low

from msgspec.structs import replace

from rollstream.check.findings import Finding, by_cause, quoted
from rollstream.check.task_sets import TaskSet, bare_answers, is_plain, question_of, within, workflow_of
from rollstream.check.templates import NoTokenizerError, Schemas, configured_round_trips, renderer_of, round_trip
from rollstream.config import Config
from rollstream.errors import InputError, PermanentError
from rollstream.rendering.conversation import Conversation, checked
from rollstream.rendering.renderer import Renderer
from rollstream.rewards.references import text_of
from rollstream.wire import Task
from rollstream.wire.messages import images_in

_LONGEST = 100
"""How many of a set's longest prompts are measured first, so that a sample misses no prompt that is too long."""
_CHARACTERS_PER_IMAGE = 4000
"""The length of text that an image is taken for in choosing those."""
_MODEL_OPTIONS = ("revision", "trust_remote_code")
_MAX_MEASURED = 10_000
_ROUND_TRIP_SECONDS = 1.0
_MAX_SHOWN = 5
"""How many different results of round trips are reported."""
_ROWS_SEARCHED = 200
"""How many rows are searched for special tokens and for answers that are too long."""


@dataclass
class _Measured:
    task: Task
    length: int
    max_tokens: int


def check_prompts(config: Config, tasksets: Sequence[TaskSet], schemas: Schemas, seconds: float) -> Iterator[Finding]:
    """Yield the findings on each model's template and on each set's prompts. `schemas` are the config's tools."""
    for name, engine in config.engines.items():
        subject = "template" if engine is config.engine else f"template of {name!r}"
        try:
            renderer = renderer_of(config, engine)
        except InputError as error:
            is_elsewhere = isinstance(error, NoTokenizerError) and (config.ray != "local" or ":" in engine.kind)
            yield Finding("not_checked" if is_elsewhere else "error", "template", subject, str(error))
            continue
        if engine is not config.engine:
            yield replace(round_trip(renderer, [], {}, offered=False), subject=subject)
            continue
        checker = _PromptChecker(config, renderer, schemas)
        yield from checker.round_trips(tasksets)
        for taskset in tasksets:
            yield from checker.prompts(taskset, seconds / len(tasksets))


def _max_length(config: Config) -> int | None:
    """Return the most tokens in a sequence, as far as the config or the model's own config says."""
    engine = config.engine
    if engine.max_length or engine.kind == "sim":
        return engine.max_length
    # A model whose config transformers cannot read may still run on its engine, so its limit is just unknown.
    with suppress(Exception):
        from transformers import AutoConfig

        options = {"trust_remote_code": False} | {k: v for k, v in engine.args.items() if k in _MODEL_OPTIONS}
        return int(AutoConfig.from_pretrained(engine.model, **options).get_text_config().max_position_embeddings)
    return None


def _rough_length(task: Task) -> int:
    return sum(map(len, map(text_of, task.messages))) + _CHARACTERS_PER_IMAGE * len(images_in(task.messages))


class _PromptChecker:
    def __init__(self, config: Config, renderer: Renderer, schemas: Schemas) -> None:
        self._config, self._renderer, self._schemas = config, renderer, schemas
        self._limit = _max_length(config)
        self._broken: set[str] = set()
        """The errors that the round trips reported, which each prompt would only repeat."""

    def _tools(self, task: Task) -> Schemas:
        """Return the tools that a task's prompt offers."""
        if workflow_of(self._config, task) != "tools":
            return task.tools
        if isinstance(only := task.workflow_args.get("only"), list):
            return [schema for schema in self._schemas if schema["function"]["name"] in only]
        return task.tools or self._schemas

    def round_trips(self, tasksets: Sequence[TaskSet]) -> Iterator[Finding]:
        """Run the round trip with the config's tools, and with each other set of tools and variables in rows."""
        findings = list(configured_round_trips(self._config, self._renderer, self._schemas))
        cases: dict[str, Task] = {}
        for taskset in tasksets:
            for task in taskset.tasks:
                if task.tools or task.chat_template_kwargs != taskset.source.chat_template_kwargs:
                    cases.setdefault(repr((task.tools, task.chat_template_kwargs)), task)
        for task in within(_ROUND_TRIP_SECONDS, cases.values()):
            tools, kwargs = self._tools(task), task.chat_template_kwargs
            finding = round_trip(self._renderer, tools, kwargs, offered=is_plain(self._config, task))
            if finding.is_problem:
                names = [tool["function"]["name"] for tool in tools]
                remedy = "Mend that row's `tools` or `chat_template_kwargs`, or set `engine.chat_template`."
                finding = finding.at(task, f"it has the tools {names} and the template variables {kwargs}", remedy)
            findings.append(finding)
        self._broken = {finding.message for finding in findings if finding.status == "error"}
        distinct: dict[str, Finding] = {}
        for finding in sorted(findings, key=lambda finding: finding.status != "error"):
            distinct.setdefault(finding.message, finding)
        yield from islice(distinct.values(), _MAX_SHOWN)

    def prompts(self, taskset: TaskSet, seconds: float) -> Iterator[Finding]:
        longest = heapq.nlargest(_LONGEST, taskset.tasks, key=_rough_length)
        if any(images_in(task.messages) for task in longest):
            # Loading the processor would use up the time for the prompts. Each of them reports a failure.
            with suppress(InputError):
                _ = self._renderer.images.probe
        ordered = {id(task): task for task in (taskset.tasks[0], *longest, *taskset.shuffled[:_MAX_MEASURED])}
        measured: list[_Measured] = []
        refused: list[tuple[Task, str]] = []
        for task in within(seconds, (task for task in ordered.values() if task.messages)):
            try:
                text, length = self._render(task)
            except PermanentError as error:
                refused.append((task, str(error)))
                continue
            max_tokens = task.sampling.get("max_tokens", self._config.sampling.max_tokens)
            measured.append(_Measured(task, length, max_tokens))
            if len(measured) == 1:
                how = "the model sees" if is_plain(self._config, task) else "a workflow that sends it unchanged shows"
                message = f"{how} task {task.id!r} as these {length:,} tokens"
                message += ", with each image's placeholder expanded" * bool(images_in(task.messages))
                yield Finding("ok", "prompt", taskset.subject, message).at(task, text)
        examined = len(measured) + len(refused)
        for task, reason, count in by_cause(one for one in refused if one[1] not in self._broken):
            message = f"{taskset.some(count, examined)} cannot be rendered"
            remedy = "Mend those rows, or set `engine.chat_template`."
            if images_in(task.messages):
                remedy += " Images need a vision model. If the questions need none, set `columns.images: false`."
            yield self._certain_if_plain(task, "unrendered", taskset, message).at(task, reason, remedy, count)
        if measured:
            yield from self._lengths(taskset, measured, examined)
            yield from self._special_tokens(taskset)
            yield from self._long_answers(taskset, measured[-_ROWS_SEARCHED:])

    def _render(self, task: Task) -> tuple[str, int]:
        """Return a task's prompt, and its length with the tokens that its images expand to."""
        renderer, settings = self._renderer, (self._tools(task) or None, task.chat_template_kwargs)
        text = renderer.render(task.messages, *settings)
        if images_in(task.messages):
            return text, len(renderer.prompt(Conversation(checked(task.messages), *settings)).ids)
        return text, len(renderer.tokenizer.encode(text))

    def _certain_if_plain(self, task: Task, kind: str, taskset: TaskSet, message: str) -> Finding:
        """Return an error, or a warning if the task has a workflow that may never send its messages as they are."""
        return Finding("error" if is_plain(self._config, task) else "warning", kind, taskset.subject, message)

    def _lengths(self, taskset: TaskSet, measured: Sequence[_Measured], examined: int) -> Iterator[Finding]:
        lengths, limit = [one.length for one in measured], self._limit
        which = "" if examined == len(taskset.tasks) else f" in a sample of {examined:,} that has the longest"
        facts = f"prompts have {min(lengths):,} to {max(lengths):,} tokens{which}, median {median_low(lengths):,}"
        if limit is None:
            yield Finding("ok", "lengths", taskset.subject, facts)
            if self._config.engine.kind != "sim":
                why = "lengths against the model's limit, which is unknown: set `engine.max_length`"
                yield Finding("not_checked", "lengths", taskset.subject, why)
            return
        too_long = [one for one in measured if one.length >= limit]
        # A `max_tokens` of the whole limit asks for whatever room is left.
        cramped = [
            one for one in measured if one.length < limit < one.length + one.max_tokens and one.max_tokens < limit
        ]
        remedy = "Raise `engine.max_length` if the model allows it, or shorten or remove those rows."
        if too_long:
            worst = max(too_long, key=lambda one: one.length)
            message = f"{taskset.some(len(too_long), examined)} will die, since their prompts leave no room for a reply"
            example = f"its prompt has {worst.length:,} tokens, and prompt and reply may have {limit:,} together"
            finding = self._certain_if_plain(worst.task, "prompt_too_long", taskset, message)
            yield finding.at(worst.task, example, remedy, len(too_long))
        if cramped:
            worst = max(cramped, key=lambda one: one.length)
            message = f"{taskset.some(len(cramped), examined)} leave less room for a reply than `max_tokens`"
            example = f"its prompt has {worst.length:,} of {limit:,} tokens, and `max_tokens` is {worst.max_tokens:,}"
            yield Finding("warning", "little_room", taskset.subject, message).at(
                worst.task, example, remedy, len(cramped)
            )
        if not too_long and not cramped:
            yield Finding("ok", "lengths", taskset.subject, f"{facts}, and leave room for a reply within {limit:,}")

    def _special_tokens(self, taskset: TaskSet) -> Iterator[Finding]:
        """Warn of prompts that are already in a chat template, and so would be in it twice."""
        if self._renderer.template.is_raw:
            return
        tokens, tasks = self._renderer.tokenizer.special_tokens.values(), taskset.shuffled[:_ROWS_SEARCHED]
        texts = ((task, question_of(task)[:1000]) for task in tasks if is_plain(self._config, task))
        if found := [task for task, text in texts if any(token in text for token in tokens)]:
            message = f"{taskset.some(len(found), len(tasks))} have the model's special tokens in their text"
            remedy = "If they are already in the chat template, set `engine.chat_template: raw`."
            finding = Finding("warning", "special_tokens", taskset.subject, message)
            yield finding.at(found[0], quoted(question_of(found[0])), remedy, len(found))

    def _long_answers(self, taskset: TaskSet, measured: Sequence[_Measured]) -> Iterator[Finding]:
        """Warn if most answers do not fit in a reply even without any working."""
        long = [
            (one, length)
            for one in measured
            if is_plain(self._config, one.task) and (answers := bare_answers(one.task))
            if (length := len(self._renderer.tokenizer.encode(min(answers, key=len)))) > one.max_tokens
        ]
        if 2 * len(long) > len(measured):
            (one, length), message = long[0], f"{taskset.some(len(long), len(measured))} have an answer that cannot fit"
            example = f"its answer alone has {length:,} tokens, and `max_tokens` is {one.max_tokens:,}"
            finding = Finding("warning", "answer_too_long", taskset.subject, f"{message} in a reply")
            yield finding.at(one.task, example, "Raise `sampling.max_tokens`.", len(long))
