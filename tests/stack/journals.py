"""Reads the journals of a live run from its embedded Redis, so that a test can wait until some work is durable."""

from pathlib import Path
from urllib.parse import urlsplit

import redis

from rollstream.cluster.address import read_address
from rollstream.config import load_config
from rollstream.episodes.journal.entries import Chunk, decode_batches
from rollstream.store.keys import Key, prefix
from rollstream.wire.tokens import Tokens


def journals(config_path, *overrides):
    """Return the entries of each running sample's journal. There are none while the run's Redis is not up."""
    config = load_config(config_path, list(overrides))
    if not (address := read_address(config)).redis:
        return []
    # The run's TCP address may be that of a private network, and then means another host to this process.
    socket, password = Path(address.supervisor).with_name("redis.sock"), urlsplit(address.redis).password
    with redis.Redis(unix_socket_path=str(socket), password=password, protocol=2) as client:
        fields = client.hgetall(prefix(config.name) + Key.EPISODES)
    data = {}
    for name in sorted(fields, key=lambda name: [int(part) for part in name.split(b":")]):
        seq, sample, *piece = name.split(b":")
        data[seq, sample] = data.get((seq, sample), b"") + (fields[name] if piece else b"")
    return [[entry for _, entries in decode_batches(each) for entry in entries] for each in data.values()]


def replies(entries):
    """Return what a journal has of each reply, in order. One that is not finished has no `finish_reason`."""
    chunks = {}
    for entry in entries:
        if isinstance(entry, Chunk):
            chunks.setdefault(entry.key, []).append(entry.tokens)
    return [Tokens.join(each) for each in chunks.values()]
