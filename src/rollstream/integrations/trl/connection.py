"""Opens the run of a `GRPOTrainer` on all its ranks, under the trainer's settings."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list

from rollstream.client.run import Run
from rollstream.errors import InputError, RollstreamError
from rollstream.integrations.settings import (
    check_running,
    load_with_model,
    overrides_for,
    running_config,
    start_or_join,
)
from rollstream.integrations.trl.prompts import rendering_settings
from rollstream.integrations.trl.settings import ORIGIN, settings_of, source_of
from rollstream.wire import Task

_ON_TASKS = {"sampling.": "sampling", "engine.chat_template_kwargs.": "chat_template_kwargs"}
"""The sections that a task can override, with the name of its field for each."""


class RunSource:
    """The argument `run` of a trainer: the path of a config, or a connection."""

    def __init__(self, run: str | os.PathLike[str] | Run, model: Any) -> None:
        if not isinstance(run, str | os.PathLike | Run):
            raise InputError(f"`run` is the path of a config, or what rs.start or rs.connect returns, not {run!r:.80}")
        self._run = run if isinstance(run, Run) else Path(run).absolute()
        config = run.config if isinstance(run, Run) else load_with_model(Path(run), source_of(model))
        if not config:
            raise InputError("connect to the run by its config, and not by a URL: the trainer needs its settings")
        self.config = config

    def dictate(self, trainer: Any, dataset: Any) -> None:
        """Work out what the trainer needs of the run, and raise InputError if the run's config says otherwise."""
        self._settings, self._defaults = settings_of(trainer, self.config)
        self._per_task: list[str] = []
        if dataset is not None:
            settings, defaults = rendering_settings(trainer, self.config, next(iter(dataset)).get("prompt"))
            self._settings, self._defaults = self._settings | settings, self._defaults | defaults
            self._per_task = [key for key in self._settings | self._defaults if key.startswith(tuple(_ON_TASKS))]
        if isinstance(self._run, Run):
            check_running(self._run, self._settings, ORIGIN, self._per_task)
        else:
            overrides_for(self.config, self._settings, ORIGIN)
        self._owns_tasks = dataset is not None or bool(self.config.plan)

    @contextmanager
    def opened(self, trainer: Any, *, starts_over: bool) -> Iterator[tuple[Run, Task]]:
        """Yield the run, and a task with the settings that the run was started without. Every rank calls this."""
        with ExitStack() as exits:
            run = self._run if isinstance(self._run, Run) else self._open(self._run, trainer, starts_over, exits)
            yield run, self._task_template(run)
            trainer.accelerator.wait_for_everyone()

    def _open(self, path: Path, trainer: Any, starts_over: bool, exits: ExitStack) -> Run:
        """Start or join the run on the first rank, and then join it on the others."""
        # A fresh start would also set aside the tasks of a producer, and the trainer's own files in the run's folder.
        is_apart = not Path(trainer.args.output_dir).resolve().is_relative_to(self.config.dir)
        fresh = starts_over and self._owns_tasks and is_apart

        def open_() -> Run:
            options: dict[str, Any] = {"defaults": self._defaults, "per_task": self._per_task, "fresh": fresh}
            return exits.enter_context(start_or_join(path, self._settings, ORIGIN, **options))

        if trainer.args.process_index:
            (failure,) = broadcast_object_list([None])
            if failure:
                raise RollstreamError(f"the first rank could not open the run: {failure}")
            return open_()
        try:
            run = open_()
        except Exception as error:
            broadcast_object_list([str(error) or repr(error)])
            raise
        broadcast_object_list([None])
        return run

    def _task_template(self, run: Run) -> Task:
        running, fields = running_config(run), dict[str, Any]({field: {} for field in _ON_TASKS.values()})
        has = {"sampling": running["sampling"], "chat_template_kwargs": running["engine"]["chat_template_kwargs"]}
        for key in self._per_task:
            section, _, name = key.rpartition(".")
            field = _ON_TASKS[f"{section}."]
            # A preference gives way to any value that the run has.
            value = self._settings.get(key, has[field].get(name) or self._defaults.get(key))
            if has[field].get(name) != value:
                fields[field][name] = value
        return Task(**fields)
