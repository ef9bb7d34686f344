"""Weight sync brings each engine of the policy to the weights that Redis says it should have.

It is a reconciliation loop: every pass starts from Redis and from what the engines report that they have loaded. So a
replaced engine, a restarted stack and a new leader in the middle of an update are all the same case.

An engine's target is the newest publication that is meant for it and was not refused, or else the model's initial
weights. `view.kept` lists the publications whose files still exist. The invariants:

- A new engine serves nothing until it has its target weights.
- No engine loads a new version until all the engines that it is for have fetched and checked it.
- A new version that an engine cannot take is refused, and every engine goes back to the version before.
- A version that has been served is never refused. An engine that cannot load it again is out of sync, and serves
  nothing until the next publication.
- The step that pacing admits by advances, and old files are pruned, only when every live engine has its target.
- A delta's files are kept with those of every publication back to the last full one.
- From when all colocated engines sleep until the next publication, the trainer has their GPUs, and no engine starts.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field

from rollstream.cluster.handles import ActorLostError
from rollstream.cluster.ids import ActorId
from rollstream.config import Config
from rollstream.config.root import POLICY
from rollstream.engines.protocol import EngineApi
from rollstream.errors import FencedError, InputError, RollstreamError
from rollstream.monitoring.due_evals import outstanding
from rollstream.scheduler.actor_manager import Replica
from rollstream.store import Store
from rollstream.store.tasks.ledger import Ledger
from rollstream.store.weights.versions import WeightsView
from rollstream.util.aio import race, wait_for
from rollstream.weights.loader import LoadedWeights
from rollstream.weights.transports.registry import Transports
from rollstream.wire.journal import Published
from rollstream.wire.weights import ModelSpec, Serving

log = logging.getLogger(__name__)

_MAX_CRASHES = 2
"""How many engines may die while loading a new version before that version is refused as the cause."""


@dataclass(eq=False)
class _EngineState:
    """What weight sync knows of one engine."""

    replica: Replica[EngineApi]
    loaded: LoadedWeights
    ready: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once runners may call the engine: it has its target weights, or it holds requests until it does."""
    load_error: str = ""
    """Why the engine cannot load its target weights, if it cannot."""

    @property
    def remote(self) -> EngineApi:
        return self.replica.actor.remote

    def has(self, target: Published | None) -> bool:
        return self.loaded.name == (target.name if target else "")


class WeightSync:
    """The reconciliation loop of one leader.

    `unadopted` returns the actors that an earlier leader left alive, which runners may still be calling.
    """

    def __init__(self, config: Config, store: Store, epoch: int, unadopted: Callable[[], Collection[ActorId]]) -> None:
        self._config, self._store, self._epoch, self._unadopted = config, store, epoch, unadopted
        self._transports = Transports(config.dir, config.name, store.cluster_id)
        self._engines: dict[int, _EngineState] = {}
        self._refused: dict[int, str] = {}
        self._crashes: Counter[int] = Counter()
        self._wake = asyncio.Event()
        self._model_spec_stored = False
        self._engines_turn = asyncio.Event()
        """Clear while the trainer has the GPUs of colocated engines."""
        self._engines_turn.set()

    async def await_free_gpus(self, replica: Replica[EngineApi]) -> None:
        """Keep a new engine from loading during the trainer's step, when either could run out of memory."""
        while not self._engines_turn.is_set():
            log.info("%s starts at the next publication, since the trainer has its GPUs", replica.actor.id)
            replica.waits_for_trainer = True
            await self._engines_turn.wait()
        replica.waits_for_trainer = False

    async def add(self, replica: Replica[EngineApi]) -> None:
        """Start syncing an engine, and return once runners may call it."""
        if not self._model_spec_stored:
            kind, layout = await replica.actor.remote.layout()
            policy, training = self._config.engine, self._config.training
            model_spec = ModelSpec(kind, policy.model, policy.count, layout, training.weights if training else "full")
            model_spec.images = "image" in (await replica.actor.remote.info()).capabilities
            await self._store.weights.set_model_spec(model_spec)
            self._model_spec_stored = True
        engine = _EngineState(replica, await replica.actor.remote.adopt(self._epoch))
        self._engines[replica.id.index] = engine
        self._wake.set()
        await engine.ready.wait()

    def remove(self, actor: ActorId) -> None:
        self._engines = {index: engine for index, engine in self._engines.items() if engine.replica.actor.id != actor}
        self._wake.set()

    async def run(self) -> None:
        watchers = [self._watch_publications(), *([self._watch_steps()] if self._colocated else [])]
        await race(self._reconcile_forever(), *watchers)

    @property
    def _colocated(self) -> bool:
        return self._config.engine.colocate

    async def _watch_publications(self) -> None:
        while True:
            cursor = (await self._store.weights.view()).cursor
            self._wake.set()
            await self._store.weights.changed(cursor, wait=5)

    async def _watch_steps(self) -> None:
        """Wake the loop whenever a step is sealed, since colocated engines must then go to sleep."""
        while True:
            # The last step is read each time, since a rewind lowers it.
            sealed = (await self._store.log.head()).step
            self._wake.set()
            await self._store.log.steps(sealed, 1, wait=1)

    async def _reconcile_forever(self) -> None:
        while True:
            # Only colocation and adoption need frequent polling. Every other change sets `_wake`.
            must_poll = self._colocated or bool(self._unadopted())
            await self._reconcile(view := await self._store.weights.view())
            await wait_for(self._wake, 1 if must_poll or view.loading else 5)

    async def _reconcile(self, view: WeightsView) -> None:
        """Make one pass: update the engines that are behind, set each engine's mode, and report to Redis."""
        for publication, version in view.kept:
            behind = [e for i, e in self._engines.items() if view.target(i) is publication and not e.has(publication)]
            if behind:
                await self._update(behind, view.chain(publication), new=version.state == "loading")
        if not self._engines_turn.is_set() and not await self._is_trainers_turn(view):
            self._engines_turn.set()
        if self._refused:
            refused, self._refused = self._refused, {}
            return await self._store.weights.report(self._epoch, self._serving(), refused=refused)
        await asyncio.gather(*(self._set_mode(engine, view) for engine in list(self._engines.values())))
        await self._report(view)

    async def _is_trainers_turn(self, view: WeightsView) -> bool:
        """Return whether a trainer that was given the GPUs still has them: it has not published, and is not done."""
        if view.loading or view.sealed <= view.step:
            return False
        ledger = await self._store.ledger()
        return not (ledger.pending and _has_trained_all(ledger))

    async def _update(self, engines: list[_EngineState], chain: list[Published], new: bool) -> None:
        """Have all these engines fetch and check the last publication of a chain, and then load it.

        `new` means that the version is still `loading`, and so can yet be refused.
        """
        publication = chain[-1]
        errors = await asyncio.gather(
            *(self._try(e, "prepare", e.remote.prepare(self._epoch, chain, self._transports)) for e in engines)
        )
        for engine, error in zip(engines, errors, strict=True):
            if error and not isinstance(error, ActorLostError):
                self._give_up(publication, engine, error, new)
        prepared = [engine for engine, error in zip(engines, errors, strict=True) if not error]
        for wave in [[engine] for engine in prepared] if publication.rolling else [prepared]:
            if publication.version not in self._refused:
                await asyncio.gather(*(self._load(engine, publication, new) for engine in wave))

    async def _load(self, engine: _EngineState, publication: Published, new: bool) -> None:
        load = engine.remote.load(self._epoch, publication, self._config.scheduler.timeout)
        error = await self._try(engine, "load", load)
        if isinstance(error, InputError):
            self._give_up(publication, engine, error, new)
        elif error:
            self._crashes[publication.version] += 1
            if new and (not isinstance(error, ActorLostError) or self._crashes[publication.version] >= _MAX_CRASHES):
                self._give_up(publication, engine, error, new)
            await self._replace(engine, f"it failed to load version {publication.version}: {error}")

    def _give_up(self, publication: Published, engine: _EngineState, error: RollstreamError, new: bool) -> None:
        """Handle a version that an engine cannot take: refuse it if it is new, or else mark the engine out of sync."""
        if new:
            self._refused[publication.version] = reason = f"{engine.replica.id}: {error}"
            log.error("version %d of the weights is refused: %s", publication.version, reason)
        else:
            what = f"version {publication.version} (step {publication.step})"
            engine.load_error = f"{what} cannot be loaded again: {error}"

    async def _set_mode(self, engine: _EngineState, view: WeightsView) -> None:
        """Leave the engine serving, asleep or out of sync, as its weights and the trainer's progress require."""
        target = view.target(engine.replica.id.index)
        if engine.has(target):
            engine.load_error = ""
        elif target is None:
            return await self._replace(engine, "it must go back to the initial weights, which only a new engine has")
        elif not engine.load_error:
            return None
        asleep, out_of_sync = self._colocated and view.sealed > (target.step if target else 0), bool(engine.load_error)
        if asleep and not out_of_sync and await outstanding(self._config, self._store):
            # An eval that slept through a step would mix two versions, so the engine stays awake for the evals that are
            # due. It also wakes for them after the last step, when no more weights may come.
            asleep = engine.loaded.asleep and not _has_trained_all(await self._store.ledger())
        if len(self._engines) < self._config.engine.count:
            # Memory that is freed on a GPU while vLLM starts there makes it fail. The trainer waits for all anyway.
            asleep = asleep and engine.loaded.asleep
        if (asleep, out_of_sync) != (engine.loaded.asleep, engine.loaded.out_of_sync):
            set_mode = engine.remote.set_mode(self._epoch, asleep, out_of_sync, self._config.scheduler.timeout)
            if error := await self._try(engine, "set_mode", set_mode):
                return await self._replace(engine, str(error))
        engine.ready.set()

    async def _report(self, view: WeightsView) -> None:
        """Tell Redis what the engines serve, if that has changed. Once all are current, also prune old weights."""
        adopted = {engine.replica.actor.id for engine in self._engines.values()}
        all_adopted = all(actor in adopted or actor.replica.model != POLICY for actor in self._unadopted())
        targets = [view.target(index) for index in range(self._config.engine.count)]
        step, loaded, unused = None, [], []
        if all_adopted and self._engines and all(engine.has(targets[index]) for index, engine in self._engines.items()):
            # A missing engine is not waited for, since it will be current before it serves. But a version that was
            # meant only for missing engines has yet to prove that it loads.
            proven = {engine.loaded.version for engine in self._engines.values()}
            unproven = [p for p in view.loading if p in targets and p.version not in proven]
            if not unproven:
                step = min(target.step if target else 0 for target in targets)
                loaded = [publication.version for publication in view.loading]
                needed = {p.name for target in targets if target for p in view.chain(target)}
                unused = await self._prune([p for p, _ in view.kept if p.name not in needed], view)
        serving = self._serving(all_adopted)
        if serving.asleep:
            self._engines_turn.clear()
        if loaded or unused or serving != view.serving or step not in (None, view.step):
            await self._store.weights.report(self._epoch, serving, step=step, loaded=loaded, pruned=unused)

    def _serving(self, all_adopted: bool = False) -> Serving:
        engines = self._engines.values()
        # An engine that is lost during the trainer's turn holds no memory, so the ranks that ask later get their step.
        all_known = (all_adopted and len(engines) == self._config.engine.count) or not self._engines_turn.is_set()
        return Serving(
            versions={str(index): engine.loaded.version for index, engine in sorted(self._engines.items())},
            colocated=self._colocated,
            asleep=all_known and all(engine.loaded.asleep for engine in engines),
            lost=next((engine.load_error for engine in engines if engine.load_error), ""),
        )

    async def _prune(self, unused: list[Published], view: WeightsView) -> list[int]:
        """Delete the files of unused publications, and return their versions, or none if that failed.

        An engine does the deleting, since only the engines and the trainer need to reach the transport.
        """
        drop = {publication.name for publication in unused}
        keep = {publication.name for publication, _ in view.kept} - drop
        engine = next(iter(self._engines.values()))
        if kinds := {publication.transport for publication in unused if publication.transport}:
            await self._store.registry.check_epoch(self._epoch)
            try:
                await engine.remote.prune(self._transports, kinds, drop, keep)
            except RollstreamError as error:
                log.warning("old weights cannot be pruned yet: %s", error)
                return []
        return [publication.version for publication in unused]

    async def _try(
        self, engine: _EngineState, what: str, call: Awaitable[LoadedWeights | None]
    ) -> RollstreamError | None:
        """Await a call on an engine and note the weights that it reports. Returns the call's error, if any."""
        limit = self._config.engine.start_timeout + self._config.scheduler.timeout
        try:
            if loaded := await asyncio.wait_for(call, limit):
                engine.loaded = loaded
        except FencedError:
            raise
        except RollstreamError as error:
            return error
        except TimeoutError:
            return RollstreamError(f"`{what}` took more than {limit:g} s")
        return None

    async def _replace(self, engine: _EngineState, why: str) -> None:
        """Kill an engine's actor. The actor manager notices, and starts another."""
        log.warning("replacing %s: %s", engine.replica.actor.id, why)
        await self._store.registry.check_epoch(self._epoch)
        with suppress(RollstreamError):
            await engine.replica.actor.kill()
        self.remove(engine.replica.actor.id)


def _has_trained_all(ledger: Ledger) -> bool:
    return ledger.ended and not ledger.pending_train and ledger.acked >= ledger.sealed
