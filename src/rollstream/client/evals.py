"""A client's side of the evals: waiting for them, and reading their scores."""

from rollstream.config import Config
from rollstream.monitoring import scores
from rollstream.monitoring.waiting import Wait
from rollstream.producers.evals import outstanding
from rollstream.store import Store
from rollstream.store.log.history import History


async def _engines_halted(store: Store) -> bool:
    """Return whether the engines are asleep or have lost their weights."""
    serving = (await store.weights.view()).serving
    return serving.asleep or bool(serving.lost)


async def _wait_for_evals(config: Config | None, store: Store, timeout: float | None, *, unless_halted: bool) -> None:
    wait = Wait(store, "the evals that are due", timeout)
    async for _ in store.log.watch(lambda: min(0.1, wait.read_timeout)):
        if not await outstanding(config, store) or (unless_halted and await _engines_halted(store)):
            return
        await wait.check()


async def hold_weights(config: Config | None, store: Store, timeout: float | None) -> None:
    """Delay a publication until the evals that are due have finished, so that each eval is of one version.

    It does not wait for engines that sleep while the trainer has their GPU, or whose weights are gone, since those
    serve again only with new weights.
    """
    if config and config.eval and config.eval.hold_weights:
        await _wait_for_evals(config, store, timeout, unless_halted=True)


async def evaluations(
    config: Config | None, store: Store, history: History, *, wait: bool, timeout: float | None = None
) -> list[scores.Evaluation]:
    """Return the scores of every eval so far. With `wait`, first wait for the evals that are due."""
    if wait:
        await _wait_for_evals(config, store, timeout, unless_halted=False)
    return await scores.evaluations(history, config.eval.pass_reward if config and config.eval else 1.0)
