"""The exit statuses of a command that runs to its end. An error has its own, as `exit_status`."""

DONE, FAILED, SOME_DEAD = 0, 1, 3
