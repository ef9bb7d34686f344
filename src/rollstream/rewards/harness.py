"""The child process of the `code` reward, which runs one program and one test under resource limits.

It is run as `python harness.py JOB_FD REPORT_FD`, and imports nothing of rollstream. It reports the job's token only
after the test's last line, so a program that exits early has failed, even with status 0.
"""

import json
import os
import resource
import signal
import sys
import types
from contextlib import suppress


def main(job_fd: int, report_fd: int) -> None:
    with open(job_fd, "rb") as file:
        job = json.load(file)
    for limit, value in (
        (resource.RLIMIT_DATA, job["memory"]),
        (resource.RLIMIT_FSIZE, job["output"]),
        (resource.RLIMIT_CPU, int(job["seconds"]) + 5),  # This ends the program if the scorer is killed meanwhile.
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError, OSError):  # A lower limit is in force, or the system has no such limit.
            resource.setrlimit(limit, (value, value))
    # With a test, the program runs as an imported module, so that its `if __name__ == "__main__"` part does not run.
    module = types.ModuleType("__main__" if job["test"] is None else "solution")
    sys.modules[module.__name__], sys.argv = module, ["solution.py"]
    os.write(report_fd, b"started ")
    signal.setitimer(signal.ITIMER_REAL, job["seconds"])
    exec(compile(job["program"], "solution.py", "exec"), vars(module))
    if job["test"] is not None:
        exec(compile(job["test"], "test.py", "exec"), vars(module))
        os.write(report_fd, job["token"].encode())
        os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
