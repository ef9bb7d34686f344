"""The types that travel between processes and are stored in Redis and the archive: msgspec structs, never pickle."""

from rollstream.wire.codec import decode_group, decode_task, encode_group, encode_task
from rollstream.wire.experience import Experience, Floats, Group, Ids, Span
from rollstream.wire.task import Kind, Message, Sampling, Task

__all__ = [
    "Experience",
    "Floats",
    "Group",
    "Ids",
    "Kind",
    "Message",
    "Sampling",
    "Span",
    "Task",
    "decode_group",
    "decode_task",
    "encode_group",
    "encode_task",
]
