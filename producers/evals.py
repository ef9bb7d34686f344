"""When a run evaluates, and the batches that an eval is made of."""

from collections.abc import Iterator

from rollstream.config import Config
from rollstream.config.tasks import SourceConfig
from rollstream.metrics.scores import eval_batch_id
from rollstream.producers.explorer import Planned
from rollstream.store import Store
from rollstream.store.ledger import Ledger

NOTE = "evaluated"
"""The version at which the last eval was submitted whole."""


def training_is_over(config: Config, ledger: Ledger) -> bool:
    return ledger.ended and not ledger.pending_train and (not config.training or ledger.acked >= ledger.sealed)


def is_due(config: Config, ledger: Ledger, last: int | None) -> bool:
    """`last` is the version of the last eval. No version is evaluated twice."""
    if not (plan := config.eval) or last == ledger.version:
        return False
    return (
        (plan.at_start and last is None)
        or (plan.every is not None and ledger.version // plan.every > (last or 0) // plan.every)
        or (plan.at_end and training_is_over(config, ledger))
    )


def batches(source: SourceConfig, size: int, version: int) -> Iterator[Planned]:
    for part, first in enumerate(range(0, size, source.batch_size), 1):
        rows = range(first, min(first + source.batch_size, size))
        yield Planned.of(eval_batch_id(source.name, version, part), {source.name: rows}, "eval")


async def outstanding(config: Config, store: Store, *, final: bool) -> str | None:
    """What the evals that are due still wait for, if anything. With `final`, the one at the end is due already."""
    last, ledger = await store.registry.note(NOTE, int), await store.ledger()
    if final and config.eval and config.eval.at_end and not training_is_over(config, ledger):
        return f"the final eval waits for the trainer, which has acknowledged {ledger.acked} of {ledger.sealed} steps"
    if is_due(config, ledger, last) or ledger.pending > ledger.pending_train:
        return f"evaluating version {ledger.version}"
    return None
