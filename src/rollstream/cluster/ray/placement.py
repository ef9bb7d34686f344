"""Decides which node an actor goes to, or says what the cluster lacks. It does no I/O."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rollstream.config import Config
from rollstream.config.engine import EngineConfig

_PARALLELISM = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
_ROUNDING = 1e-4  # Ray counts resources to four places.


@dataclass
class Node:
    id: str
    total: Mapping[str, float]
    free: Mapping[str, float]
    actors: Counter[str] = field(default_factory=Counter)
    """How many of this run's runners and engines it has, by `Need.kind`."""


@dataclass(frozen=True)
class Need:
    kind: str
    resources: Mapping[str, float]
    without_gpus: bool = False


def runner_need(config: Config) -> Need:
    resources = {name: amount for name, amount in config.runners.resources.items() if amount}
    return Need("runner", resources, without_gpus=config.runners.place == "cpu_nodes")


def engine_need(engine: EngineConfig, *, has_gpus: bool, may_grow: bool) -> Need:
    """vLLM waits for GPU nodes that may yet join. The other kinds make do with what is there."""
    gpus = engine.gpus
    if gpus is None:
        gpus = float(engine.kind in ("auto", "vllm", "transformers") and has_gpus)
        gpus = gpus or float(engine.kind == "vllm" and may_grow)
        for name in _PARALLELISM:
            gpus *= engine.args.get(name, 1)
    return Need("engine", {"GPU": gpus} if gpus else {})


def choose(need: Need, nodes: Sequence[Node], beside: str | None = None) -> Node | None:
    """The node `beside` if it has room. Else GPUs are packed, so that large engines fit, and all else is spread."""

    def rank(node: Node) -> tuple[object, ...]:
        packed = node.free.get("GPU", 0) if "GPU" in need.resources else 0
        return node.id != beside, packed, node.actors[need.kind], node.actors.total(), node.id

    return min((node for node in _open_to(need, nodes) if not _short(need, node.free)), key=rank, default=None)


def lacking(need: Need, nodes: Sequence[Node]) -> str:
    """Why `choose` found no node."""
    if not (candidates := _open_to(need, nodes)):
        return f"the cluster has no node with CPUs{' and without GPUs' if need.without_gpus else ''}"
    wanted = " and ".join(f"{amount:g} {name}" for name, amount in need.resources.items())
    nearest = min(candidates, key=lambda node: sum(_short(need, node.free).values()))
    has = " and ".join(
        f"{nearest.free.get(name, 0):g} of {nearest.total.get(name, 0):g} {name} free"
        for name in _short(need, nearest.free)
    )
    where = "the only node" if len(candidates) == 1 else f"the best of {len(candidates)} nodes"
    return f"it needs {wanted} on one node, and {where}{' without GPUs' if need.without_gpus else ''} has {has}"


def shortfall(needs: Sequence[Need], nodes: Sequence[Node]) -> str | None:
    """What the whole run asks for beyond what the cluster has, were it idle."""
    wanted: dict[str, float] = {}
    for need in needs:
        for name, amount in need.resources.items():
            wanted[name] = wanted.get(name, 0) + amount
    there = {name: sum(node.total.get(name, 0) for node in nodes) for name in wanted}
    short = [name for name in wanted if wanted[name] > there[name] + _ROUNDING]
    return "; ".join(f"the run needs {wanted[n]:g} {n} and the cluster has {there[n]:g}" for n in short) or None


def _open_to(need: Need, nodes: Sequence[Node]) -> list[Node]:
    # A node with no CPUs is Ray's way of saying that it is there for something else, as a head often is.
    return [node for node in nodes if node.total.get("CPU") and not (need.without_gpus and node.total.get("GPU"))]


def _short(need: Need, free: Mapping[str, float]) -> dict[str, float]:
    gaps = {name: amount - free.get(name, 0) for name, amount in need.resources.items()}
    return {name: gap for name, gap in gaps.items() if gap > _ROUNDING}
