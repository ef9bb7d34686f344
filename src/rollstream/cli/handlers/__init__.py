"""The work behind the larger commands, kept apart so that `--help` imports none of it."""
