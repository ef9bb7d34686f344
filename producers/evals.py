"""Decides when a run evaluates, and plans the batches of each eval."""

from collections.abc import Iterator

from rollstream.config import Config
from rollstream.config.tasks import SourceConfig
from rollstream.monitoring.scores import eval_batch_id
from rollstream.producers.checkpoint import PlannedBatch
from rollstream.store import Store
from rollstream.store.tasks.ledger import Ledger


def _training_is_over(config: Config, ledger: Ledger) -> bool:
    return ledger.ended and not ledger.pending_train and (not config.training or ledger.acked >= ledger.sealed)


async def _loaded_version(store: Store, ledger: Ledger) -> tuple[int, bool]:
    """Return the newest version that the engines have loaded, and whether a newer one is still loading."""
    loading = False
    for number in range(ledger.version, 0, -1):
        version = (await store.weights.versions([number])).get(number)
        if version and version.state == "loaded":
            return number, loading
        loading = loading or bool(version and version.state == "loading")
    return 0, loading


async def due_version(config: Config, store: Store, ledger: Ledger, last: int | None) -> int | None:
    """Return the version to evaluate now, if any. `last` is the previous eval's version, which is never repeated."""
    if not (plan := config.eval) or last == ledger.version:
        return None
    version, loading = await _loaded_version(store, ledger)
    wanted = (
        (plan.at_start and last is None)
        or (plan.every is not None and version // plan.every > (last or 0) // plan.every)
        or (plan.at_end and not loading and _training_is_over(config, ledger))
    )
    return version if wanted and version != last else None


def plan_batches(source: SourceConfig, size: int, version: int) -> Iterator[PlannedBatch]:
    """Split an eval set of `size` rows into the batches that evaluate `version`."""
    for part, first in enumerate(range(0, size, source.batch_size), 1):
        rows = range(first, min(first + source.batch_size, size))
        yield PlannedBatch.of(eval_batch_id(source.name, version, part), {source.name: rows}, "eval")


async def outstanding(config: Config | None, store: Store, *, final: bool = False) -> str | None:
    """Return a sentence on what the due evals are waiting for, or None if they are all done.

    With `final`, the eval at the end of training counts as due even though training is not over.
    """
    # The order of these reads matters: the feeder sets the version after it submits the tasks, so an eval that is under
    # way shows in at least one of them.
    last, ledger = await store.control.evaluated_version.get(), await store.ledger()
    if ledger.pending > ledger.pending_train:
        return f"{ledger.pending - ledger.pending_train:,} eval tasks have yet to finish"
    if not config or not config.eval:
        return None
    if config.eval.at_end and _training_is_over(config, ledger):
        if (await _loaded_version(store, ledger))[1]:
            return f"the final eval waits for the engines to load version {ledger.version}"
    elif config.eval.at_end and final:
        return f"the final eval waits for the trainer, which has acknowledged {ledger.acked} of {ledger.sealed} steps"
    version = await due_version(config, store, ledger, last)
    return None if version is None else f"the feeder has yet to submit the eval of version {version}"
