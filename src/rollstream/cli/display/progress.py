"""Shows a run's progress: as a bar that is redrawn in a terminal, and as an occasional line anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from rollstream.cli.display.pace import Pace
from rollstream.monitoring.status import RunStatus
from rollstream.util.formatting import duration, one_line
from rollstream.util.logs import printable

_BAR_WIDTH = 20
_INTERVAL_IF_CHANGED = 5.0
_INTERVAL_IF_UNCHANGED = 60.0
_COLOURS = {"running": "dim", "idle": "dim", "starting": "cyan", "paused": "yellow", "stalled": "red"}


@contextmanager
def progress(pace: Pace) -> Iterator[Callable[[RunStatus], None]]:
    """Yield a function that displays the progress in each status that it is given, and each kind of warning once."""
    console, began = Console(stderr=True), time.monotonic()
    printed_at, printed = -_INTERVAL_IF_UNCHANGED, ""
    warned: set[str] = set()

    def draw(status: RunStatus) -> None:
        done, seconds = _filled_cells(status), int(time.monotonic() - began)
        clock = f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
        bar = "━" if console.encoding.startswith("utf") else "="
        figures = Text.assemble((bar * done, "green"), ("-" * (_BAR_WIDTH - done), "dim"), " ", _figures(status, pace))
        figures.truncate(console.width, overflow="ellipsis")
        sentence = Text(f"{clock}  {_sentence(status)}", _COLOURS.get(status["state"], ""))
        live.update(Group(figures, sentence), refresh=True)

    def write(status: RunStatus) -> None:
        nonlocal printed_at, printed
        current = f"{status['state']} {status['submitted']} {status['pending']}"
        if time.monotonic() - printed_at >= (_INTERVAL_IF_UNCHANGED if current == printed else _INTERVAL_IF_CHANGED):
            printed_at, printed = time.monotonic(), current
            print(f"{_figures(status, pace)} | {_sentence(status)}", file=sys.stderr)

    def show(status: RunStatus) -> None:
        new = [warning for warning in status["warnings"] if warning["kind"] not in warned]
        for warning in new:
            warned.add(warning["kind"])
            console.print(Text(printable(f"warning: {warning['message']}"), "yellow"), soft_wrap=True)
        (draw if console.is_terminal and not console.is_dumb_terminal else write)(status)

    with Live(console=console, transient=True, auto_refresh=False) as live:
        yield show


def _filled_cells(status: RunStatus) -> int:
    return int(_BAR_WIDTH * (status["submitted"] - status["pending"]) // max(status["submitted"], 1))


def _sentence(status: RunStatus) -> str:
    return printable(one_line(status["waiting_for"], 500))


def _figures(status: RunStatus, pace: Pace) -> str:
    total, dead = status["submitted"], status["outcomes"]["dead"]
    parts = [f"{total - status['pending']:,}/{total:,} tasks{'' if status['ended'] else ' so far'}"]
    if dead:
        parts.append(f"{dead:,} dead")
    if status["trainer"]:
        parts.append(f"step {status['acked']:,} trained")
    if status["mean_reward"] is not None:
        parts.append(f"reward {status['mean_reward']:.2f}")
    if pace.rate:
        parts.append(f"{pace.rate:,.0f} tokens/s")
    if (left := pace.seconds_left(status)) is not None:
        parts.append(f"{duration(left)} left")
    return " | ".join(parts)
