"""The drill's stand-in for a trainer, run with `python -m`.

It publishes weights after each step. If it is killed it resumes from its last checkpoint, and on request it goes back
to the one before. Its arguments are the config, after `--episodes` in the episode drill.
"""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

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

    def __init__(self, run: Run, folder: Path, episodes: bool) -> None:
        self._run, self._reader, self._episodes = run, run.reader(), episodes
        # Only the built-in `sim` engine takes a publication without weights.
        self._weights = _write_weights(folder / "weights") if episodes else None
        # An update between requests would hold an engine for as long as its longest reply.
        self._deliveries = [each for each in _DELIVERIES if each.get("in_flight") or not episodes]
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
            groups = [event_log.digest(group, transcripts=self._episodes) for group in step.groups]
            self._log.add(event_log.Taken(step.number, groups, time.time()))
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
        delivery = self._deliveries[step % len(self._deliveries)]
        publication = self._run.publish_weights(self._weights, step=step, wait=False, **delivery)
        self._log.add(event_log.Announced(publication.version))
        if wait:
            publication.wait()


def _write_weights(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    save_file({"weight": np.zeros(1, np.float32)}, folder / "model.safetensors")
    return folder


def main(config: Path, episodes: bool) -> None:
    with connect(config, timeout=120) as run:
        _Trainer(run, config.parent, episodes).train()


if __name__ == "__main__":
    main(Path(sys.argv[-1]), "--episodes" in sys.argv[1:-1])
