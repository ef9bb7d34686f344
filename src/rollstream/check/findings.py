"""What a check reports."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec

from rollstream.util.logs import redact
from rollstream.wire import Task

Status = Literal["ok", "not_checked", "warning", "error"]
"""An `error` is certain. A `warning` may be what the user intends, or may come from a limit of the check."""

_PARTICULARS = re.compile(r"""(?<!\w)'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\d+""")


class Finding(msgspec.Struct):
    """The result of one check. docs/check.md lists the kinds."""

    status: Status
    kind: str
    subject: str
    """What was checked, such as `task set 'train'` or `reward 'math'`."""
    message: str
    count: int | None = None
    """How many tasks it was found in."""
    taskset: str | None = None
    """The set of the task that is the example. `row` and `task` are that task's row, from 0, and its id."""
    row: int | None = None
    task: str | None = None
    example: str | None = None
    remedy: str | None = None

    def __post_init__(self) -> None:
        self.message = redact(self.message)

    @property
    def is_problem(self) -> bool:
        return self.status in ("warning", "error")

    def at(self, task: Task, example: str, remedy: str | None = None, count: int | None = None) -> "Finding":
        """Return this finding with a task as its example."""
        place = {"taskset": task.taskset, "row": task.row, "task": task.id}
        return msgspec.structs.replace(self, **place, example=example, remedy=remedy, count=count)


def by_cause(failures: Iterable[tuple[Task, str]]) -> Iterator[tuple[Task, str, int]]:
    """Group errors whose messages differ only in numbers and quotations. Yields each group's first, and its size."""
    groups: dict[str, list[tuple[Task, str]]] = {}
    for task, message in failures:
        groups.setdefault(_PARTICULARS.sub("", message[:1000]), []).append((task, redact(message)))
    for group in sorted(groups.values(), key=len, reverse=True)[:5]:
        yield *min(group, key=lambda failure: failure[0].row or 0), len(group)


def quoted(text: object, limit: int = 100) -> str:
    """Quote a text on one line. A long one keeps both ends, since an answer is at the end."""
    whole = str(text)
    return repr(whole if len(whole) <= limit else f"{whole[: limit // 2]} ... {whole[-limit // 2 :]}")
