"""Plots tasks per second from a benchmark's `--out` file: `python -m benchmarks.plot FIGURES.json > plot.svg`."""

import json
import sys
from pathlib import Path

from benchmarks.harness import Figures
from benchmarks.targets import best

_OURS, _THEIRS = "#2563eb", "#9ca3af"
# Each bar has a label, a colour, and a pattern for the figures of which the best is drawn.
_BARS = [
    ("In memory: bare path, no features", _THEIRS, "bare_memory.tasks_per_s"),
    ("In memory: rollstream", _OURS, "memory.tasks_per_s"),
    ("In memory: one RQ job a task", _THEIRS, "rq_jobs.tasks_per_s"),
    ("In memory: Trinity-RFT 0.6.0", _THEIRS, "trinity_*.memory_tasks_per_s"),
    ("Every write synced: bare path", _THEIRS, "bare_durable.tasks_per_s"),
    ("Every write synced: rollstream", _OURS, "durable.tasks_per_s"),
    ("A copy in SQLite: Trinity-RFT 0.6.0", _THEIRS, "trinity_*.default_tasks_per_s"),
]


def draw(figures: Figures) -> str:
    bars = [(label, colour, rate) for label, colour, pattern in _BARS if (rate := best(figures, pattern)) > 0]
    scale = 400 / max(rate for _, _, rate in bars)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{50 + 28 * len(bars)}" font-family="sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="24" font-size="15" font-weight="bold">No-op reference tasks a second</text>',
    ]
    for row, (label, colour, rate) in enumerate(bars):
        top, width = 40 + 28 * row, rate * scale
        lines += [
            f'<text x="250" y="{top + 15}" font-size="13" text-anchor="end">{label}</text>',
            f'<rect x="260" y="{top}" width="{width:.0f}" height="20" fill="{colour}"/>',
            f'<text x="{266 + width:.0f}" y="{top + 15}" font-size="13">{rate:,.0f}</text>',
        ]
    return "\n".join([*lines, "</svg>"])


if __name__ == "__main__":
    print(draw(json.loads(Path(sys.argv[1]).read_text())))
