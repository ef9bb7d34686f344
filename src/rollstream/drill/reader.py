"""The drill's stand-in for a trainer, run with `python -m`.

It publishes weights after each step. If it is killed it resumes from its last checkpoint, and on request it goes back
to the one before.
"""

import sys
import time
from pathlib import Path
from typing import Any

from rollstream.client.connect import connect
from rollstream.client.run import Run
from rollstream.drill import event_log
from rollstream.weights.publisher import Delivery

# The reader acknowledges steps before it checkpoints them, so most kills rewind it to steps that have left Redis.
_SAVE_EVERY = 4
_DELIVERIES: tuple[Delivery, ...] = ({}, {"in_flight": True}, {"in_flight": True, "rolling": True})


def restore_request(folder: Path) -> Path:
    """Return the file that asks the reader to go back. The reader removes it once it has."""
    return folder / "restore"


class _Trainer:
    """A training loop that writes down all that it receives and does."""

    def __init__(self, run: Run, folder: Path) -> None:
        self._run, self._reader = run, run.reader()
        self._log, self._request = event_log.readings(folder), restore_request(folder)
        self._checkpoints: list[dict[str, Any]] = []
        for entry in self._log.read_new():
            if isinstance(entry, event_log.Saved):
                self._checkpoints.append(entry.state)
            elif isinstance(entry, event_log.Resumed):
                del self._checkpoints[len(self._checkpoints) - entry.discarded :]

    def train(self) -> None:
        self._restore(discard=0)
        while self._train_until_asked():
            self._restore(discard=min(1, len(self._checkpoints)))
            self._request.unlink()

    def _train_until_asked(self) -> bool:
        """Train until a restore is requested, and return False if the data ends first."""
        for step in self._reader.steps():
            self._log.add(event_log.Taken(step.number, [event_log.digest(group) for group in step.groups], time.time()))
            self._publish(step.number, wait=step.number % _SAVE_EVERY == 0)
            step.ack()
            if step.number % _SAVE_EVERY == 0:
                self._checkpoints.append(self._reader.state_dict())
                self._log.add(event_log.Saved(self._checkpoints[-1]))
            if self._request.exists():
                return True
        return False

    def _restore(self, discard: int) -> None:
        """Throw away the latest `discard` checkpoints, and go back to the one before them, or else to the start."""
        self._log.add(event_log.Resumed(discard))
        del self._checkpoints[len(self._checkpoints) - discard :]
        state = self._checkpoints[-1] if self._checkpoints else None
        self._reader.load_state_dict(state)
        self._publish(state["step"] if state else 0, wait=True)

    def _publish(self, step: int, *, wait: bool) -> None:
        self._log.add(event_log.Publishing(step))
        publication = self._run.publish_weights(None, step=step, wait=False, **_DELIVERIES[step % len(_DELIVERIES)])
        self._log.add(event_log.Announced(publication.version))
        if wait:
            publication.wait()


def main(config: Path) -> None:
    with connect(config, timeout=120) as run:
        _Trainer(run, config.parent).train()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
