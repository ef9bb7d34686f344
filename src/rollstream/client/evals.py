"""A client's side of the evals: waiting for them, and reading their scores."""

from rollstream.config import Config
from rollstream.monitoring import scores
from rollstream.monitoring.waiting import Wait
from rollstream.producers.evals import outstanding
from rollstream.store import Store
from rollstream.store.log.history import History


async def _halted(store: Store) -> bool:
    serving = (await store.weights.view()).serving
    return serving.asleep or bool(serving.lost)


async def _finished(config: Config | None, store: Store, timeout: float | None, *, unless_halted: bool) -> None:
    wait = Wait(store, "the evals that are due", timeout)
    async for _ in store.log.watch(lambda: min(0.1, wait.slice)):
        if not await outstanding(config, store) or (unless_halted and await _halted(store)):
            return
        await wait.check()


async def hold_weights(config: Config | None, store: Store, timeout: float | None) -> None:
    """Keep new weights back until the evals of the present ones are done, so that each is of one version.

    Engines that sleep while the trainer has their GPU, or whose weights are gone, serve again only with new weights,
    so those are never waited for.
    """
    if config and config.eval and config.eval.hold_weights:
        await _finished(config, store, timeout, unless_halted=True)


async def evaluations(
    config: Config | None, store: Store, history: History, *, wait: bool, timeout: float | None = None
) -> list[scores.Evaluation]:
    if wait:
        await _finished(config, store, timeout, unless_halted=False)
    return await scores.evaluations(history, config.eval.pass_reward if config and config.eval else 1.0)
