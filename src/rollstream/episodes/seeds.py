"""Seeds. Each derives from the run's seed and an identity, so it depends on no order, slicing or retry."""

import hashlib


def derive(*identity: int | str) -> int:
    """A seed that fits a signed 64-bit integer with room to spare, as every engine needs."""
    return int.from_bytes(hashlib.blake2b(repr(identity).encode(), digest_size=8).digest(), "little") >> 2
