"""Finds each actor a node of the Ray cluster, waiting for one where it may yet come."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rollstream.cluster.ray.connection import ray
from rollstream.cluster.ray.environment import is_loopback
from rollstream.cluster.ray.placement import Need, Node, choose, engine_need, lacking, runner_need, shortfall
from rollstream.config import Config
from rollstream.config.root import POLICY
from rollstream.errors import RollstreamError

log = logging.getLogger(__name__)

_UNCLAIMED = 30.0
"""Seconds for which a seat is kept for an actor that Ray has not heard of."""

ReportWait = Callable[[str | None], Awaitable[None]]
"""Is told what the actors are waiting for, and None once nothing."""


@dataclass
class Placement:
    node: str
    need: Need
    actor: str
    taken: bool = False
    """Ray has seated the actor, and so counts its resources as used."""
    given: float = field(default_factory=time.monotonic)


class Placer:
    def __init__(self, config: Config, namespace: str, report: ReportWait) -> None:
        self._config, self._namespace, self._report = config, namespace, report
        self._may_grow = not is_loopback()
        self._has_gpus = False
        self._placements: dict[str, Placement] = {}
        """By post."""
        self._waiting: dict[str, str] = {}
        self._deciding = asyncio.Lock()

    async def find(self, actor: str, model: str | None, index: int) -> Placement:
        """Raises once `cluster.node_timeout` has passed, or at once if no wait could help."""
        post, limit = _post(actor), self._config.cluster.node_timeout
        deadline, pause = time.monotonic() + limit, 0.05
        # A runner that `scale` added is not worth the run.
        essential = model is not None or index < self._config.runners.count
        try:
            while True:
                async with self._deciding:
                    self._placements.pop(post, None)
                    nodes = await asyncio.to_thread(self._survey)
                    need, beside = self._need(model), self._placements.get(self._engine_of(model, index) or "")
                    missing = shortfall(self._needs(), nodes)
                    early = self._may_grow and self._engine_of(model, index) and not beside
                    node = choose(need, nodes, beside.node if beside else None)
                    if missing and not self._may_grow:
                        raise RollstreamError(missing)
                    if node and not (early and time.monotonic() < deadline):
                        self._placements[post] = Placement(node.id, need, actor)
                        return self._placements[post]
                if not node:
                    why = lacking(need, nodes) + (f" ({missing})" if missing else "")
                    if essential and not self._may_grow and not choose(need, _idle(nodes)):
                        raise RollstreamError(f"{post} has no place: {why}")
                    if essential and time.monotonic() >= deadline:
                        raise RollstreamError(f"{post} has no place after {limit:g} s (cluster.node_timeout): {why}")
                    await self._say(post, f"{post} is waiting for a node: {why}")
                await asyncio.sleep(pause := min(2 * pause, 1.0))
        finally:
            await self._say(post, None)

    def _engine_of(self, model: str | None, index: int) -> str | None:
        """The post of the engine that a runner belongs beside."""
        beside = model is None and self._config.runners.place == "engines"
        return f"engine-{POLICY}-{index % self._config.engine.count}" if beside else None

    def _need(self, model: str | None) -> Need:
        if model is None:
            return runner_need(self._config)
        return engine_need(self._config.engines[model], has_gpus=self._has_gpus, may_grow=self._may_grow)

    def _needs(self) -> list[Need]:
        engines = [self._need(model) for model, engine in self._config.engines.items() for _ in range(engine.count)]
        return engines + [self._need(None)] * self._config.runners.count

    def _survey(self) -> list[Node]:
        state: Any = ray._private.state
        # In this order, so that an actor which is seated in between is counted twice rather than never.
        self._update_placements(state)
        free = state.available_resources_per_node()
        nodes = {
            node["NodeID"]: Node(node["NodeID"], node["Resources"], free.get(node["NodeID"], {}))
            for node in ray.nodes()
            if node["Alive"]
        }
        # For good: while the GPU nodes are away, an engine must wait for them and not start on a CPU.
        self._has_gpus |= any(node.total.get("GPU") for node in nodes.values())
        self._placements = {post: placement for post, placement in self._placements.items() if placement.node in nodes}
        for placement in self._placements.values():
            node = nodes[placement.node]
            node.actors[placement.need.kind] += 1
            promised = {} if placement.taken else placement.need.resources
            node.free = {name: max(0, amount - promised.get(name, 0)) for name, amount in node.free.items()}
        return list(nodes.values())

    def _update_placements(self, state: Any) -> None:
        """Learn where Ray has put our actors, those of earlier leaders too."""
        named: Any = ray.util.list_named_actors(True)
        names = {actor["name"] for actor in named if actor["namespace"] == self._namespace}
        for post, placement in list(self._placements.items()):
            if placement.actor not in names and (placement.taken or time.monotonic() - placement.given > _UNCLAIMED):
                del self._placements[post]
        for name in names:
            if (known := self._placements.get(_post(name))) and (known.taken or known.actor != name):
                continue
            with suppress(ValueError):  # It has just died.
                found = state.actors(ray.get_actor(name, self._namespace)._actor_id.hex())
                if found.get("State") == "ALIVE":
                    need = Need("engine" if name.startswith("engine") else "runner", {})
                    self._placements[_post(name)] = Placement(found["Address"]["NodeID"], need, name, taken=True)

    async def _say(self, post: str, reason: str | None) -> None:
        if self._waiting.get(post) == reason:
            return
        if reason:
            log.warning("%s", reason)
            self._waiting[post] = reason
        else:
            del self._waiting[post]
        await self._report(min(self._waiting.values(), default=None))


def _post(actor: str) -> str:
    return actor.rpartition(".")[0]


def _idle(nodes: list[Node]) -> list[Node]:
    return [Node(node.id, node.total, node.total) for node in nodes]
