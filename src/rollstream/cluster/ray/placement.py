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
    """A Ray node, with its total and its free resources."""

    id: str
    total: Mapping[str, float]
    free: Mapping[str, float]
    actors: Counter[str] = field(default_factory=Counter)
    """How many of this run's runners and engines the node has, by `Need.kind`."""


@dataclass(frozen=True)
class Need:
    """The resources that one actor needs. `kind` is `runner` or `engine`, and `without_gpus` rules out GPU nodes."""

    kind: str
    resources: Mapping[str, float]
    without_gpus: bool = False


def runner_need(config: Config) -> Need:
    resources = {name: amount for name, amount in config.runners.resources.items() if amount}
    return Need("runner", resources, without_gpus=config.runners.place == "cpu_nodes")


def engine_need(engine: EngineConfig, *, has_gpus: bool, may_grow: bool) -> Need:
    """Return an engine's need: `engine.gpus`, or a default by its kind and its parallelism.

    If the cluster has no GPUs but `may_grow`, vLLM waits for GPU nodes to join. The other kinds make do with CPUs.
    """
    gpus = engine.gpus
    if gpus is None:
        gpus = float(engine.kind in ("auto", "vllm", "transformers") and has_gpus)
        gpus = gpus or float(engine.kind == "vllm" and may_grow)
        for name in _PARALLELISM:
            gpus *= engine.args.get(name, 1)
    return Need("engine", {"GPU": gpus} if gpus else {})


def choose_node(need: Need, nodes: Sequence[Node], beside: str | None = None) -> Node | None:
    """Return the best node that has the resources free, if any has.

    The node `beside` comes first. Otherwise GPUs are packed, so that large engines fit, and all else is spread.
    """

    def rank(node: Node) -> tuple[object, ...]:
        packed = node.free.get("GPU", 0) if "GPU" in need.resources else 0
        return node.id != beside, packed, node.actors[need.kind], node.actors.total(), node.id

    return min((node for node in _eligible(need, nodes) if not _missing(need, node.free)), key=rank, default=None)


def why_no_node(need: Need, nodes: Sequence[Node]) -> str:
    """Return a message that says why `choose_node` found no node."""
    if not (candidates := _eligible(need, nodes)):
        return f"the cluster has no node with CPUs{' and without GPUs' if need.without_gpus else ''}"
    wanted = " and ".join(f"{amount:g} {name}" for name, amount in need.resources.items())
    nearest = min(candidates, key=lambda node: sum(_missing(need, node.free).values()))
    has = " and ".join(
        f"{nearest.free.get(name, 0):g} of {nearest.total.get(name, 0):g} {name} free"
        for name in _missing(need, nearest.free)
    )
    where = "the only node" if len(candidates) == 1 else f"the best of {len(candidates)} nodes"
    return f"it needs {wanted} on one node, and {where}{' without GPUs' if need.without_gpus else ''} has {has}"


def shortfall(needs: Sequence[Need], nodes: Sequence[Node]) -> str | None:
    """Describe what the whole run needs beyond the cluster's total resources, or return None if it fits."""
    wanted: dict[str, float] = {}
    for need in needs:
        for name, amount in need.resources.items():
            wanted[name] = wanted.get(name, 0) + amount
    total = {name: sum(node.total.get(name, 0) for node in nodes) for name in wanted}
    short = [name for name in wanted if wanted[name] > total[name] + _ROUNDING]
    return "; ".join(f"the run needs {wanted[n]:g} {n} and the cluster has {total[n]:g}" for n in short) or None


def _eligible(need: Need, nodes: Sequence[Node]) -> list[Node]:
    # A node with no CPUs is Ray's way of saying that it is there for something else, as a head often is.
    return [node for node in nodes if node.total.get("CPU") and not (need.without_gpus and node.total.get("GPU"))]


def _missing(need: Need, free: Mapping[str, float]) -> dict[str, float]:
    """Return the amount by which `free` falls short of each needed resource."""
    gaps = {name: amount - free.get(name, 0) for name, amount in need.resources.items()}
    return {name: gap for name, gap in gaps.items() if gap > _ROUNDING}
