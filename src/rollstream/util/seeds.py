"""Seeds, each derived from the run's seed and an identity, so that none depends on order, slicing or retries."""

import hashlib


def derive(*identity: int | str) -> int:
    """Hash an identity to a 62-bit seed, since every engine needs one that is well within a signed 64-bit integer."""
    return int.from_bytes(hashlib.blake2b(repr(identity).encode(), digest_size=8).digest(), "little") >> 2
