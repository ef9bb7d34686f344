"""Encodes and decodes tasks and groups. A payload is a byte for its type, one for its format, and then MessagePack.

Arrays are raw buffers, so decoding makes read-only numpy views of the payload. An experience stored with no prompt
shares that of the group's first.

A group that is large, or whose experiences overlap, has format 3: the sizes of three MessagePack parts, those parts,
and then the data of its arrays. The parts are a table of the arrays, a tree of the messages (`wire/sharing/` has both)
and the rest of the group. Any other group keeps format 2, which is faster to handle.

Format 4 is laid out as format 3. It marks a task or a group that has media, `input_arrays` or `top_logprobs`.
"""

import struct
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec.msgpack import Decoder, Encoder

from rollstream.errors import FormatError, InputError
from rollstream.util import formats
from rollstream.wire.experience import NO_IDS, Experience, Group
from rollstream.wire.media import is_image
from rollstream.wire.messages import with_media
from rollstream.wire.sharing import arrays
from rollstream.wire.sharing.messages import MessageTree, give_messages, take_messages
from rollstream.wire.task import Task

T = TypeVar("T")
Payload = bytes | bytearray | memoryview

_SAMPLING_SINCE_2 = ("stop", "min_p", "repetition_penalty")
_IN_PARTS = (b"\x03", b"\x04")
_PART_SIZES = struct.Struct("<QQQ")
_PADDED_FROM, _PADDING = 8 << 20, 64 << 10
"""From this many bytes of arrays on, they start at a multiple of `_PADDING`.

Adding advantages to such a group then moves none of them, and the store has only its first pieces to write again.
"""
_ENCODING_ERRORS = (TypeError, OverflowError, UnicodeError, RecursionError)


_encoder = Encoder(enc_hook=arrays.pack_inline)
_tasks = Decoder(Task, ext_hook=arrays.view_inline)
_groups = Decoder(Group, ext_hook=arrays.view_inline, dec_hook=arrays.require_type)
_tables = Decoder(list[arrays.StoredArray])


def _decode(tag: bytes, data: Payload, decode: Callable[[memoryview], T]) -> T:
    if len(data) < 2 or data[:1] != tag:
        raise FormatError("this is not a rollstream payload of the expected kind")
    formats.PAYLOAD.check(data[1], "a payload")
    try:
        return decode(memoryview(data).toreadonly()[2:])
    except (msgspec.DecodeError, struct.error, ValueError, IndexError, OverflowError) as error:
        raise FormatError(f"a payload is not well formed: {error}") from None


def _without_derived_messages(task: Task) -> Task:
    """Return the task without its `messages` if decoding will derive them from its prompt."""
    if task.prompt is None or task.messages != [{"role": "user", "content": task.prompt}]:
        return task
    task = msgspec.structs.replace(task)
    task.messages = []
    return task


def encode_task(task: Task) -> bytes:
    # A task that format 1 can hold keeps that format, since a batch that is submitted again must have the same bytes.
    is_new = task.tools or task.chat_template_kwargs or any(name in task.sampling for name in _SAMPLING_SINCE_2)
    version = 4 if "top_logprobs" in task.sampling else 2 if is_new else 1

    def pack(value: Any) -> Any:
        nonlocal version
        version = 4 if is_image(value) else version
        return arrays.pack_inline(value)

    try:
        task = _without_derived_messages(task)
        if isinstance(task.messages, list) and (messages := with_media(task.messages)) != task.messages:
            task = msgspec.structs.replace(task, messages=messages)
        body = msgspec.msgpack.encode(task, enc_hook=pack)
        return b"T%c%b" % (version, body)
    except (*_ENCODING_ERRORS, InputError) as error:
        raise InputError(f"task {task.id!r}: {error}") from None


def decode_task(data: Payload) -> Task:
    return _decode(b"T", data, _tasks.decode)


def _make_floats(experience: Experience) -> None:
    """Convert the reward and the metrics to floats, since users' code assigns them.

    A value such as True would otherwise be stored as it is, and decoding would refuse it as not a number.
    """
    if experience.reward is not None:
        experience.reward = float(experience.reward)
    if experience.metrics:
        experience.metrics = {str(name): float(value) for name, value in experience.metrics.items()}


def new_buffer(size: int) -> memoryview:
    """Return zeroed memory for a payload. numpy asks for huge pages, which fill ten times as fast as a bytearray's."""
    return np.zeros(size, np.uint8).data


def encode_group(group: Group) -> bytes:
    """Return a group's payload as bytes."""
    return bytes(payload_of(group))


def payload_of(group: Group) -> Payload:
    """Return a group's payload. Beyond a group's first megabyte of arrays, that is the only copy made of them."""
    stored: list[Experience] = []
    first = group.experiences[0].prompt_ids if group.experiences else NO_IDS
    for experience in group.experiences:
        prompt = experience.prompt_ids
        if not len(prompt):
            raise InputError(f"an experience of task {group.task_id!r} has no prompt tokens")
        if experience.input_arrays:  # The copy below may have no prompt to check these against.
            experience.check()
        shared = bool(stored) and (prompt is first or np.array_equal(prompt, first))
        # `replace` builds the experience anew, which checks again any field that was assigned since.
        stored.append(copy := msgspec.structs.replace(experience, prompt_ids=NO_IDS if shared else prompt))
        try:
            _make_floats(copy)
        except (TypeError, ValueError) as error:
            raise InputError(f"a reward or a metric of task {group.task_id!r} is not a number: {error}") from None
    compact = msgspec.structs.replace(group, task=_without_derived_messages(group.task), experiences=stored)
    writer = arrays.ArrayWriter()
    encode = Encoder(enc_hook=writer.pack).encode
    try:
        writer.share(stored)
        tree = take_messages(stored, encode)
        body = encode(compact)
        is_new = writer.media or any(one.input_arrays or one.sampling.top_logprobs for one in stored)
        if not tree and not writer.table and not is_new:
            return b"G\x02" + body
        return _join_parts(4 if is_new else 3, body, encode(tree), writer)
    except _ENCODING_ERRORS as error:
        raise InputError(f"an experience of task {group.task_id!r}: {error}") from None


def _join_parts(version: int, body: bytes, tree: bytes, writer: arrays.ArrayWriter) -> Payload:
    def head(gap: int) -> bytes:
        table = _encoder.encode([msgspec.structs.replace(one, offset=gap + one.offset) for one in writer.table])
        return b"".join((b"G%c" % version, _PART_SIZES.pack(len(table), len(tree), len(body)), table, tree, body))

    # With a gap of `_PADDING` or more, every offset takes the same bytes in the table, whatever the gap.
    gap = _PADDING + -_aligned(len(head(_PADDING))) % _PADDING if writer.size >= _PADDED_FROM else 0
    parts = head(gap)
    start = _aligned(len(parts)) + gap
    payload = new_buffer(start + writer.size)
    payload[: len(parts)] = parts
    writer.write(payload[start:])
    return payload.toreadonly()


def _aligned(offset: int) -> int:
    return offset + -offset % arrays.ALIGNMENT


def _decode_parts(data: memoryview) -> Group:
    ends = list(accumulate(_PART_SIZES.unpack_from(data), initial=_PART_SIZES.size))
    table, tree, body = (data[start:end] for start, end in pairwise(ends))
    # The arrays are aligned within the whole payload, which has two bytes before `data`.
    reader = arrays.ArrayReader(_tables.decode(table), data[_aligned(2 + ends[-1]) - 2 :])
    group = msgspec.msgpack.decode(body, type=Group, ext_hook=reader.view, dec_hook=arrays.require_type)
    if messages := msgspec.msgpack.decode(tree, type=MessageTree | None, ext_hook=reader.view):
        give_messages(messages, group.experiences)
    return group


def copied_bytes(data: Payload) -> int:
    """Return how many bytes of arrays `decode_group` would copy. For branching prompts that is far more than `data`."""

    def in_table(parts: memoryview) -> int:
        size = _PART_SIZES.unpack_from(parts)[0]
        return arrays.copied_bytes(_tables.decode(parts[_PART_SIZES.size :][:size]))

    return _decode(b"G", data, in_table) if bytes(data[1:2]) in _IN_PARTS else 0


def decode_group(data: Payload) -> Group:
    """Return the group in a payload. Its arrays are views, so a `bytearray` must not be changed afterwards."""
    group = _decode(b"G", data, _decode_parts if bytes(data[1:2]) in _IN_PARTS else _groups.decode)
    for experience in group.experiences:
        if not len(experience.prompt_ids):
            experience.prompt_ids = group.experiences[0].prompt_ids
    return group
