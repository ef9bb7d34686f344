"""`python parent_death_signal.py PARENT_PID COMMAND...` executes COMMAND, which Linux kills if its parent dies.

COMMAND takes over this process, so the supervisor has the service's own process id and exit status, and decides how
long it may take to stop. util/process_guard.py, for a user's command, stays as its parent and allows it only 1 s.

This file is run by path, with no site packages, and so imports nothing from rollstream.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(sys.argv[1]):
        sys.exit(1)
    os.execv(sys.argv[2], sys.argv[2:])
