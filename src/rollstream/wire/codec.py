"""Encodes and decodes tasks and groups. A payload is a byte for its type, one for its format, and then MessagePack.

An array is a MessagePack extension whose code names its type and whose data is its little-endian buffer, so decoding
makes read-only numpy views and copies nothing. An experience stored with no prompt shares that of the group's first.
"""

from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec.msgpack import Decoder, Encoder, Ext

from rollstream.errors import FormatError, InputError
from rollstream.util import formats
from rollstream.wire.experience import NO_IDS, Experience, Group
from rollstream.wire.task import Task

T = TypeVar("T")

_TYPES = [np.dtype(name) for name in ("<i4", "<f4", "?", "<i8", "<f8", "<f2", "u1", "<i2", "i1")]
_CODES = {dtype: code for code, dtype in enumerate(_TYPES)}
# This is added to the code of an array that is not flat. Such an array's data starts with its rank and shape as uint32.
_SHAPED = 64
_SAMPLING_SINCE_2 = ("stop", "min_p", "repetition_penalty")


def _pack_array(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        if isinstance(value, np.generic):
            return value.item()
        raise TypeError(f"a {type(value).__name__} cannot be stored; use numbers, text, lists, dicts or numpy arrays")
    code = _CODES.get(value.dtype)
    if code is None:
        raise TypeError(f"an array of {value.dtype} cannot be stored")
    if value.ndim == 1:
        return Ext(code, np.ascontiguousarray(value).data)
    return Ext(code + _SHAPED, np.array([value.ndim, *value.shape], "<u4").tobytes() + value.tobytes())


def _view_array(code: int, data: memoryview) -> Any:
    if code < _SHAPED:
        return np.frombuffer(data, _TYPES[code])
    rank = int.from_bytes(data[:4], "little")
    shape = np.frombuffer(data, "<u4", rank, 4)
    return np.frombuffer(data[4 + 4 * rank :], _TYPES[code - _SHAPED]).reshape(shape)


def _require_array(_: type, value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        raise TypeError("expected an array")
    return value


_encoder = Encoder(enc_hook=_pack_array)
_tasks = Decoder(Task, ext_hook=_view_array)
_groups = Decoder(Group, ext_hook=_view_array, dec_hook=_require_array)


def _encode(tag: bytes, value: object, what: str, version: int = formats.PAYLOAD.version) -> bytes:
    try:
        return b"%b%c%b" % (tag, version, _encoder.encode(value))
    except (TypeError, OverflowError, UnicodeError, RecursionError) as error:
        raise InputError(f"{what}: {error}") from None


def _decode(tag: bytes, decoder: "Decoder[T]", data: bytes | memoryview) -> T:
    if len(data) < 2 or data[:1] != tag:
        raise FormatError("this is not a rollstream payload of the expected kind")
    formats.PAYLOAD.check(data[1], "a payload")
    try:
        return decoder.decode(memoryview(data)[2:])
    except (msgspec.DecodeError, ValueError, IndexError) as error:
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
    return _encode(b"T", _without_derived_messages(task), f"task {task.id!r}", 2 if is_new else 1)


def decode_task(data: bytes | memoryview) -> Task:
    return _decode(b"T", _tasks, data)


def _make_floats(experience: Experience) -> None:
    """Convert the reward and the metrics to floats, since users' code assigns them.

    A value such as True would otherwise be stored as it is, and decoding would refuse it as not a number.
    """
    if experience.reward is not None:
        experience.reward = float(experience.reward)
    if experience.metrics:
        experience.metrics = {str(name): float(value) for name, value in experience.metrics.items()}


def encode_group(group: Group) -> bytes:
    stored: list[Experience] = []
    first = group.experiences[0].prompt_ids if group.experiences else NO_IDS
    for experience in group.experiences:
        prompt = experience.prompt_ids
        if not len(prompt):
            raise InputError(f"an experience of task {group.task_id!r} has no prompt tokens")
        shared = bool(stored) and (prompt is first or np.array_equal(prompt, first))
        # `replace` builds the experience anew, which checks again any field that was assigned since.
        stored.append(copy := msgspec.structs.replace(experience, prompt_ids=NO_IDS if shared else prompt))
        try:
            _make_floats(copy)
        except (TypeError, ValueError) as error:
            raise InputError(f"a reward or a metric of task {group.task_id!r} is not a number: {error}") from None
    compact = msgspec.structs.replace(group, task=_without_derived_messages(group.task), experiences=stored)
    return _encode(b"G", compact, f"an experience of task {group.task_id!r}")


def decode_group(data: bytes | memoryview) -> Group:
    group = _decode(b"G", _groups, data)
    for experience in group.experiences:
        if not len(experience.prompt_ids):
            experience.prompt_ids = group.experiences[0].prompt_ids
    return group
