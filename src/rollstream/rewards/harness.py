"""`python harness.py ORDERS_FD REPORT_FD` runs one program and one test under limits. It imports nothing of ours.

The token is reported only after the test's last line, so a program that exits early, even with status 0, has failed.
"""

import json
import os
import resource
import signal
import sys
import types
from contextlib import suppress


def main(orders_fd: int, report_fd: int) -> None:
    with open(orders_fd, "rb") as file:
        orders = json.load(file)
    for limit, most in (
        (resource.RLIMIT_DATA, orders["memory"]),
        (resource.RLIMIT_FSIZE, orders["output"]),
        (resource.RLIMIT_CPU, int(orders["seconds"]) + 5),  # Ends what is left if the scorer is killed meanwhile.
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError, OSError):  # A lower limit is in force, or the system has no such limit.
            resource.setrlimit(limit, (most, most))
    # Beside a test, the program is a module, so that its `if __name__ == "__main__"` part does not run.
    module = types.ModuleType("__main__" if orders["test"] is None else "solution")
    sys.modules[module.__name__], sys.argv = module, ["solution.py"]
    os.write(report_fd, b"started ")
    signal.setitimer(signal.ITIMER_REAL, orders["seconds"])
    exec(compile(orders["program"], "solution.py", "exec"), vars(module))
    if orders["test"] is not None:
        exec(compile(orders["test"], "test.py", "exec"), vars(module))
        os.write(report_fd, orders["token"].encode())
        os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
