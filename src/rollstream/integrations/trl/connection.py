"""Opens the run of a `GRPOTrainer` on all its ranks, under the trainer's settings."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

from accelerate.utils import broadcast_object_list

from rollstream.client.connect import connect
from rollstream.client.run import Run
from rollstream.errors import InputError, RollstreamError
from rollstream.integrations.settings import (
    check_running,
    load_with_model,
    overrides_for,
    running_config,
    start_or_join,
)
from rollstream.integrations.trl.dataset import TaskMaker
from rollstream.integrations.trl.prompts import rendering_settings
from rollstream.integrations.trl.settings import ORIGIN, check_vocabulary, settings_of, source_of
from rollstream.stack.folder import in_use
from rollstream.stack.start import start
from rollstream.wire import Task

Purpose = Literal["begin", "resume", "evaluate"]
"""Why a run is opened: to train with no checkpoint, to train from one, or only to evaluate."""

_ON_TASKS = {"sampling.": "sampling", "engine.chat_template_kwargs.": "chat_template_kwargs"}
"""The sections that a task can override, with the name of its field for each."""


class TrainerConnection(NamedTuple):
    """An open run."""

    run: Run
    tasks: TaskMaker
    """What makes tasks with the settings that the run was started without."""
    is_temporary: bool
    """Whether the run was started for one evaluation, in a folder that is removed afterwards."""


class RunSource:
    """The argument `run` of a trainer: the path of a config, or a connection."""

    connection: TrainerConnection

    def __init__(self, run: str | os.PathLike[str] | Run, model: Any) -> None:
        if not isinstance(run, str | os.PathLike | Run):
            raise InputError(f"`run` is the path of a config, or what rs.start or rs.connect returns, not {run!r:.80}")
        self._run = run if isinstance(run, Run) else Path(run).absolute()
        config = run.config if isinstance(run, Run) else load_with_model(Path(run), source_of(model))
        if not config:
            raise InputError("connect to the run by its config, and not by a URL: the trainer needs its settings")
        self.config, self.is_open = config, False

    def dictate(self, trainer: Any, dataset: Any, *, with_columns: bool) -> None:
        """Work out what the trainer needs of the run, and raise InputError if the run's config says otherwise."""
        check_vocabulary(trainer, self.config)
        prompt = None if dataset is None else next(iter(dataset)).get("prompt")
        settings, defaults = settings_of(trainer, self.config)
        rendering, preferred = rendering_settings(trainer, self.config, prompt)
        self._settings, self._defaults, self._with_columns = settings | rendering, defaults | preferred, with_columns
        keys = () if dataset is None else self._settings | self._defaults
        self._per_task = [key for key in keys if key.startswith(tuple(_ON_TASKS))]
        if isinstance(self._run, Run):
            check_running(self._run, self._settings, ORIGIN, self._per_task)
        else:
            overrides_for(self.config, self._settings, ORIGIN)
        self._owns_tasks = dataset is not None or bool(self.config.plan)

    @contextmanager
    def opened(self, trainer: Any, purpose: Purpose) -> Iterator[TrainerConnection]:
        """Have `connection` for the length of the block. Every rank calls this."""
        with ExitStack() as exits:
            run = self._run if isinstance(self._run, Run) else self._open(self._run, trainer, purpose, exits)
            tasks = TaskMaker(self._task_template(run), self._with_columns)
            self.connection = TrainerConnection(run, tasks, bool(run.config and run.config.dir != self.config.dir))
            self.is_open = True
            exits.callback(setattr, self, "is_open", False)
            yield self.connection
            trainer.accelerator.wait_for_everyone()

    def _open(self, path: Path, trainer: Any, purpose: Purpose, exits: ExitStack) -> Run:
        """Start or join the run on the first rank, and then connect the others under the same overrides."""
        if trainer.args.process_index:
            failure, overrides = broadcast_object_list([None, None])
            if failure:
                raise RollstreamError(f"the first rank could not open the run: {failure}")
            run = exits.enter_context(connect(path, overrides=overrides))
            check_running(run, {}, ORIGIN)
            return run
        try:
            run = exits.enter_context(self._start_or_join(path, Path(trainer.args.output_dir), purpose, exits))
        except Exception as error:
            broadcast_object_list([str(error) or repr(error), None])
            raise
        assert run.config
        broadcast_object_list([None, run.config._invocation.overrides])
        return run

    def _start_or_join(self, path: Path, output_dir: Path, purpose: Purpose, exits: ExitStack) -> Run:
        config = self.config
        if purpose == "evaluate" and config.redis == "embedded" and not in_use(config.dir):
            # The stopped run may be an earlier script's, and its unfinished tasks are not for these weights to sample.
            config.dir.parent.mkdir(parents=True, exist_ok=True)
            folder = exits.enter_context(TemporaryDirectory(prefix=f"{config.name}-eval-", dir=config.dir.parent))
            overrides = overrides_for(config, self._settings, ORIGIN, self._defaults)
            return start(path, overrides=[*overrides, f"dir={json.dumps(folder)}", "eval=null"])
        # A fresh start would also set aside the tasks of a producer, and the trainer's own files in the run's folder.
        fresh = purpose == "begin" and self._owns_tasks and not output_dir.resolve().is_relative_to(config.dir)
        return start_or_join(
            path, self._settings, ORIGIN, defaults=self._defaults, per_task=self._per_task, fresh=fresh
        )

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
