"""Maps a row to a task: finds the prompt, reference and other columns, and applies the system prompt and template."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from pydantic import ValidationError

from rollstream.config.engine import SamplingConfig
from rollstream.config.section import explain
from rollstream.config.tasks import SourceConfig
from rollstream.errors import InputError
from rollstream.producers.sources.columns import ColumnPath, find_column, parse_cell, value_at
from rollstream.producers.sources.record import SourceRow
from rollstream.producers.sources.table import normalize_name
from rollstream.wire import Message, Task

DEFAULT_COLUMNS = {
    "prompt": ("messages", "prompt", "question", "problem"),
    "reference": ("reference", "answer", "reward_model.ground_truth", "ground_truth", "solution"),
    "id": ("id",),
    "n": (),
}
"""The column names that are tried for each role, in order, unless the task set's `columns` names one."""
_NAME_ROLES = ("workflow", "reward")
_MAP_ROLES = ("workflow_args", "reward_args", "sampling")
# Only `{column}` is filled in. LaTeX such as `\boxed{answer}` stays as it is, and `{{x}}` gives `{x}`.
_PLACEHOLDER = re.compile(r"(\\[a-zA-Z]{2,}\{[\w .]*\})|\{(\{[\w .]*\})\}|\{([^\W\d][\w .]*)\}")


class RowMapper:
    """Maps the rows of one source to tasks.

    A role is what a column is used for: a key of `DEFAULT_COLUMNS`, a per-row setting such as `reward` or `sampling`,
    or a `{placeholder}` of the template.
    """

    def __init__(self, source: SourceConfig) -> None:
        self._source = source
        self._configured: dict[str, Any] = source.columns.model_dump()
        self._candidates: dict[str, Sequence[str]] = {
            role: DEFAULT_COLUMNS[role] if name is None else [name] if name else []
            for role, name in self._configured.items()
        }
        self._placeholders = [match[3] for match in _PLACEHOLDER.finditer(source.template or "") if match[3]]
        if source.template is not None and not self._placeholders:
            raise InputError(f"the template of {source.name} names no column: write {{prompt}} where the prompt goes")
        self._candidates |= {f"{{{name}}}": [name] for name in self._placeholders}
        self._candidates |= {key: [key] for key in _NAME_ROLES + _MAP_ROLES}
        header_roles = self._candidates.keys() - {*_NAME_ROLES, *_MAP_ROLES}
        self.known = {normalize_name(name) for role in header_roles for name in self._candidates[role]}
        """The normalized names of the columns that are looked for, by which a table's header is recognized."""
        self.used: dict[str, str] = {}
        """The column that each role was first found in."""
        self._paths = lru_cache(maxsize=64)(self._find_paths)

    def _find_paths(self, keys: tuple[Any, ...]) -> dict[str, list[ColumnPath]]:
        """Return each role's candidate columns among a row's keys, best first. A role that has none is left out."""
        found = {role: [find_column(keys, name) for name in names] for role, names in self._candidates.items()}
        return {role: list(filter(None, paths)) for role, paths in found.items() if any(paths)}

    def task(self, record: SourceRow, number: int, row: int) -> Task:
        """Build the task for one row, or raise ValueError with the cause.

        `number` counts all earlier rows, and is the default id. `row` counts only those that became tasks.
        """
        columns, source = record.columns, self._source
        if isinstance(columns, str) and self._configured["prompt"] is None:
            columns = {"prompt": columns}
        if not isinstance(columns, Mapping):
            raise ValueError(f"a row is an object with named columns, not {record.json or repr(columns):.40}")
        paths, data = self._paths(tuple(columns)), dict(columns)
        found: dict[str, Any] = {}
        for role, candidates in paths.items():
            for path in candidates:
                if (value := value_at(columns, path)) is None:
                    continue
                # Numbers such as 2.50 and 1e3 must stay as they were written.
                if isinstance(value, float) and record.json and role not in _NAME_ROLES:
                    value = value_at(json.loads(record.json, parse_float=str, strict=False), path)
                # In other people's files, a `reward` is more often a score than the name of a grader.
                if role in _NAME_ROLES and (not isinstance(value, str) or re.fullmatch(r"[-+.\deE]+", value)):
                    continue
                found[role] = value
                self.used.setdefault(role, ".".join(path))
                break
            if role in DEFAULT_COLUMNS or role in _MAP_ROLES or (role in _NAME_ROLES and role in found):
                taken = path if role in found else candidates[0]
                if len(taken) == 1:
                    data.pop(taken[0], None)
        for role, name in self._configured.items():
            if name and role not in found and (role not in paths or len(paths[role][0]) > 1):
                raise ValueError(f"there is no column {name!r} for the {role}; {_listing(columns)}")

        messages, reference = self._messages(found, paths, columns), found.get("reference")
        answered = len(messages) > 1 and messages[-1]["role"] == "assistant"
        if answered and self._configured["reference"] is not False:
            # The reply is removed even if there is an answer column, since it would show the model the solution.
            *messages, reply = messages
            if reference is None and self._configured["reference"] is None:
                reference = reply.get("content")
        is_prompt = len(messages) == 1 and messages[0].keys() == {"role", "content"} and messages[0]["role"] == "user"
        return Task(
            id=_text(found.get("id", number)),
            prompt=messages[0]["content"] if is_prompt and isinstance(messages[0]["content"], str) else None,
            messages=messages,
            reference=None if reference is None else _text(reference),
            n=_parse_n(found["n"]) if "n" in found else source.n,
            data=data,
            workflow=found.get("workflow", source.workflow),
            reward=found.get("reward", source.reward),
            workflow_args=source.workflow_args | _map(found, "workflow_args"),
            reward_args=source.reward_args | _map(found, "reward_args"),
            sampling=source.sampling | _sampling(_map(found, "sampling")),
            taskset=source.name,
            row=row,
        )

    def _messages(self, found: dict[str, Any], paths: Mapping[str, Any], columns: Mapping[Any, Any]) -> list[Message]:
        """Return a row's messages, with the template applied to the last user message and the system prompt added."""
        source, prompt = self._source, found.get("prompt")
        optional = self._configured["prompt"] is False or (self._placeholders and "prompt" not in self._placeholders)
        if prompt is None and not optional:
            if "prompt" in paths:
                raise ValueError(f"the prompt ({'.'.join(paths['prompt'][0])}) is empty")
            names = ", ".join(DEFAULT_COLUMNS["prompt"])
            raise ValueError(f"no column is named one of {names}; {_listing(columns)}. Name it in `columns.prompt`")
        messages = [] if prompt is None else _conversation(prompt)
        if source.template is not None:
            last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=None)
            if last is None:
                messages.append({"role": "user", "content": ""})
            user_message = messages[-1 if last is None else last]

            def fill(match: re.Match[str]) -> str:
                if match[3] is None:
                    return match[1] or match[2]
                if match[3] == "prompt" and prompt is not None:
                    return _text(user_message["content"])
                if match[0] not in paths:
                    raise ValueError(f"the template names {match[0]}, but {_listing(columns)}")
                return _text(found.get(match[0], ""))

            user_message["content"] = _PLACEHOLDER.sub(fill, source.template)
        if source.system and not (messages and messages[0]["role"] == "system"):
            messages.insert(0, {"role": "system", "content": source.system})
        return messages


def _conversation(prompt: Any) -> list[Message]:
    """Return a prompt as validated messages. It may be text, a list of messages, or such a list written as text."""
    if isinstance(prompt, str):
        if not re.match(r"""\[\s*\{\s*["'](role|content)["']""", prompt):
            return [{"role": "user", "content": prompt}]
        if isinstance(prompt := parse_cell(prompt), str):
            raise ValueError("the prompt looks like a list of messages, but is not valid JSON")
    if not isinstance(prompt, list) or not prompt:
        raise ValueError(f"a prompt is text or a list of messages, not {prompt!r:.40}")
    for index, message in enumerate(prompt, 1):
        if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
            raise ValueError(f"message {index} has no `role`")
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise ValueError(f"message {index} has no `content`")
    # Parquet gives every message the keys of all the others, with nulls.
    return [{key: value for key, value in message.items() if value is not None} for message in prompt]


def _text(value: Any) -> str:
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _parse_n(value: Any) -> int:
    if not re.fullmatch(r"\d{1,18}(\.0*)?", str(value)):
        raise ValueError(f"n must be a whole number, not {value!r:.40}")
    return int(str(value).partition(".")[0])


def _map(found: Mapping[str, Any], role: str) -> dict[str, Any]:
    if role not in found:
        return {}
    if not isinstance(value := parse_cell(found[role]), Mapping):
        raise ValueError(f"`{role}` must be a map of names to values, not {value!r:.40}")
    return {key: item for key, item in value.items() if item is not None}


def _sampling(given: dict[str, Any]) -> dict[str, Any]:
    """Validate a row's sampling settings, and return only those that it sets."""
    try:
        return given and SamplingConfig.model_validate(given).model_dump(exclude_unset=True)
    except ValidationError as error:
        raise ValueError(explain(error, "sampling")) from None


def _listing(columns: Mapping[Any, Any]) -> str:
    return f"the columns are {', '.join(f'{key!r:.40}' for key in list(columns)[:20]) or 'none'}"
