"""An outside agent's calls as results in its sample's journal, from which any runner rebuilds the turns.

A workflow makes its calls again on a rerun, and an agent does not. So these records have a turn's prompt too.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollstream.engines.protocol import Completion
from rollstream.episodes.recorder import Turn
from rollstream.rendering.formats.protocol import ParsedReply
from rollstream.rendering.tool_calls import Tools
from rollstream.util import formats
from rollstream.wire import Message, Sampling, Span
from rollstream.wire.messages import with_media
from rollstream.wire.sharing.arrays import as_json

_StoredArrays = dict[str, tuple[str, list[int], bytes]]
"""The type, shape and data of each of a reply's named arrays."""


class _CallRecord(msgspec.Struct):
    """One call. A call that got no reply has no `messages`."""

    format: int
    overflow: bool = msgspec.field(default=False, name="filled")
    """Up to format 2: whether the call got no reply because the context was full."""
    overflowed: list[int] = []
    """For a call that got no reply, the calls so far after whose turns no further reply would fit."""
    parent: int = 0
    messages: list[Message] = []
    """The messages that follow the parent's, with each image as a data URL."""
    tools: Tools = None
    bridge_ids: bytes = msgspec.field(default=b"", name="between")
    ids: bytes = b""
    logprobs: bytes = b""
    finish_reason: str = ""
    spans: list[Span] = []
    sampling: Sampling = Sampling()
    text: str = ""
    template_kwargs: Mapping[str, Any] = {}
    parsed: ParsedReply | None = None
    """The reply's parts. Format 1 has none."""
    arrays: _StoredArrays = {}
    input_arrays: _StoredArrays = {}
    id: str = ""
    """The id by which the agent knows the reply. Up to format 4 there is none."""
    system: str | None = None


def encode_turn(turn: Turn, parent: int) -> bytes:
    """Encode a call that got a reply. `parent` is the number of the call that it extends, or 0."""
    return msgspec.json.encode(_record_of(turn, parent), enc_hook=as_json)


def encode_refusal(overflowed: list[int]) -> bytes:
    """Encode a call that got no reply, with the numbers of the calls whose turns have `overflow` set."""
    return msgspec.json.encode(_CallRecord(formats.GATEWAY_RECORD.version, overflowed=overflowed))


def decode_turns(records: Mapping[int, bytes]) -> dict[int, Turn]:
    """Return the turn of each call that got a reply, by number. `records` must be in the order of the calls."""
    turns: dict[int, Turn] = {}
    overflowed: set[int] = set()
    for number, data in records.items():
        record = msgspec.json.decode(data, type=_CallRecord)
        formats.GATEWAY_RECORD.check(record.format, "a recorded call")
        if record.messages:
            turns[number] = _turn_of(record, turns[record.parent] if record.parent else None)
        elif record.overflow and turns:
            overflowed.add(max(turns))
        overflowed.update(record.overflowed)
    for number in overflowed & turns.keys():
        turns[number].overflow = True
    return turns


def _record_of(turn: Turn, parent: int) -> _CallRecord:
    completion = turn.completion
    return _CallRecord(
        formats.GATEWAY_RECORD.version,
        parent=parent,
        messages=turn.messages[len(turn.parent.messages) if turn.parent else 0 :],
        tools=None if turn.parent else turn.tools,
        bridge_ids=turn.bridge_ids.astype("<i4").tobytes(),
        ids=completion.ids.astype("<i4").tobytes(),
        logprobs=completion.logprobs.astype("<f4").tobytes(),
        finish_reason=completion.finish_reason,
        spans=completion.spans,
        sampling=turn.sampling,
        text=turn.text,
        template_kwargs=turn.template_kwargs,
        parsed=turn.parsed,
        arrays=_store(completion.arrays),
        input_arrays=_store(completion.input_arrays),
        id=turn.id,
        system=turn.system,
    )


def _store(arrays: Mapping[str, NDArray[Any]]) -> _StoredArrays:
    return {name: (array.dtype.str, list(array.shape), array.tobytes()) for name, array in arrays.items()}


def _load(stored: _StoredArrays) -> dict[str, NDArray[Any]]:
    return {name: np.frombuffer(data, kind).reshape(shape) for name, (kind, shape, data) in stored.items()}


def _turn_of(record: _CallRecord, parent: Turn | None) -> Turn:
    ids, logprobs = np.frombuffer(record.ids, "<i4"), np.frombuffer(record.logprobs, "<f4")
    content = record.messages[-1]["content"]
    return Turn(
        parent,
        [*(parent.messages if parent else ()), *with_media(record.messages)],
        parent.tools if parent else record.tools,
        record.template_kwargs,
        np.frombuffer(record.bridge_ids, "<i4"),
        Completion(ids, logprobs, record.finish_reason, record.spans, _load(record.arrays), _load(record.input_arrays)),
        record.sampling,
        record.text,
        record.parsed or ParsedReply(content, content),
        id=record.id,
        system=record.system,
    )
