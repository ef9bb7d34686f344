"""The records of published weight versions in Redis."""
