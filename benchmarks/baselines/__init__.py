"""Baselines: other ways to move the reference task from a producer to a reader, and their shared helpers.

Run each as `python -m benchmarks.baselines.NAME` from the repository's root. Its last line is a JSON object of lists,
with a value for each repeat. Trinity-RFT's environment imports this too, so rollstream is imported only where used.
"""

import argparse
import asyncio
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
SAMPLES, PROMPT_TOKENS, RESPONSE_TOKENS, VOCABULARY = 8, 256, 768, 150_000
QUESTION = "x" * PROMPT_TOKENS


def parser(description: str | None, tasks: int | None) -> argparse.ArgumentParser:
    """Return an argument parser with the options that the baselines share. `tasks` is the default of `--tasks`."""
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    result.add_argument("--tasks", type=positive, default=tasks, help="tasks in each repeat")
    result.add_argument("--repeats", type=positive, default=3)
    return result


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


class Meter:
    """Collects the rate and the CPU cost of each repeat."""

    def __init__(self, prefix: str = "") -> None:
        self._rates: list[float] = []
        self._costs: list[float] = []
        self.figures = {f"{prefix}tasks_per_s": self._rates, f"{prefix}cpu_s_per_1000": self._costs}

    @contextmanager
    def repeat(self, tasks: int) -> Iterator[None]:
        used, began = cpu_seconds(), time.perf_counter()
        yield
        self._rates.append(round(tasks / (time.perf_counter() - began), 2))
        self._costs.append(round((cpu_seconds() - used) * 1000 / tasks, 3))


def _process_tree() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds(processes: Sequence[psutil.Process] = ()) -> float:
    """Return the CPU time of some processes, by default this one and all its descendants.

    Children that have exited, such as Redis's forks, are included.
    """
    seconds = 0.0
    for process in processes or _process_tree():
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


async def idle_shares() -> list[float]:
    """Measure the percent of a core that this process and its descendants use once settled, in three windows."""
    await asyncio.sleep(10)
    processes, shares = _process_tree(), []
    for _ in range(3):
        used, began = cpu_seconds(processes), time.perf_counter()
        await asyncio.sleep(15)
        shares.append(100 * (cpu_seconds(processes) - used) / (time.perf_counter() - began))
    return shares


@contextmanager
def scratch() -> Iterator[Path]:
    """Yield a temporary folder whose path is short enough for sockets.

    It is not in /tmp, which may be in memory, where a sync costs nothing.
    """
    with tempfile.TemporaryDirectory(prefix="rs-", dir="/var/tmp") as folder:
        yield Path(folder)


@contextmanager
def child(command: Sequence[str], environment: Mapping[str, str], log: Path) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a process that can import this package. On exit, kill it and all that it started."""
    from rollstream.stack.supervision import processes

    paths = os.pathsep.join(filter(None, [str(ROOT), environment.get("PYTHONPATH")]))
    process = processes.spawn(command, {**environment, "PYTHONPATH": paths}, log)
    try:
        yield process
    finally:
        processes.kill(processes.family(process.pid))
        process.wait()


def wait_for(ready: Callable[[], object], process: "subprocess.Popen[bytes]", log: Path, timeout: float = 300) -> None:
    """Poll `ready` until it is true. Exit with the end of `log` if the process ends or the timeout passes first."""
    deadline = time.monotonic() + timeout
    while not ready():
        if process.poll() is not None or time.monotonic() > deadline:
            raise SystemExit(f"a process ended or ran out of time:\n{log.read_text(errors='replace')[-6000:]}")
        time.sleep(0.1)


@contextmanager
def redis_server(folder: Path, durable: bool) -> Iterator[str]:
    """Start a server with the settings of rollstream's embedded one, and yield its URL."""
    from rollstream.stack.embedded import server_command

    socket, log = folder / "redis.sock", folder / "redis.log"
    with child(server_command(folder / "data", socket, durable=durable), os.environ, log) as process:
        wait_for(socket.exists, process, log)
        yield f"unix://{socket}"
