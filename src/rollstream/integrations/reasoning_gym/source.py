"""Reads the rows of a `reasoning_gym:NAME` source from a process that generates them.

Some datasets iterate over sets of strings, whose order differs from process to process unless the hash seed is fixed
when Python starts. Others reseed the global `random`. In a process of their own, neither matters.
"""

import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Iterator

from rollstream.config.tasks import SourceConfig
from rollstream.integrations.reasoning_gym import generator
from rollstream.producers.sources.record import SourceRow, UnreadableError
from rollstream.util.formatting import counted

log = logging.getLogger(__name__)


def records(source: SourceConfig) -> Iterator[SourceRow]:
    """Yield a source's rows, which end only if its dataset runs out of questions. Raises UnreadableError."""
    settings = source.model_dump_json(include={"path", "args", "split", "system"})
    command = [sys.executable, "-P", "-m", generator.__name__, settings]
    env, number = os.environ | {"PYTHONHASHSEED": "0"}, 0
    # In its own session, the process does not get the Ctrl-C that asks a run to finish its work.
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=env, start_new_session=True
    ) as process:
        try:
            for number, line in enumerate(process.stdout or (), 1):
                if not line.endswith(b"\n"):
                    break
                if isinstance(row := json.loads(line), str):
                    raise UnreadableError(row)
                yield SourceRow(number, row)
            status = process.wait()
        finally:
            process.kill()
    if status == -signal.SIGPROF:
        raise UnreadableError(f"no new task came in {generator.CPU_SECONDS} s of CPU time: try other `args`")
    if status:
        raise UnreadableError(f"the process that generates its tasks ended with status {status}")
    if number:
        found = counted(number, "different question")
        log.warning("%s: its split %r ran out after %s", source.path, source.split or "train", found)
