"""The process that generates a source's rows. It takes the source as JSON, and prints a line of JSON for each row.

The last line is a string instead, if there is an error to report.
"""

import hashlib
import json
import os
import random
import signal
import sys
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np

from rollstream.config.tasks import GYM, GYM_COLUMN, SourceConfig
from rollstream.errors import InputError, describe
from rollstream.integrations.reasoning_gym.entries import encode_entry

CPU_SECONDS = 120
"""How long the search for one task may take. Under some arguments, a dataset searches for ever."""
# Stored runs hold digests of their tasks, so the next three numbers must never change.
_BLOCK = 500
"""The size of each dataset that is made. Some datasets' entries depend on it, so it cannot follow the set's `limit`."""
_TEST_ONE_IN = 5
_MAX_MISSES = 1000
"""A set ends once this many entries in a row have brought it no new question."""
_DATED = {"time_intervals": ("start_time", "end_time")}
"""The metadata that holds today's date, with which a run could not resume tomorrow. No scorer reads it."""


def _split_of(digest: bytes) -> str:
    """Return the split of the question with this digest. No seed or argument can move a question to the other one."""
    return "train" if int.from_bytes(digest) % _TEST_ONE_IN else "test"


def rows(source: SourceConfig) -> Iterator[dict[str, Any]]:
    """Yield a row for each different question in the source's split. This reseeds the global generators."""
    # The import is here so that `main` can report a missing extra.
    from rollstream.integrations.reasoning_gym.datasets import SYSTEM_PROMPT, make_dataset

    name, args = source.path.removeprefix(GYM), dict(source.args)
    if type(first := args.pop("seed", 0)) is not int or not 0 <= first < 2**31:
        raise InputError(f"args.seed: must be a whole number from 0 to {2**31 - 1}, not {first!r}")
    system = [{"role": "system", "content": SYSTEM_PROMPT}] if source.system is None else []
    seen, misses = set[bytes](), 0
    for seed in count(first):
        # Some datasets draw from the global generators.
        random.seed(seed)
        np.random.seed(seed)
        if not (index := (seed - first) % _BLOCK):
            dataset = make_dataset(name, args | {"seed": seed}, _BLOCK)
        try:
            entry = dataset[index]
            for key in _DATED.get(name, ()):
                del entry["metadata"][key]
            packed = encode_entry(entry)
        except Exception as error:
            raise InputError(f"the dataset failed at seed {seed}: {describe(error)}") from None
        digest = hashlib.sha256(" ".join(entry["question"].split()).encode()).digest()[:12]
        if digest in seen or (source.split or "train") not in ("all", _split_of(digest)):
            if (misses := misses + 1) == _MAX_MISSES:
                return
            continue
        seen.add(digest)
        misses = 0
        yield {
            "id": str(seed),
            "messages": [*system, {"role": "user", "content": entry["question"]}],
            "reference": None if entry["answer"] is None else str(entry["answer"]),
            GYM_COLUMN: {"dataset": name, "args": json.dumps(args, sort_keys=True), "entry": packed},
        }


def main() -> None:
    # Some datasets print, so the rows get standard output to themselves.
    with open(os.dup(1), "w", buffering=1) as out:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            for row in rows(SourceConfig.model_validate_json(sys.argv[1])):
                print(json.dumps(row), file=out)
                signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        except InputError as error:
            print(json.dumps(str(error)), file=out)


if __name__ == "__main__":
    main()
