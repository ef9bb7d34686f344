"""The drill's stand-in for a trainer, run as `python -m`. Like one, it goes back to its last checkpoint if killed."""

import sys
import time
from pathlib import Path

from rollstream.client.connect import connect
from rollstream.drill import trail


def main(config: Path) -> None:
    readings = trail.readings(config.parent)
    saved = [entry.state for entry in readings.news() if isinstance(entry, trail.Saved)]
    readings.add(trail.Resumed())
    with connect(config, timeout=120) as run:
        for step in run.reader().steps():
            if not saved or step.number > saved[-1]["step"]:
                readings.add(trail.Taken(step.number, [trail.digest(group) for group in step.groups], time.time()))
                readings.add(trail.Saved({"step": step.number}))
            step.ack()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
