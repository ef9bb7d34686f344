"""Reads a source's tasks as a stream. Whatever is wrong gets a message with its file, line and cause."""

import logging
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rollstream.config import Config
from rollstream.config.read import load_section
from rollstream.config.tasks import SourceConfig
from rollstream.errors import InputError
from rollstream.producers.sources.arrow import object_records
from rollstream.producers.sources.files import SourceFile, naming_errors, source_files
from rollstream.producers.sources.record import SourceRow
from rollstream.producers.sources.row_mapper import RowMapper
from rollstream.store.recovery.reading import reading_in_folder
from rollstream.util import formats
from rollstream.util.formatting import counted
from rollstream.util.loading import suggest
from rollstream.wire import Task, encode_task
from rollstream.wire.limits import check_task

log = logging.getLogger(__name__)

_MAX_REMEMBERED_IDS = 50_000
_MAX_LOGGED_SKIPS = 10
_COMPARED = ("messages", "reference", "data", "tools", "sampling", "chat_template_kwargs")


class TaskReader:
    """One pass over the tasks of a source."""

    def __init__(
        self,
        source: SourceConfig,
        config: Config | None = None,
        rows: Iterable[Any] | None = None,
        reading: int | None = None,
    ) -> None:
        """`rows` replace the source's files. Given `config`, a row may name only the workflows and rewards it lists.

        `reading` is the run's, by default the one in the folder of `config`. The source's own setting overrides it.
        """
        latest = formats.TASK_READING.version
        reading = source.reading or reading or (reading_in_folder(config) if config else latest)
        self.source, self.mapper, self._rows = source, RowMapper(source, reading), rows
        self._latest = RowMapper(source) if reading < latest and not source.reading else None
        """The mapper that a new run would use, until a row is found that it reads differently."""
        self.count = self.skipped = 0
        self._listed = {
            key: {given} if isinstance(given := getattr(config, key), str) else set(given or ())
            for key in (("workflow", "reward") if config else ())
        }
        try:
            self._check_names(source)
        except ValueError as error:
            raise InputError(f"task set {source.name}: {error}") from None

    def __iter__(self) -> Iterator[Task]:
        return (task for task, _ in self.encoded())

    def encoded(self) -> Generator[tuple[Task, bytes], None, None]:
        """Yield each task with its encoded payload, up to the source's `limit`."""
        if self._rows is None:
            found: Iterable[SourceFile] = source_files(self.source, self.mapper.known)
        else:
            found = [SourceFile("the rows", "row", object_records(self._rows))]
        for file in found:
            with naming_errors(file):
                for pair in self._tasks(file):
                    yield pair
                    if self.count == self.source.limit:
                        return self._finish()
        self._finish()

    def _finish(self) -> None:
        """Raise if the source's files had no tasks, and log how many rows were skipped."""
        if not self.count and self._rows is None:
            skipped = f": all {self.skipped:,} rows were skipped" if self.skipped else ""
            raise InputError(f"{self.source.path} has no tasks{skipped}")
        if self.skipped:
            log.warning("%s: skipped %s", self.source.name, counted(self.skipped, "bad row"))

    def _tasks(self, file: SourceFile) -> Iterator[tuple[Task, bytes]]:
        lines: dict[str, int] = {}
        for record in file.records:
            try:
                if record.problem:
                    raise ValueError(record.problem)
                if self._latest:
                    self._compare_readings(self._latest, file, record)
                task = self.mapper.task(record, self.count + self.skipped, self.count, file.folder)
                if task.id in lines:
                    hint = "name another column in `columns.id`, or set it to false to number the rows"
                    raise ValueError(f"the id {task.id!r} is on {file.unit} {lines[task.id]} too: {hint}")
                self._check_names(task)
                check_task(task, payload := encode_task(task))
            except ValueError as error:
                if not self.source.skip_bad_rows:
                    raise InputError(f"{file.place(record.line)}: {error}") from None
                self.skipped += 1
                if self.skipped <= _MAX_LOGGED_SKIPS:
                    log.warning("skipped %s: %s", file.place(record.line), error)
                continue
            if len(lines) == _MAX_REMEMBERED_IDS:
                lines.clear()
            lines[task.id] = record.line
            self.count += 1
            yield task, payload

    def _compare_readings(self, latest: RowMapper, file: SourceFile, record: SourceRow) -> None:
        """Warn, once for the source, if a new run would make something else of a row."""
        old, new = (_try_to_map(mapper, record, file.folder) for mapper in (self.mapper, latest))
        if isinstance(old, Task) and isinstance(new, Task):
            fields = [name for name in _COMPARED if getattr(old, name) != getattr(new, name)]
            change = f"it would differ in {', '.join(fields)}" if fields else ""
        elif isinstance(old, Task):
            change = f"it would be refused: {new}"
        else:
            change = "it would be a task" if isinstance(new, Task) else ""
        if change:
            self._latest = None
            log.warning(
                "%s: a new run would read this row differently (%s). This run goes on reading its files as it did when "
                "it began. For a task set that it has not used yet, set `reading: %d`",
                file.place(record.line),
                change,
                formats.TASK_READING.version,
            )

    def _check_names(self, owner: Task | SourceConfig) -> None:
        """Raise ValueError if a task or a task set names a workflow or a reward that the config does not list."""
        for key, listed in self._listed.items():
            if (name := getattr(owner, key)) is not None and name not in listed:
                raise ValueError(f"the config's `{key}` does not list {name!r:.80}: {suggest(name, listed)}")


def _try_to_map(mapper: RowMapper, record: SourceRow, folder: Path) -> Task | ValueError:
    try:
        return mapper.task(record, 0, 0, folder)
    except ValueError as error:
        return error


def read_tasks(
    source: str | os.PathLike[str] | SourceConfig | Iterable[Mapping[str, Any] | str], **options: Any
) -> Iterator[Task]:
    """Read tasks as a stream, for `Run.submit`. docs/tasks.md describes the formats and columns.

    Args:
        source: A file, a folder, a glob, `hf:NAME` or `reasoning_gym:NAME`; an iterable of rows (dicts) or prompts; or
            a task set of a `Config`, such as `config.tasks[0]`.
        **options: The settings of a task set, such as `n`, `limit`, `columns`, `system` and `template`. They are unused
            if `source` is a task set.

    Raises:
        InputError: An option is invalid or, during iteration, a file or a row cannot be read.
    """
    if isinstance(source, SourceConfig):
        return iter(TaskReader(source))
    is_path = isinstance(source, str | os.PathLike)
    raw = options | {"path": os.fspath(source) if isinstance(source, str | os.PathLike) else "rows"}
    settings = load_section(SourceConfig, raw, (), "read_tasks", Path.cwd())
    return iter(TaskReader(settings, rows=None if is_path else source))  # type: ignore[arg-type]
