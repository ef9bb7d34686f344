"""Times a stack and a baseline in alternating rounds, so that the machine's drift reaches both alike.

Each side runs in processes of its own, which are suspended while the other side is timed. The baseline therefore pays
nothing for the upkeep of an idle stack.
"""

import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil

import rollstream as rs

_SETTLE_SECONDS = 2.0
"""The pause before each round, in which a resumed stack catches up on the timers that came due meanwhile."""


class Sample(NamedTuple):
    prompt: list[int]
    seed: int
    response: list[int]


class Round(NamedTuple):
    """The samples of one round, and the time that they took."""

    samples: list[Sample]
    seconds: float

    @property
    def tokens_per_s(self) -> float:
        return sum(len(sample.response) for sample in self.samples) / self.seconds


Generate = Callable[[Any], list[Sample]]
"""Runs one round. The stack is given tasks, and a baseline the samples that the stack delivered for them."""
OpenSide = Callable[[rs.Config], AbstractContextManager[Generate]]


@contextmanager
def _open_stack(config: rs.Config) -> Iterator[Generate]:
    with rs.start(config) as run:
        groups = run.reader().groups(timeout=600)

        def generate(tasks: list[rs.Task]) -> list[Sample]:
            run.submit(tasks)
            read = [experience for group in islice(groups, len(tasks)) for experience in group.experiences]
            return [Sample(each.prompt_ids.tolist(), each.seed, each.response_ids.tolist()) for each in read]

        yield generate
        if restarted := [each["name"] for each in run.status()["processes"] if each["detail"].get("restarts")]:
            raise RuntimeError(f"the figures are unsound, since these were restarted: {', '.join(restarted)}")


def _serve(open_side: OpenSide, config: rs.Config, parent: Connection) -> None:
    with open_side(config) as generate:
        parent.send(None)
        with suppress(EOFError):
            while True:
                work = parent.recv()
                began = time.perf_counter()
                parent.send(Round(generate(work), time.perf_counter() - began))


class _Side:
    """One side's process. It is spawned, since an engine's settings must be in the environment before torch loads."""

    def __init__(self, open_side: OpenSide, config: rs.Config) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(open_side, config, theirs))
        self.process.start()
        theirs.close()

    def run(self, work: Any) -> Round:
        time.sleep(_SETTLE_SECONDS)
        self.connection.send(work)
        timed: Round = self.connection.recv()
        return timed

    @contextmanager
    def suspended(self) -> Iterator[None]:
        root = psutil.Process(self.process.pid)
        family = [root, *root.children(recursive=True)]
        try:
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            yield
        finally:
            for process in reversed(family):
                with suppress(psutil.NoSuchProcess):
                    process.resume()


def alternate(config: rs.Config, baseline: OpenSide, tasks: Sequence[list[rs.Task]]) -> list[tuple[Round, Round]]:
    """Run each list of tasks through a stack, and then its prompts on the baseline. Returns the pairs of rounds.

    The stack is timed from submitting to the reader's last group. The first list is a warm-up, and is left out.
    """
    stack, direct = sides = _Side(_open_stack, config), _Side(baseline, config)
    pairs = []
    try:
        for side in sides:
            side.connection.recv()
        for each in tasks:
            with direct.suspended():
                ours = stack.run(each)
            with stack.suspended():
                pairs.append((ours, direct.run(ours.samples)))
    finally:
        for side in sides:
            side.connection.close()
            side.process.join()
    if any(side.process.exitcode for side in sides):
        raise SystemExit("a side failed as it ended")
    return pairs[1:]


def figures(pairs: Sequence[tuple[Round, Round]]) -> dict[str, list[float]]:
    """Return each side's rate in each round, and their ratio in each pair of rounds."""
    return {
        "stack_tokens_per_s": [ours.tokens_per_s for ours, _ in pairs],
        "direct_tokens_per_s": [theirs.tokens_per_s for _, theirs in pairs],
        "ratio": [ours.tokens_per_s / theirs.tokens_per_s for ours, theirs in pairs],
    }
