"""Formats durations, sizes, counts and long text for people to read."""

import re

_REPEATED_TOKEN = re.compile(r"(<[^<>\s]{1,40}>|\[[A-Z_]{1,40}\])\1{3,}+")


def duration(seconds: float) -> str:
    whole = max(0, round(seconds))
    if whole < 120:
        return f"{whole} s"
    return f"{whole // 60} min" if whole < 7200 else f"{whole // 3600} h {whole // 60 % 60} min"


def size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:,.1f} GiB"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 task` or `1,024 tasks`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def with_runs_counted(text: str) -> str:
    """Write each run of one special token, such as an image's placeholders, as that token and its count."""
    return _REPEATED_TOKEN.sub(lambda run: f"{run[1]}\N{MULTIPLICATION SIGN}{len(run[0]) // len(run[1])} ", text)


def one_line(text: str, limit: int = 200) -> str:
    """Collapse whitespace, and truncate the text to `limit` characters."""
    flat = " ".join(text.split())
    return flat if len(flat) <= limit else flat[: limit - 3] + "..."
