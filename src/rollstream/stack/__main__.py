"""`python -m rollstream.stack ROLE NAME` runs one service for a supervisor."""

import sys

from rollstream.util.tuning import tune_memory

if __name__ == "__main__":
    tune_memory()  # This comes first, since garbage collection would otherwise take a seventh of the imports' time.
    from rollstream.stack.services import main

    main(*sys.argv[1:])
