"""Feeds a TRL data set to a run, in the batches and the order that TRL would take it in.

Only the prompts travel. The rows stay in the trainer's processes, each of which finds them again by their place in
that order, so that reward functions get the very objects that the data set gives.
"""

import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import msgspec
from datasets import Dataset, IterableDataset
from torch.utils.data import Subset
from trl.data_utils import prepare_multimodal_messages

from rollstream.client.run import Run
from rollstream.errors import BatchConflictError, InputError, RollstreamError
from rollstream.producers.sources.columns import as_text, find_column, value_at
from rollstream.producers.sources.layouts.known import REFERENCE
from rollstream.wire import Group, Message, Task
from rollstream.wire.messages import labelled_text, normalize

Row = dict[str, Any]

_BATCH_PREFIX = "trl-"
_KEPT_BATCHES = 32
_MIN_AHEAD = 8
_POLL_INTERVAL = 0.2


def messages_of(row: Row) -> list[Message]:
    """Return a row's prompt as messages, with the images of its `image` or `images` column where TRL puts them."""
    if isinstance(prompt := row.get("prompt"), str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not prompt:
        raise InputError(f"its `prompt` is neither text nor a list of messages: {prompt!r:.80}")
    images = row["images"] if "images" in row else [row["image"]] if row.get("image") is not None else None
    return prepare_multimodal_messages(prompt, images) if images else prompt


@dataclass(frozen=True)
class TaskMaker:
    """Makes the task for a row."""

    template: Task
    """The fields that all tasks share."""
    with_columns: bool
    """Whether the run's own reward or workflow is to get the row's other columns."""

    def task(self, row: Row, n: int, where: str) -> Task:
        try:
            task = msgspec.structs.replace(self.template, messages=normalize(messages_of(row)), n=n)
        except (InputError, ValueError) as error:
            raise InputError(f"{where} cannot be used: {error}") from None
        if self.with_columns:
            task.data = {}
            for name in filter(lambda name: name != "prompt", row):
                with suppress(TypeError):  # An image or another object cannot be stored.
                    task.data[name] = msgspec.to_builtins(row[name])
            paths = filter(None, (find_column(tuple(task.data), name) for name in REFERENCE))
            answers = (value_at(task.data, path) for path in paths)
            task.reference = next((as_text(answer) for answer in answers if answer is not None), None)
        return task


class GenerationBatches:
    """The rows of TRL's generation batches by number, from 1, over as many epochs as are asked for."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._size = trainer, trainer.args.generation_batch_size // trainer.num_generations
        self._restart()

    def _restart(self) -> None:
        self._source, self._last = self._all_epochs(), 0
        self._kept = deque[Sequence[Row]](maxlen=_KEPT_BATCHES)

    def _all_epochs(self) -> Iterator[Sequence[Row]]:
        trainer, dataset = self._trainer, self._trainer.train_dataset
        if isinstance(dataset, IterableDataset):
            dataset = dataset.shuffle(seed=trainer.args.seed) if trainer.shuffle_dataset else dataset
            sampler = None
        else:
            sampler = trainer._get_train_sampler()
        for epoch in count():
            is_empty = True
            for batch in self._streamed(dataset, epoch) if sampler is None else self._sampled(dataset, sampler):
                is_empty = False
                yield batch
            if is_empty:
                raise InputError(f"train_dataset has fewer rows than the {self._size} prompts of one generation batch")

    def _streamed(self, dataset: IterableDataset, epoch: int) -> Iterator[Sequence[Row]]:
        dataset.set_epoch(epoch)
        rows = iter(dataset)
        while len(batch := list(islice(rows, self._size))) == self._size:
            yield batch

    def _sampled(self, dataset: Dataset, sampler: Any) -> Iterator[Sequence[Row]]:
        """Yield an epoch's batches. The sampler repeats a row for each of its samples, and a batch for each pass."""
        args, indexes = self._trainer.args, iter(sampler)
        while repeated := list(
            islice(indexes, args.generation_batch_size * args.steps_per_generation * args.num_iterations)
        ):
            yield Subset(dataset, repeated[: args.generation_batch_size : args.num_generations])  # type: ignore[misc]

    def __getitem__(self, number: int) -> Sequence[Row]:
        if number <= self._last - len(self._kept):
            self._restart()
        while self._last < number:
            self._kept.append(next(self._source))
            self._last += 1
        return self._kept[number - self._last - 1]

    def row_of(self, group: Group) -> Row:
        """Return the row that a group's task was made from."""
        number = group.batch_id.removeprefix(_BATCH_PREFIX)
        if number == group.batch_id or not number.isdigit():
            raise InputError(
                f"the run delivers tasks that are not from train_dataset, such as those of batch {group.batch_id!r}: "
                "leave train_dataset out, or give the trainer a run of its own"
            )
        batch, place = self[int(number)], int(group.task_id)
        if place >= len(batch) or _text(messages_of(row := batch[place])) != _text(group.task.messages):
            raise InputError(
                f"row {place} of generation batch {number} no longer has the prompt that was sampled. The data set "
                "must give the same rows each time that it is read, in every process: seed whatever is random in it"
            )
        return row


def _text(messages: Sequence[Message]) -> list[str]:
    """Return the messages' texts, without the cost of encoding their images."""
    contents = [message.get("content") for message in messages]
    texts = [
        [part for part in c if isinstance(part, str) or part.get("text")] if isinstance(c, list) else c
        for c in contents
    ]
    return list(map(labelled_text, texts))


class DatasetFeeder:
    """Keeps a run supplied with a data set's batches, from a thread, since the trainer's waits for the run block."""

    def __init__(self, run: Run, trainer: Any, tasks: TaskMaker, trained: int, passes: int) -> None:
        """The trainer has finished step `trained`, and made `passes` over the next."""
        assert run.config and run.config.training
        training = run.config.training
        self._run, self._batches, self._tasks, self._n = run, GenerationBatches(trainer), tasks, trainer.num_generations
        # Under `groups_per_step` a filtered task is replaced, so a number of steps may take any number of batches.
        is_endless = trainer.args.max_steps > 0 and training.groups_per_step
        numbers = count(1) if is_endless else range(1, _last_batch(trainer, trained, passes) + 1)
        self._wanted = (number for number in numbers if number > trained or not self._is_closed(number))
        self._ahead = max(_MIN_AHEAD, (training.max_staleness or 0) + training.sync_every + 1)
        self._open: list[int] = []
        self._error: Exception | None = None

    @contextmanager
    def feeding(self) -> Iterator[None]:
        """Feed for the length of the block."""
        # The first batches precede the first read, which would otherwise find the end of an earlier trainer's data.
        has_more, stopping = self._top_up(), threading.Event()

        def feed() -> None:
            try:
                while not stopping.wait(_POLL_INTERVAL) and self._top_up():
                    pass
            except Exception as error:
                self._error = error
                with suppress(RollstreamError):
                    self._run.end_of_data()  # This wakes the trainer, which then raises the error.

        thread = threading.Thread(target=feed if has_more else None, name="rollstream-feeder", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()

    def check(self) -> None:
        """Raise the error that has ended the feeding, if any."""
        if self._error:
            raise self._error

    def _top_up(self) -> bool:
        """Submit batches until enough are unfinished, and return whether any are left to submit."""
        self._open = [number for number in self._open if not self._is_closed(number)]
        while len(self._open) < self._ahead:
            if (number := next(self._wanted, None)) is None:
                self._run.end_of_data()
                return False
            self._submit(number)
            if not self._is_closed(number):
                self._open.append(number)
        return True

    def _submit(self, number: int) -> None:
        rows = self._batches[number]
        places = rows.indices if isinstance(rows, Subset) else range((number - 1) * len(rows), number * len(rows))
        tasks = [
            self._tasks.task(rows[index], self._n, f"row {place} of train_dataset")
            for index, place in enumerate(places)
        ]
        try:
            self._run.submit(tasks, f"{_BATCH_PREFIX}{number}")
        except BatchConflictError:
            raise InputError(
                f"the run was given another generation batch {number} before: the data set, its seed, the batch size "
                "or the tasks' settings have changed. Change that back to resume, or start the run with --fresh"
            ) from None

    def _is_closed(self, number: int) -> bool:
        with suppress(InputError):  # The run has never had the batch, or has lost some of it.
            return bool(self._run.batch(f"{_BATCH_PREFIX}{number}").status().closed)
        return False


def _last_batch(trainer: Any, trained: int, passes: int) -> int:
    """Return the number of the batch with which the trainer reaches its last epoch's end, or `max_steps`."""
    args = trainer.args
    passes_per_step = args.steps_per_generation * args.num_iterations
    if args.max_steps < 1:
        per_epoch = len(trainer._get_train_sampler()) // (args.generation_batch_size * passes_per_step)
        batches = args.num_train_epochs * per_epoch
    else:
        passes += (args.max_steps - trainer.state.global_step) * args.gradient_accumulation_steps
        batches = trained + passes / passes_per_step
    return math.ceil(float(batches))
