"""Turns a row into a task: which column is what, the system prompt and the template."""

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
from rollstream.producers.sources.columns import Place, locate, parsed, reach
from rollstream.producers.sources.record import SourceRow
from rollstream.producers.sources.table import plain
from rollstream.wire import Message, Task

USUAL = {
    "prompt": ("messages", "prompt", "question", "problem"),
    "reference": ("reference", "answer", "reward_model.ground_truth", "ground_truth", "solution"),
    "id": ("id",),
    "n": (),
}
_NAMES = ("workflow", "reward")
_MAPS = ("workflow_args", "reward_args", "sampling")
# Only `{column}` is filled in. LaTeX such as `\boxed{answer}` stays as it is, and `{{x}}` gives `{x}`.
_FIELD = re.compile(r"(\\[a-zA-Z]{2,}\{[\w .]*\})|\{(\{[\w .]*\})\}|\{([^\W\d][\w .]*)\}")


class RowMapper:
    def __init__(self, source: SourceConfig) -> None:
        self._source = source
        self._given: dict[str, Any] = source.columns.model_dump()
        self._wanted: dict[str, Sequence[str]] = {
            role: USUAL[role] if name is None else [name] if name else [] for role, name in self._given.items()
        }
        self._fields = [match[3] for match in _FIELD.finditer(source.template or "") if match[3]]
        if source.template is not None and not self._fields:
            raise InputError(f"the template of {source.name} names no column: write {{prompt}} where the prompt goes")
        self._wanted |= {f"{{{field}}}": [field] for field in self._fields} | {key: [key] for key in _NAMES + _MAPS}
        self.known = {plain(name) for role in self._wanted.keys() - {*_NAMES, *_MAPS} for name in self._wanted[role]}
        """The columns that are looked for."""
        self.used: dict[str, str] = {}
        """The column that each role was first found in."""
        self._places = lru_cache(maxsize=64)(self._find)

    def _find(self, keys: tuple[Any, ...]) -> dict[str, list[Place]]:
        found = {role: [locate(keys, name) for name in names] for role, names in self._wanted.items()}
        return {role: list(filter(None, places)) for role, places in found.items() if any(places)}

    def task(self, record: SourceRow, number: int, row: int) -> Task:
        """`number` counts records, and `row` those that became tasks. Raises ValueError with the cause."""
        columns, source = record.columns, self._source
        if isinstance(columns, str) and self._given["prompt"] is None:
            columns = {"prompt": columns}
        if not isinstance(columns, Mapping):
            raise ValueError(f"a row is an object with named columns, not {record.json or repr(columns):.40}")
        places, data = self._places(tuple(columns)), dict(columns)
        found: dict[str, Any] = {}
        for role, candidates in places.items():
            for place in candidates:
                if (value := reach(columns, place)) is None:
                    continue
                if isinstance(value, float) and record.json and role not in _NAMES:  # 2.50 and 1e3 stay as written.
                    value = reach(json.loads(record.json, parse_float=str, strict=False), place)
                # In other people's files, a `reward` is more often a score than the name of a grader.
                if role in _NAMES and (not isinstance(value, str) or re.fullmatch(r"[-+.\deE]+", value)):
                    continue
                found[role] = value
                self.used.setdefault(role, ".".join(place))
                break
            if role in USUAL or role in _MAPS or (role in _NAMES and role in found):
                taken = place if role in found else candidates[0]
                if len(taken) == 1:
                    data.pop(taken[0], None)
        for role, name in self._given.items():
            if name and role not in found and (role not in places or len(places[role][0]) > 1):
                raise ValueError(f"there is no column {name!r} for the {role}; {_listing(columns)}")

        messages, reference = self._messages(found, places, columns), found.get("reference")
        answered = len(messages) > 1 and messages[-1]["role"] == "assistant"
        if answered and self._given["reference"] is not False:
            # Even beside an answer column: left in the prompt, it would show the model the solution.
            *messages, reply = messages
            if reference is None and self._given["reference"] is None:
                reference = reply.get("content")
        lone = len(messages) == 1 and messages[0].keys() == {"role", "content"} and messages[0]["role"] == "user"
        return Task(
            id=_text(found.get("id", number)),
            prompt=messages[0]["content"] if lone and isinstance(messages[0]["content"], str) else None,
            messages=messages,
            reference=None if reference is None else _text(reference),
            n=_count(found["n"]) if "n" in found else source.n,
            data=data,
            workflow=found.get("workflow", source.workflow),
            reward=found.get("reward", source.reward),
            workflow_args=source.workflow_args | _map(found, "workflow_args"),
            reward_args=source.reward_args | _map(found, "reward_args"),
            sampling=source.sampling | _sampling(_map(found, "sampling")),
            taskset=source.name,
            row=row,
        )

    def _messages(self, found: dict[str, Any], places: Mapping[str, Any], columns: Mapping[Any, Any]) -> list[Message]:
        source, prompt = self._source, found.get("prompt")
        optional = self._given["prompt"] is False or (self._fields and "prompt" not in self._fields)
        if prompt is None and not optional:
            if "prompt" in places:
                raise ValueError(f"the prompt ({'.'.join(places['prompt'][0])}) is empty")
            names = ", ".join(USUAL["prompt"])
            raise ValueError(f"no column is named one of {names}; {_listing(columns)}. Name it in `columns.prompt`")
        messages = [] if prompt is None else _conversation(prompt)
        if source.template is not None:
            last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=None)
            if last is None:
                messages.append({"role": "user", "content": ""})
            asked = messages[-1 if last is None else last]

            def fill(match: re.Match[str]) -> str:
                if match[3] is None:
                    return match[1] or match[2]
                if match[3] == "prompt" and prompt is not None:
                    return _text(asked["content"])
                if match[0] not in places:
                    raise ValueError(f"the template names {match[0]}, but {_listing(columns)}")
                return _text(found.get(match[0], ""))

            asked["content"] = _FIELD.sub(fill, source.template)
        if source.system and not (messages and messages[0]["role"] == "system"):
            messages.insert(0, {"role": "system", "content": source.system})
        return messages


def _conversation(prompt: Any) -> list[Message]:
    if isinstance(prompt, str):
        if not re.match(r"""\[\s*\{\s*["'](role|content)["']""", prompt):
            return [{"role": "user", "content": prompt}]
        if isinstance(prompt := parsed(prompt), str):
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


def _count(value: Any) -> int:
    if not re.fullmatch(r"\d{1,18}(\.0*)?", str(value)):
        raise ValueError(f"n must be a whole number, not {value!r:.40}")
    return int(str(value).partition(".")[0])


def _map(found: Mapping[str, Any], role: str) -> dict[str, Any]:
    if role not in found:
        return {}
    if not isinstance(value := parsed(found[role]), Mapping):
        raise ValueError(f"`{role}` must be a map of names to values, not {value!r:.40}")
    return {key: item for key, item in value.items() if item is not None}


def _sampling(given: dict[str, Any]) -> dict[str, Any]:
    try:
        return given and SamplingConfig.model_validate(given).model_dump(exclude_unset=True)
    except ValidationError as error:
        raise ValueError(explain(error, "sampling")) from None


def _listing(columns: Mapping[Any, Any]) -> str:
    return f"the columns are {', '.join(f'{key!r:.40}' for key in list(columns)[:20]) or 'none'}"
