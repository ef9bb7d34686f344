"""The exit statuses of a command that runs to its end. An error carries its own."""

DONE, FAILED, SOME_DEAD = 0, 1, 3
