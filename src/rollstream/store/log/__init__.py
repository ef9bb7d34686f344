"""The log: the journal, the delivered groups and the steps, in Redis and in the archive."""
