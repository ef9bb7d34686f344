"""Finds each actor a node of the Ray cluster, and waits for one if a node may yet join or come free."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rollstream.cluster.ids import ActorId, ReplicaId, replicas_of
from rollstream.cluster.ray.connection import actors_in, ray
from rollstream.cluster.ray.environment import is_loopback
from rollstream.cluster.ray.placement import Need, Node, choose_node, engine_need, runner_need, shortfall, why_no_node
from rollstream.config import Config
from rollstream.config.root import POLICY
from rollstream.errors import RollstreamError

log = logging.getLogger(__name__)

_RESERVATION_SECONDS = 30.0
"""Seconds for which a placement is kept for an actor that Ray has not heard of."""

ReportWait = Callable[[str | None], Awaitable[None]]
"""A callback that is told what the actors are waiting for, and None once they no longer wait."""


@dataclass
class Placement:
    """The node chosen for an actor, and the resources set aside for it there."""

    node: str
    need: Need
    actor: ActorId
    taken: bool = False
    """Whether Ray has started the actor, and so counts its resources as used."""
    chosen_at: float = field(default_factory=time.monotonic)


class Placer:
    """Chooses nodes for a run's actors, counting the choices that Ray has not yet acted on."""

    def __init__(self, config: Config, namespace: str, report: ReportWait) -> None:
        self._config, self._namespace, self._report = config, namespace, report
        self._may_grow = not is_loopback()
        self._has_gpus = False
        self._placements: dict[ReplicaId, Placement] = {}
        self._waiting: dict[ReplicaId, str] = {}
        self._lock = asyncio.Lock()

    async def place(self, actor: ActorId) -> Placement:
        """Wait for a node with capacity. Raises after `cluster.node_timeout`, or at once if no wait could help."""
        replica, limit = actor.replica, self._config.cluster.node_timeout
        deadline, pause, engine = time.monotonic() + limit, 0.05, self._engine_beside(replica)
        # The run does not fail for want of a runner that `scale` added.
        essential = replica.role == "engine" or replica.index < self._config.runners.count
        try:
            while True:
                async with self._lock:
                    self._placements.pop(replica, None)
                    nodes = await asyncio.to_thread(self._read_nodes)
                    need, beside = self._need(replica), self._placements.get(engine) if engine else None
                    missing = shortfall([self._need(other) for other in replicas_of(self._config)], nodes)
                    awaits_engine = self._may_grow and engine and not beside
                    node = choose_node(need, nodes, beside.node if beside else None)
                    if missing and not self._may_grow:
                        raise RollstreamError(missing)
                    if node and not (awaits_engine and time.monotonic() < deadline):
                        self._placements[replica] = Placement(node.id, need, actor)
                        return self._placements[replica]
                if not node:
                    why = why_no_node(need, nodes) + (f" ({missing})" if missing else "")
                    if essential and not self._may_grow and not choose_node(need, _idle(nodes)):
                        raise RollstreamError(f"{replica} has no place: {why}")
                    if essential and time.monotonic() >= deadline:
                        raise RollstreamError(f"{replica} has no place after {limit:g} s (cluster.node_timeout): {why}")
                    await self._report_wait(replica, f"{replica} is waiting for a node: {why}")
                await asyncio.sleep(pause := min(2 * pause, 1.0))
        finally:
            await self._report_wait(replica, None)

    def _engine_beside(self, replica: ReplicaId) -> ReplicaId | None:
        """Return the engine whose node a runner should share, if any."""
        beside = replica.role == "runner" and self._config.runners.place == "engines"
        return ReplicaId.engine(POLICY, replica.index % self._config.engine.count) if beside else None

    def _need(self, replica: ReplicaId) -> Need:
        if replica.role == "runner":
            return runner_need(self._config)
        return engine_need(self._config.engines[replica.model], has_gpus=self._has_gpus, may_grow=self._may_grow)

    def _read_nodes(self) -> list[Node]:
        """List the live nodes, with the resources of actors that have yet to start taken off their free ones."""
        state: Any = ray._private.state
        # Placements are read first, so that an actor which starts in between is counted twice rather than never.
        self._update_placements(state)
        free = state.available_resources_per_node()
        nodes = {
            node["NodeID"]: Node(node["NodeID"], node["Resources"], free.get(node["NodeID"], {}))
            for node in ray.nodes()
            if node["Alive"]
        }
        # The flag is never cleared: while the GPU nodes are away, an engine must wait for them and not start on a CPU.
        self._has_gpus |= any(node.total.get("GPU") for node in nodes.values())
        self._placements = {
            replica: placement for replica, placement in self._placements.items() if placement.node in nodes
        }
        for placement in self._placements.values():
            node = nodes[placement.node]
            node.actors[placement.need.kind] += 1
            reserved = {} if placement.taken else placement.need.resources
            node.free = {name: max(0, amount - reserved.get(name, 0)) for name, amount in node.free.items()}
        return list(nodes.values())

    def _update_placements(self, state: Any) -> None:
        """Learn where Ray has put the run's actors, including those that earlier leaders started."""
        alive = set(actors_in(self._namespace))
        for replica, placement in list(self._placements.items()):
            if placement.actor not in alive and (
                placement.taken or time.monotonic() - placement.chosen_at > _RESERVATION_SECONDS
            ):
                del self._placements[replica]
        for actor in alive:
            if (known := self._placements.get(actor.replica)) and (known.taken or known.actor != actor):
                continue
            with suppress(ValueError):  # The actor has just died.
                found = state.actors(ray.get_actor(str(actor), self._namespace)._actor_id.hex())
                if found.get("State") == "ALIVE":
                    need = Need(actor.replica.role, {})
                    self._placements[actor.replica] = Placement(found["Address"]["NodeID"], need, actor, taken=True)

    async def _report_wait(self, replica: ReplicaId, reason: str | None) -> None:
        if self._waiting.get(replica) == reason:
            return
        if reason:
            log.warning("%s", reason)
            self._waiting[replica] = reason
        else:
            del self._waiting[replica]
        await self._report(min(self._waiting.values(), default=None))


def _idle(nodes: list[Node]) -> list[Node]:
    """Return the nodes as they would be with all their resources free."""
    return [Node(node.id, node.total, node.total) for node in nodes]
