"""How progress is shown: redrawn in a terminal, and a line now and then anywhere else."""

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

_BAR = 20
_LINE_ON_CHANGE = 5.0
_LINE_AT_LEAST = 60.0
_COLOURS = {"running": "dim", "idle": "dim", "starting": "cyan", "paused": "yellow", "stalled": "red"}


@contextmanager
def progress(pace: Pace) -> Iterator[Callable[[RunStatus], None]]:
    """Yields the function to show each account with."""
    console, began = Console(stderr=True), time.monotonic()
    said_at, said = -_LINE_AT_LEAST, ""

    def draw(account: RunStatus) -> None:
        done, seconds = _filled(account), int(time.monotonic() - began)
        clock = f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
        bar = "━" if console.encoding.startswith("utf") else "="
        figures = Text.assemble((bar * done, "green"), ("-" * (_BAR - done), "dim"), " ", _figures(account, pace))
        figures.truncate(console.width, overflow="ellipsis")
        sentence = Text(f"{clock}  {_sentence(account)}", _COLOURS.get(account["state"], ""))
        live.update(Group(figures, sentence), refresh=True)

    def write(account: RunStatus) -> None:
        nonlocal said_at, said
        news = f"{account['state']} {account['submitted']} {account['pending']}"
        if time.monotonic() - said_at >= (_LINE_AT_LEAST if news == said else _LINE_ON_CHANGE):
            said_at, said = time.monotonic(), news
            print(f"{_figures(account, pace)} | {_sentence(account)}", file=sys.stderr)

    with Live(console=console, transient=True, auto_refresh=False) as live:
        yield draw if console.is_terminal and not console.is_dumb_terminal else write


def _filled(account: RunStatus) -> int:
    return int(_BAR * (account["submitted"] - account["pending"]) // max(account["submitted"], 1))


def _sentence(account: RunStatus) -> str:
    return printable(one_line(account["waiting_for"], 400))


def _figures(account: RunStatus, pace: Pace) -> str:
    total, dead = account["submitted"], account["outcomes"]["dead"]
    parts = [f"{total - account['pending']:,}/{total:,} tasks{'' if account['ended'] else ' so far'}"]
    if dead:
        parts.append(f"{dead:,} dead")
    if account["trainer"]:
        parts.append(f"step {account['acked']:,} trained")
    if account["mean_reward"] is not None:
        parts.append(f"reward {account['mean_reward']:.2f}")
    if pace.rate:
        parts.append(f"{pace.rate:,.0f} tokens/s")
    if (left := pace.seconds_left(account)) is not None:
        parts.append(f"{duration(left)} left")
    return " | ".join(parts)
