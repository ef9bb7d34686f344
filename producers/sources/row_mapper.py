"""Maps a row to a task: finds the prompt, reference and other columns, and applies the system prompt and template."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollstream.config.engine import SamplingConfig
from rollstream.config.section import explain
from rollstream.config.tasks import SourceConfig
from rollstream.errors import InputError
from rollstream.producers.sources.columns import (
    Cell,
    ColumnPath,
    as_text,
    find_column,
    parse_cell,
    parse_list,
    value_at,
)
from rollstream.producers.sources.layouts import conversations
from rollstream.producers.sources.layouts.images import RowImages, image_columns, refuse_images
from rollstream.producers.sources.layouts.known import ACCEPTED, LAYOUTS, PARTS, PROMPT, REFERENCE, RowLayout
from rollstream.producers.sources.layouts.parts import PromptParts
from rollstream.producers.sources.layouts.tools import parse_tools
from rollstream.producers.sources.layouts.unshown_media import refuse_unshown_media
from rollstream.producers.sources.record import SourceRow
from rollstream.producers.sources.table import normalize_name
from rollstream.util import formats
from rollstream.wire import Message, Task

DEFAULT_COLUMNS = {"prompt": PROMPT, "reference": REFERENCE, "id": ("id",), "n": ()}
"""The column names that every reading tries for each role, in order, unless the task set's `columns` names one."""
_SINCE_2 = {"tools": ("tools",), "images": ("images", "image"), "chat_template_kwargs": ("chat_template_kwargs",)}
"""The roles that reading 2 adds, besides those of the layouts. Their columns stay in `task.data`."""
_NAME_ROLES = ("workflow", "reward")
_MAP_ROLES = ("workflow_args", "reward_args", "sampling")
_SAMPLING_IN_1 = {"max_tokens", "temperature", "top_p", "top_k", "ignore_eos"}
# Only `{column}` is filled in. LaTeX such as `\boxed{answer}` stays as it is, and `{{x}}` gives `{x}`.
_PLACEHOLDER = re.compile(r"(\\[a-zA-Z]{2,}\{[\w .]*\})|\{(\{[\w .]*\})\}|\{([^\W\d][\w .]*)\}")

_Paths = dict[str, list[ColumnPath]]
"""Each role's candidate columns among a row's keys, best first. A role that has none is left out."""


class RowMapper:
    """Maps the rows of one source to tasks.

    A role is what a column is used for: a key of `columns`, a part of a layout such as `options`, a per-row setting
    such as `reward` or `sampling`, or a `{placeholder}` of the template.

    Stored runs hold digests of their tasks, so what a `reading` makes of a row must never change. Reading 1 is that of
    release 0.1, which has no layouts and strips every cell of a table. Reading 2 refuses every row with an image.
    """

    def __init__(self, source: SourceConfig, reading: int = formats.TASK_READING.version) -> None:
        self._source, self._is_first_reading = source, reading == 1
        self._placeholders = [match[3] for match in _PLACEHOLDER.finditer(source.template or "") if match[3]]
        if source.template is not None and not self._placeholders:
            raise InputError(f"the template of {source.name} names no column: write {{prompt}} where the prompt goes")
        if self._is_first_reading and source.columns.tools:
            raise InputError(f"task set {source.name} is read as in release 0.1: `columns.tools` needs `reading: 3`")
        self._reads_images = reading >= 3
        if source.columns.images and not self._reads_images:
            raise InputError(
                f"task set {source.name} is read as when its run began: `columns.images` needs `reading: 3`"
            )
        self._shows_prompt = source.template is None or "prompt" in self._placeholders
        defaults = DEFAULT_COLUMNS | ({} if self._is_first_reading else _SINCE_2)
        self._configured: dict[str, Any] = source.columns.model_dump(include=set(defaults))
        self._candidates: dict[str, Sequence[str]] = {
            role: usual if (name := self._configured.get(role)) is None else [name] if name else []
            for role, usual in defaults.items()
        }
        self._candidates |= {f"{{{name}}}": [name] for name in self._placeholders}
        # A user who names the prompt's column, or leaves it out of the template, has laid the prompt out.
        has_layouts = not self._is_first_reading and self._configured["prompt"] is None and self._shows_prompt
        self._layouts = LAYOUTS if has_layouts else ()
        self._parts = PromptParts()
        header = [name for role, names in self._candidates.items() if role not in _SINCE_2 for name in names]
        # A name such as `text` is left out, since it is as likely a value in a row.
        header += [(layout.tests or layout.prompt)[0] for layout in self._layouts]
        self.known = set(map(normalize_name, header))
        """The normalized names of the columns that are looked for, by which a table's header is recognized."""
        self._candidates |= {key: [key] for key in _NAME_ROLES + _MAP_ROLES}
        self.used: dict[str, str] = {}
        """The column that each role was first found in. A column that only stays in `task.data` is not among them."""
        self._paths = lru_cache(maxsize=64)(self._find_paths)

    def _find_paths(self, keys: tuple[Any, ...]) -> list[_Paths]:
        """Return the candidate columns in each layout that fits a row with these keys, or else those without one."""
        fitting = [layout for layout in self._layouts if layout.fits(keys)]
        return [self._paths_in(layout, keys) for layout in fitting or [RowLayout(tuple(self._candidates["prompt"]))]]

    def _paths_in(self, layout: RowLayout, keys: tuple[Any, ...]) -> _Paths:
        candidates = self._candidates | {"prompt": layout.prompt}
        if self._configured["reference"] is None and not self._is_first_reading:
            candidates["reference"] = layout.references(keys)
        in_template = {path[0] for name in self._placeholders if (path := find_column(keys, name))}
        for role in PARTS:
            if not any((path := find_column(keys, name)) and path[0] in in_template for name in getattr(layout, role)):
                candidates[role] = getattr(layout, role)
        found = {role: [find_column(keys, name) for name in names] for role, names in candidates.items()}
        return {role: list(filter(None, paths)) for role, paths in found.items() if any(paths)}

    def task(self, record: SourceRow, number: int, row: int, folder: Path) -> Task:
        """Build the task for one row, or raise ValueError with the cause.

        `number` counts all earlier rows, and is the default id. `row` counts only those that became tasks. The
        relative paths of images start at `folder`.
        """
        columns, source = (self._is_first_reading and record.stripped) or record.columns, self._source
        if isinstance(columns, str) and self._configured["prompt"] is None:
            columns = {"prompt": columns}
        if not isinstance(columns, Mapping):
            raise ValueError(f"a row is an object with named columns, not {record.json or repr(columns):.40}")
        fitting = self._paths(tuple(columns))
        with_prompt = (p for p in fitting if any(value_at(columns, path) is not None for path in p.get("prompt", ())))
        paths = next(with_prompt, fitting[0]) if len(fitting) > 1 else fitting[0]
        found = self._find(paths, columns, record)
        images = self._images(found, paths, columns, record, folder) if self._reads_images else None
        if "images" in found and not images:
            refuse_images(found["images"])
        tools = parse_tools(found["tools"].value, columnar=record.columnar) if "tools" in found else []
        if self._configured.get("tools") and "tools" in found and not tools and parse_cell(found["tools"].value):
            raise ValueError(f"the column {found['tools'].name!r} has no schemas of tools")

        messages, reference, used = self._prompt(found, paths, columns, record, images)
        data = self._data(found, paths, columns)
        if images:
            images.place(messages)
            for path in images.columns:
                data = _without(data, path)
            if self._configured["images"] is None:
                refuse_unshown_media(data, messages, folder)
            used |= {f"images {n}" if n > 1 else "images": ".".join(path) for n, path in enumerate(images.columns, 1)}
        used |= {role: cell.name for role, cell in found.items() if role not in (*PARTS, "prompt", "images")}
        if not tools:
            used.pop("tools", None)
        is_prompt = len(messages) == 1 and messages[0].keys() == {"role", "content"} and messages[0]["role"] == "user"
        task = Task(
            id=as_text(found["id"].value if "id" in found else number),
            prompt=messages[0]["content"] if is_prompt and isinstance(messages[0]["content"], str) else None,
            messages=messages,
            reference=None if reference is None else as_text(reference),
            n=_parse_n(found["n"].value) if "n" in found else source.n,
            data=data,
            workflow=found["workflow"].value if "workflow" in found else source.workflow,
            reward=found["reward"].value if "reward" in found else source.reward,
            workflow_args=source.workflow_args | _map(found, "workflow_args"),
            reward_args=source.reward_args | _map(found, "reward_args"),
            sampling=source.sampling | self._sampling(_map(found, "sampling") | self._dotted("sampling", columns)),
            chat_template_kwargs=source.chat_template_kwargs
            | _map(found, "chat_template_kwargs")
            | self._dotted("chat_template_kwargs", columns),
            tools=tools,
            taskset=source.name,
            row=row,
        )
        for role, name in used.items():
            self.used.setdefault(role, name)
        return task

    def _find(self, paths: _Paths, columns: Mapping[Any, Any], record: SourceRow) -> dict[str, Cell]:
        """Return each role's first column that has a value."""
        found: dict[str, Cell] = {}
        for role, candidates in paths.items():
            for path in candidates:
                if (value := value_at(columns, path)) is None:
                    continue
                # Numbers such as 2.50 and 1e3 must stay as they were written.
                items = value if role == "options" and isinstance(value, list) else [value]
                if record.json and role not in _NAME_ROLES and any(isinstance(item, float) for item in items):
                    value = value_at(json.loads(record.json, parse_float=str, strict=False), path)
                if role == "reference" and not self._configured[role] and normalize_name(".".join(path)) in ACCEPTED:
                    value = parse_list(value)
                    if value == []:
                        continue
                # White space in a quoted cell is kept for the model and the reward, but is no part of a setting.
                if record.stripped and role in ("id", "n", *_NAME_ROLES, *_MAP_ROLES, *_SINCE_2):
                    value = value_at(record.stripped, path)
                # In other people's files, a `reward` is more often a score than the name of a grader.
                if role in _NAME_ROLES and (not isinstance(value, str) or re.fullmatch(r"[-+.\deE]+", value)):
                    continue
                found[role] = Cell(path, value)
                break
        for role, name in self._configured.items():
            if name and role not in found and (role not in paths or len(paths[role][0]) > 1):
                raise ValueError(f"there is no column {name!r} for the {role}; {_listing(columns)}")
        return found

    def _images(
        self, found: dict[str, Cell], paths: _Paths, columns: Mapping[Any, Any], record: SourceRow, folder: Path
    ) -> RowImages:
        """Load the images in a row's columns. Where the template names such a column, `found` gets their marks."""
        images, configured = RowImages(folder), self._configured["images"]
        if configured is None:
            prompt = found["prompt"].path[0] if "prompt" in found else None
            for group in image_columns(tuple(columns), record.image_columns):
                if not images.columns:
                    images.read_columns(columns, [path for path in group if path[0] != prompt])
            # JSON can leave out the column of a row that has lost its image.
            images.expected |= "images" in self.used
        elif configured:
            images.read_columns(columns, paths["images"][:1])
        if images.columns:
            for role in (role for role in found if role.startswith("{") and found[role].path in images.columns):
                found[role] = found[role]._replace(value=images.columns[found[role].path])
        return images

    def _data(self, found: Mapping[str, Cell], paths: _Paths, columns: Mapping[Any, Any]) -> dict[str, Any]:
        """Return the columns that stay in `task.data`, which include all that stay there in reading 1."""
        data = dict(columns)
        for role in paths.keys() & {*DEFAULT_COLUMNS, *_MAP_ROLES, *(found.keys() & _NAME_ROLES)}:
            name, *nested = found[role].path if role in found else paths[role][0]
            stays = role == "reference" and not self._configured[role] and normalize_name(name) not in REFERENCE
            if not nested and not stays:
                data.pop(name, None)
        return data

    def _prompt(
        self,
        found: Mapping[str, Cell],
        paths: _Paths,
        columns: Mapping[Any, Any],
        record: SourceRow,
        images: RowImages | None,
    ) -> tuple[list[Message], Any, dict[str, str]]:
        """Return a row's messages, its reference, and by role the further columns that those came from."""
        source, reference = self._source, found["reference"].value if "reference" in found else None
        messages: list[Message] = []
        used: dict[str, str] = {}
        if "prompt" not in found:
            if self._configured["prompt"] is not False and self._shows_prompt:
                raise ValueError(self._why_no_prompt(paths, columns))
        elif self._is_first_reading:
            messages = conversations.as_written(found["prompt"].value)
        else:
            texts = images.as_text if images else conversations.text_only
            messages = conversations.as_text_messages(found["prompt"].value, texts, columnar=record.columnar)
        if len(messages) > 1 or (messages and self._shows_prompt):
            used["prompt"] = found["prompt"].name
        if not found.keys().isdisjoint(PARTS):
            reference, parts = self._parts.add(messages, found, columns)
            used |= parts
        if source.template is not None:
            self._fill(source.template, messages, found, paths, columns)
        if source.system and not (messages and messages[0]["role"] == "system"):
            messages.insert(0, {"role": "system", "content": source.system})
        if len(messages) > 1 and messages[-1]["role"] == "assistant" and self._configured["reference"] is not False:
            # The reply is removed even if there is an answer column, since it would show the model the solution.
            reply = messages.pop()
            if reference is None and self._configured["reference"] is None:
                reference, used["reference"] = reply.get("content"), found["prompt"].name
        return messages, reference, used

    def _why_no_prompt(self, paths: _Paths, columns: Mapping[Any, Any]) -> str:
        if "prompt" in paths:
            return f"the prompt ({'.'.join(paths['prompt'][0])}) is empty"
        names = ", ".join(PROMPT if self._is_first_reading else (*PROMPT, "conversations", "instruction"))
        return f"no column is named one of {names}; {_listing(columns)}. Name it in `columns.prompt`"

    @staticmethod
    def _fill(
        template: str, messages: list[Message], found: Mapping[str, Cell], paths: _Paths, columns: Mapping[Any, Any]
    ) -> None:
        """Apply the template to the last user message, which is added if there is none."""
        user_message = conversations.last_user_message(messages)

        def fill(match: re.Match[str]) -> str:
            if match[3] is None:
                return match[1] or match[2]
            if match[3] == "prompt" and "prompt" in found:
                return as_text(user_message["content"])
            if match[0] not in paths:
                raise ValueError(f"the template names {match[0]}, but {_listing(columns)}")
            return as_text(found[match[0]].value) if match[0] in found else ""

        user_message["content"] = _PLACEHOLDER.sub(fill, template)

    def _dotted(self, role: str, columns: Mapping[Any, Any]) -> dict[str, Any]:
        """Return the settings that have columns of their own, such as `sampling.stop`."""
        settings = {}
        for name in () if self._is_first_reading else _dotted_names(tuple(columns), role):
            # A stop string may be nothing but white space, so only an empty cell is no value.
            if (value := columns[name]) is not None and value != "" and value == value:
                key = name.partition(".")[2]
                settings[key] = _parse_setting(key, value)
                self.used.setdefault(name, name)
        return settings

    def _sampling(self, given: dict[str, Any]) -> dict[str, Any]:
        """Validate a row's sampling settings, and return only those that it sets."""
        try:
            settings = given and SamplingConfig.model_validate(given).model_dump(mode="json", exclude_unset=True)
        except ValidationError as error:
            raise ValueError(explain(error, "sampling")) from None
        # Release 0.1 refused such a row, so with `skip_bad_rows` a stored run has gone on without it.
        if self._is_first_reading and (later := settings.keys() - _SAMPLING_IN_1):
            raise ValueError(f"sampling: unknown key {min(later)!r}")
        return settings


def _without(columns: Any, path: ColumnPath) -> Any:
    """Return a copy of a map without the value at `path`."""
    if not isinstance(columns, Mapping) or path[0] not in columns:
        return columns
    if len(path) > 1:
        return {**columns, path[0]: _without(columns[path[0]], path[1:])}
    return {key: value for key, value in columns.items() if key != path[0]}


@lru_cache(maxsize=128)
def _dotted_names(keys: tuple[Any, ...], role: str) -> list[str]:
    return [key for key in keys if isinstance(key, str) and key.startswith(f"{role}.")]


def _parse_setting(key: str, value: Any) -> Any:
    """Parse a cell that holds one setting. A stop string stays text, even one such as `[1]` or `true`."""
    if not isinstance(value, str):
        return value
    if key == "stop":
        stops = parse_cell(value)
        return stops if isinstance(stops, list) and all(isinstance(stop, str) for stop in stops) else value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    return value


def _parse_n(value: Any) -> int:
    if not re.fullmatch(r"\d{1,18}(\.0*)?", str(value)):
        raise ValueError(f"n must be a whole number, not {value!r:.40}")
    return int(str(value).partition(".")[0])


def _map(found: Mapping[str, Cell], role: str) -> dict[str, Any]:
    if role not in found:
        return {}
    if not isinstance(value := parse_cell(found[role].value), Mapping):
        raise ValueError(f"`{role}` must be a map of names to values, not {value!r:.40}")
    return {key: item for key, item in value.items() if item is not None}


def _listing(columns: Mapping[Any, Any]) -> str:
    return f"the columns are {', '.join(f'{key!r:.40}' for key in list(columns)[:20]) or 'none'}"
