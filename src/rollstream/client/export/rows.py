"""Writes a run's experiences to a file as a stream: tokens for a trainer, or chats or preference pairs to tune on."""

import hashlib
from collections.abc import AsyncIterator, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rollstream.client.export.chats import conversations, pairs_of
from rollstream.client.export.columns import TOKEN_FIELDS, ExportColumns
from rollstream.client.export.groups import GroupSource, Omissions
from rollstream.client.export.images import IMAGE_COLUMNS, save_beside, without_images
from rollstream.client.export.steps import StepRanges
from rollstream.errors import InputError
from rollstream.monitoring.reduce import by_sample, reward_of
from rollstream.store.log.history import History
from rollstream.util.files import atomic
from rollstream.wire import Experience, Group
from rollstream.wire.experience import messages_of
from rollstream.wire.messages import images_in
from rollstream.wire.sharing.arrays import as_json, for_digest

Row = dict[str, Any]

_encode = msgspec.json.Encoder(enc_hook=as_json).encode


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
    steps: StepRanges | None = None
    """The steps whose groups are written, or None for all groups."""
    pairs: bool = False
    """Whether to write preference pairs. `best` and `unique` then apply to pairs, and `min_reward` to the chosen."""

    def __post_init__(self) -> None:
        if self.chat and self.pairs:
            raise InputError("--chat and --pairs are two formats: give one of them")


async def export(history: History, end: int, path: Path, selection: Selection, omitted: Omissions | None = None) -> int:
    """Write what the run had produced by journal position `end`, and return the number of rows.

    `omitted` says whether to skip damaged groups, and counts what is left out.
    """
    if (suffix := path.suffix.lower()) not in (".jsonl", ".parquet"):
        raise InputError(f"{path}: the name must end in .jsonl or .parquet")
    count, omitted = 0, omitted or Omissions()
    source = GroupSource(history, end, omitted, evals=selection.evals, steps=selection.steps)
    await source.read_steps()
    columns, types = ExportColumns(chat=selection.chat, pairs=selection.pairs), None
    if suffix == ".parquet":
        from rollstream.client.export.parquet import SourceColumns, Writer

        types = SourceColumns()
    try:
        with atomic(path) as file:
            # Even the last group may add a column, or an image that changes the form of all messages, so read twice.
            async for page in source.pages():
                for group, _ in page:
                    columns.add(group)
                if types:
                    types.add([group.task.data for group, _ in page])
            with Writer(file, columns, types) if types else nullcontext() as writer:
                async for rows in _rows(source, selection, columns, omitted):
                    count += len(rows)
                    if writer:
                        writer.write(rows)
                    else:
                        file.writelines(_json_line(row, columns, path) for row in rows)
    except OSError as error:
        if isinstance(error, ConnectionError):
            raise
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
    return count


def _json_line(row: Row, columns: ExportColumns, path: Path) -> bytes:
    return _encode(row | {name: [save_beside(path, one) for one in row[name]] for name in columns.images}) + b"\n"


async def _rows(
    source: GroupSource, selection: Selection, columns: ExportColumns, omitted: Omissions
) -> AsyncIterator[list[Row]]:
    seen: set[bytes] = set()

    def own_rows(group: Group) -> Iterator[Row]:
        if selection.pairs:
            return _pair_rows(group, selection, seen, omitted)
        to_rows = _chat_rows if selection.chat else partial(_token_rows, columns=columns)
        return (row for sample in _select_samples(group, selection, seen) for row in to_rows(group, sample))

    async for page in source.pages():
        yield [
            {"batch_id": group.batch_id, "task_id": group.task_id, "taskset": group.task.taskset, "step": step}
            | _with_image_columns(row, columns)
            | {"reference": group.task.reference}
            | {columns.source_name(name): value for name, value in group.task.data.items()}
            for group, step in page
            for row in own_rows(group)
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
            # Images of one size have the same tokens.
            content = [
                messages_of(turn, group.task) if selection.chat else (turn.tokens.tobytes(), turn.media)
                for turn in sample
            ]
            if not _is_new(content, seen):
                continue
        yield sample
        if (kept := kept + 1) == selection.best:
            return


def _is_new(content: object, seen: set[bytes]) -> bool:
    """Return whether `seen` lacks the digest of some content, and add it."""
    before = len(seen)
    seen.add(hashlib.blake2b(msgspec.msgpack.encode(content, enc_hook=for_digest), digest_size=12).digest())
    return len(seen) > before


def _with_image_columns(row: Row, columns: ExportColumns) -> Row:
    """Move the images of a row's messages into their own columns, in place."""
    for name in columns.chats if columns.images else ():
        row[name], row[IMAGE_COLUMNS[name]] = without_images(row[name])
    return row


def _token_rows(group: Group, sample: list[Experience], columns: ExportColumns) -> Iterator[Row]:
    task = group.task
    messages = without_images(task.messages)[0] if images_in(task.messages) else task.messages
    prompt = task.prompt if task.prompt is not None else _encode(messages).decode()
    fields = ("sample", "turn", *TOKEN_FIELDS, "reward", "advantage", "finish_reason")
    for turn in sample:
        yield (
            {name: getattr(turn, name) for name in fields}
            | {"prompt": prompt, "response": turn.response, "metrics": _encode(turn.metrics).decode()}
            | dict.fromkeys(columns.images, turn.media)
            | dict.fromkeys(columns.arrays)
            | dict(columns.arrays_of(turn))
        )


def _chat_rows(group: Group, sample: list[Experience]) -> Iterator[Row]:
    for turn, chat in conversations(group, sample):
        head = {"sample": turn.sample, "turn": turn.turn, "messages": chat}
        yield head | {"reward": reward_of(sample), "finish_reason": turn.finish_reason}


def _pair_rows(group: Group, selection: Selection, seen: set[bytes], omitted: Omissions) -> Iterator[Row]:
    for pair in pairs_of(group, selection.best or 1, selection.min_reward, omitted.unpaired):
        chosen, rejected = pair.chosen.messages, pair.rejected.messages
        if not selection.unique or _is_new([chosen, rejected], seen):
            yield {
                "prompt": chosen[: pair.shared],
                "chosen": chosen[pair.shared :],
                "rejected": rejected[pair.shared :],
                "chosen_reward": pair.chosen.reward,
                "rejected_reward": pair.rejected.reward,
            }
