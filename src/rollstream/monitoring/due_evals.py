"""Decides when a run evaluates, and says what the evals that are due are waiting for.

The only state is the version of the last eval. All else follows from the records of the versions.
"""

from rollstream.config import Config
from rollstream.config.tasks import EvalConfig
from rollstream.store import Store
from rollstream.store.tasks.ledger import Ledger
from rollstream.wire.batch_ids import eval_batch_id
from rollstream.wire.weights import Version

_INITIAL = Version(0, count=0)
_VERSIONS_PER_READ = 64


def _training_is_over(config: Config, ledger: Ledger) -> bool:
    return ledger.ended and not ledger.pending_train and (not config.training or ledger.acked >= ledger.sealed)


async def _newest(store: Store, ledger: Ledger) -> tuple[int | None, list[int]]:
    """Return the version that the engines have loaded, or None if it is abandoned, and the newer ones still loading."""
    loading = []
    for number in range(ledger.version, 0, -1):
        version = (await store.weights.versions([number])).get(number)
        if version and version.state == "loading" and not version.abandoned:
            loading.append(number)
        elif version and version.state != "refused":
            if ledger.awaits_weights:
                return None, loading
            if not version.abandoned:
                return number, loading
            # A fork at step 0 has its parent's abandoned versions but none of their files, and serves version 0.
            return None if (await store.weights.view()).kept else 0, loading
    return 0, loading


async def _last_kept(plan: EvalConfig, store: Store, last: int) -> tuple[int, Version] | None:
    """Return the newest version up to `last` that was evaluated and is not abandoned, with its record."""
    version = (await store.weights.versions([last])).get(last, _INITIAL)
    if not version.abandoned:
        return last, version
    for first in range(last - 1, -1, -_VERSIONS_PER_READ):
        numbers = range(first, max(first - _VERSIONS_PER_READ, -1), -1)
        versions = await store.weights.versions(numbers)
        batches = await store.batches.get_many([eval_batch_id(plan.tasks[0].name, number, 1) for number in numbers])
        for number, batch in zip(numbers, batches, strict=True):
            if batch and not batch.withdrawn and not (version := versions.get(number, _INITIAL)).abandoned:
                return number, version
    return None


def _count(number: int, version: Version) -> int:
    return number if version.count is None else version.count


async def _is_due(config: Config, store: Store, number: int, last: int | None, *, is_final: bool) -> bool:
    """Return whether a version is to be evaluated. With `is_final`, training ended with it."""
    if not (plan := config.eval) or number == last:
        return False
    at_end = plan.at_end and is_final
    if not (plan.every or plan.every_steps or at_end or last is None):
        return False
    kept = None if last is None else await _last_kept(plan, store, last)
    # This version is read second, since a trainer that has just gone back past the last eval has abandoned it too.
    if (version := (await store.weights.versions([number])).get(number, _INITIAL)).abandoned:
        return False
    if not kept and (plan.at_start or at_end):
        return True
    earlier = kept or (0, _INITIAL)
    # A restored trainer publishes a step again. With no trainer, steps may be mere labels of different weights.
    if config.training and version.step == earlier[1].step:
        return False
    if plan.every:
        return at_end or _count(number, version) // plan.every > _count(*earlier) // plan.every
    return at_end or bool(plan.every_steps and version.step // plan.every_steps > earlier[1].step // plan.every_steps)


async def due_version(config: Config, store: Store, ledger: Ledger, last: int | None) -> int | None:
    """Return the version to evaluate now, if any. `last` is the previous eval's version, which is never repeated."""
    if not config.eval or last == ledger.version:
        return None
    loaded, loading = await _newest(store, ledger)
    is_final = not loading and _training_is_over(config, ledger)
    return loaded if loaded is not None and await _is_due(config, store, loaded, last, is_final=is_final) else None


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
    is_over = _training_is_over(config, ledger)
    if config.eval.at_end and final and not is_over:
        return f"the final eval waits for the trainer, which has acknowledged {ledger.acked} of {ledger.sealed} steps"
    loaded, loading = await _newest(store, ledger)
    if loading and await _is_due(config, store, loading[0], last, is_final=is_over):
        return f"the {'final' if is_over else 'next'} eval waits for the engines to load version {loading[0]}"
    if loaded is not None and await _is_due(config, store, loaded, last, is_final=is_over):
        return f"the feeder has yet to submit the eval of version {loaded}"
    return None
