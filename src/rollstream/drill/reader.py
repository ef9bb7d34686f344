"""The drill's stand-in for a trainer, run with `python -m`. If killed, it resumes from its last checkpoint."""

import sys
import time
from pathlib import Path

from rollstream.client.connect import connect
from rollstream.drill import event_log

# The reader acknowledges steps before it checkpoints them, so most kills rewind it to steps that have left Redis.
_SAVE_EVERY = 4


def main(config: Path) -> None:
    readings = event_log.readings(config.parent)
    saved = [entry.state for entry in readings.read_new() if isinstance(entry, event_log.Saved)]
    readings.add(event_log.Resumed())
    with connect(config, timeout=120) as run:
        reader = run.reader()
        reader.load_state_dict(saved[-1]) if saved else readings.add(event_log.Saved(reader.state_dict()))
        for step in reader.steps():
            readings.add(event_log.Taken(step.number, [event_log.digest(group) for group in step.groups], time.time()))
            step.ack()
            if step.number % _SAVE_EVERY == 0:
                readings.add(event_log.Saved(reader.state_dict()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
