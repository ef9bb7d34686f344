"""Other ways to move the reference task from a producer to a reader, and what their measurements share.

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
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("--tasks", type=positive, default=tasks, help="tasks in each repeat")
    made.add_argument("--repeats", type=positive, default=3)
    return made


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


def _family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds(processes: Sequence[psutil.Process] = ()) -> float:
    """By default of this process and all below it, with those that have ended, such as the forks of Redis."""
    seconds = 0.0
    for process in processes or _family():
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


async def idle_shares() -> list[float]:
    """The percent of a core that this process and all below it use once they have settled, in each of three spells."""
    await asyncio.sleep(10)
    processes, shares = _family(), []
    for _ in range(3):
        used, began = cpu_seconds(processes), time.perf_counter()
        await asyncio.sleep(15)
        shares.append(100 * (cpu_seconds(processes) - used) / (time.perf_counter() - began))
    return shares


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder with a path short enough for sockets. Not in /tmp, which may be memory, where a sync costs nothing."""
    with tempfile.TemporaryDirectory(prefix="rs-", dir="/var/tmp") as folder:
        yield Path(folder)


@contextmanager
def child(command: Sequence[str], environment: Mapping[str, str], log: Path) -> Iterator["subprocess.Popen[bytes]"]:
    """A process that can import this package, and that is ended with all that it started."""
    from rollstream.stack import processes

    paths = os.pathsep.join(filter(None, [str(ROOT), environment.get("PYTHONPATH")]))
    process = processes.spawn(command, {**environment, "PYTHONPATH": paths}, log)
    try:
        yield process
    finally:
        processes.kill(processes.family(process.pid))
        process.wait()


def wait_for(ready: Callable[[], object], process: "subprocess.Popen[bytes]", log: Path, timeout: float = 300) -> None:
    deadline = time.monotonic() + timeout
    while not ready():
        if process.poll() is not None or time.monotonic() > deadline:
            raise SystemExit(f"a process ended or ran out of time:\n{log.read_text(errors='replace')[-6000:]}")
        time.sleep(0.1)


@contextmanager
def redis_server(folder: Path, durable: bool) -> Iterator[str]:
    """The URL of a server with the settings of rollstream's embedded one."""
    from rollstream.stack.embedded import server_command

    socket, log = folder / "redis.sock", folder / "redis.log"
    with child(server_command(folder / "data", socket, durable=durable), os.environ, log) as process:
        wait_for(socket.exists, process, log)
        yield f"unix://{socket}"
