"""Writes a run's experiences to a file as a stream: tokens for a trainer, or chats for fine-tuning."""

import hashlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rollstream.client.export.groups import Omissions, read_groups
from rollstream.errors import InputError
from rollstream.monitoring.reduce import by_sample, reward_of
from rollstream.store.log.history import History
from rollstream.util.files import atomic
from rollstream.wire import Experience, Group, Message
from rollstream.wire.experience import peek_messages

Row = dict[str, Any]

_encode = msgspec.json.Encoder(enc_hook=np.ndarray.tolist).encode


@dataclass(frozen=True)
class Selection:
    """Which samples an export writes, and in which format."""

    chat: bool = False
    """Whether to write conversations as `messages` instead of tokens."""
    evals: bool = False
    """Whether to write the evaluated groups instead of the delivered ones."""
    min_reward: float | None = None
    """The lowest reward of a sample that is written."""
    best: int | None = None
    """The most samples to write of each group, the highest rewards first."""
    unique: bool = False
    """Whether to drop a sample whose tokens, or with `chat` whose text, equal those of one already written."""


async def export(history: History, end: int, path: Path, selection: Selection, omitted: Omissions | None = None) -> int:
    """Write what the run had produced by journal position `end`, and return the number of rows.

    `omitted` says whether to skip damaged groups, and counts what is left out.
    """
    if (suffix := path.suffix.lower()) not in (".jsonl", ".parquet"):
        raise InputError(f"{path}: the name must end in .jsonl or .parquet")
    count, omitted = 0, omitted or Omissions()
    try:
        with atomic(path) as file:
            if suffix == ".jsonl":
                async for rows in _rows(history, end, selection, omitted):
                    count += len(rows)
                    file.writelines(_encode(row) + b"\n" for row in rows)
                return count
            from rollstream.client.export.parquet import SourceColumns, Writer

            # Parquet needs its schema before any row, and even the last group may add a column, so read twice.
            columns = SourceColumns()
            async for groups in _groups(history, end, selection, omitted):
                columns.add([_source_columns(group, selection) for group in groups])
            with Writer(file, _OWN_COLUMNS[selection.chat], columns) as writer:
                async for rows in _rows(history, end, selection, omitted):
                    count += len(rows)
                    writer.write(rows)
    except OSError as error:
        if isinstance(error, ConnectionError):
            raise
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
    return count


def _groups(history: History, end: int, selection: Selection, omitted: Omissions) -> AsyncIterator[list[Group]]:
    return read_groups(history, end, "evaluated" if selection.evals else "delivered", omitted)


async def _rows(history: History, end: int, selection: Selection, omitted: Omissions) -> AsyncIterator[list[Row]]:
    seen: set[bytes] = set()
    to_rows = _chat_rows if selection.chat else _token_rows
    async for groups in _groups(history, end, selection, omitted):
        yield [
            {"batch_id": group.batch_id, "task_id": group.task_id, "taskset": group.task.taskset}
            | row
            | {"reference": group.task.reference}
            | _source_columns(group, selection)
            for group in groups
            for sample in _select_samples(group, selection, seen)
            for row in to_rows(group, sample)
        ]


def _select_samples(group: Group, selection: Selection, seen: set[bytes]) -> Iterator[list[Experience]]:
    """Yield the samples of a group that the selection keeps. A sample is kept or dropped with all its turns."""
    samples, kept = by_sample(group), 0
    if selection.min_reward is not None or selection.best:
        scored = [(reward_of(sample), sample) for sample in samples]
        if any(reward is None for reward, _ in scored):
            raise InputError(f"task {group.task_id!r} has no reward to choose by: the run needs a `reward`")
        minimum = -np.inf if selection.min_reward is None else selection.min_reward
        passed = [(reward, sample) for reward, sample in scored if reward is not None and reward >= minimum]
        samples = [sample for _, sample in (sorted(passed, key=lambda pair: -pair[0]) if selection.best else passed)]
    for sample in samples:
        if selection.unique:
            # Chats are compared as text, since different tokens can spell the same conversation.
            content = [_messages(group, turn) if selection.chat else turn.tokens.tobytes() for turn in sample]
            if (digest := hashlib.blake2b(msgspec.msgpack.encode(content), digest_size=12).digest()) in seen:
                continue
            seen.add(digest)
        yield sample
        if (kept := kept + 1) == selection.best:
            return


_KEYS = ("batch_id", "task_id", "taskset", "sample", "turn")
_ARRAYS = ("tokens", "prompt_length", "logprobs", "action_mask", "versions", "constrained")
_OWN_COLUMNS = {
    False: (*_KEYS, *_ARRAYS, "reward", "advantage", "finish_reason", "prompt", "response", "metrics", "reference"),
    True: (*_KEYS, "messages", "reward", "finish_reason", "reference"),
}
"""The columns that rollstream itself writes, by the value of `Selection.chat`."""


def _source_columns(group: Group, selection: Selection) -> Row:
    """Return the task's other columns from its file, with `source_` before any name that rollstream's columns use."""
    own = _OWN_COLUMNS[selection.chat]
    return {f"source_{name}" if name in own else name: value for name, value in group.task.data.items()}


def _token_rows(group: Group, sample: list[Experience]) -> Iterator[Row]:
    task = group.task
    prompt = task.prompt if task.prompt is not None else _encode(task.messages).decode()
    for turn in sample:
        yield (
            {name: getattr(turn, name) for name in ("sample", "turn", *_ARRAYS, "reward", "advantage", "finish_reason")}
            | {"prompt": prompt, "response": turn.response}
            | {"metrics": _encode(turn.metrics).decode()}
        )


def _messages(group: Group, turn: Experience) -> list[Message]:
    return peek_messages(turn) or [*group.task.messages, {"role": "assistant", "content": turn.response}]


def _chat_rows(group: Group, sample: list[Experience]) -> Iterator[Row]:
    """Yield a row for each conversation of a sample, leaving out those that a later turn continues."""
    chats = [_messages(group, turn) for turn in sample]
    for index, (turn, chat) in enumerate(zip(sample, chats, strict=True)):
        if not (peek_messages(turn) or turn.response) and len(turn.response_ids) > 8:
            raise InputError(f"task {group.task_id!r} was stored without text: chats need `pipeline.keep_text`")
        if not any(later[: len(chat)] == chat for later in chats[index + 1 :]):
            head = {"sample": turn.sample, "turn": turn.turn, "messages": chat}
            yield head | {"reward": reward_of(sample), "finish_reason": turn.finish_reason}
