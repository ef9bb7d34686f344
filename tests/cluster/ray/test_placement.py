"""Which node an actor goes to, and what is reported when there is none."""

from collections import Counter

import pytest

from rollstream.cluster.ids import ActorId, ReplicaId
from rollstream.cluster.ray.placement import Need, Node, choose_node, engine_need, shortfall, why_no_node
from rollstream.config.engine import EngineConfig
from tests.support.command import rollstream, write_config, write_jsonl


def node(name, used=None, actors=None, **total):
    total = {"CPU": 8} | total
    return Node(name, total, {key: value - (used or {}).get(key, 0) for key, value in total.items()}, Counter(actors))


def test_gpu_engines_fill_one_node_before_the_next():
    nodes = [node("empty", GPU=8), node("half", {"GPU": 4}, {"engine": 1}, GPU=8)]
    assert choose_node(Need("engine", {"GPU": 4}), nodes).id == "half"
    assert choose_node(Need("engine", {"GPU": 8}), nodes).id == "empty"


def test_a_runner_goes_beside_its_engine_while_that_node_has_capacity():
    nodes = [node("idle"), node("engine", {"CPU": 6}, {"engine": 1, "runner": 3})]
    assert choose_node(Need("runner", {"CPU": 2}), nodes, beside="engine").id == "engine"
    assert choose_node(Need("runner", {"CPU": 3}), nodes, beside="engine").id == "idle"
    assert choose_node(Need("runner", {}), nodes).id == "idle"


def test_runners_for_cpu_nodes_wait_rather_than_take_a_gpu_node_or_a_bare_head():
    need, nodes = Need("runner", {}, without_gpus=True), [node("gpu", GPU=8), node("head", CPU=0)]
    assert choose_node(need, nodes) is None
    assert why_no_node(need, nodes) == "the cluster has no node with CPUs and without GPUs"
    assert choose_node(need, [*nodes, node("plain")]).id == "plain"


def test_gpus_that_are_enough_but_on_different_nodes_are_explained():
    need, nodes = Need("engine", {"GPU": 4}), [node("a", GPU=2), node("b", {"GPU": 1}, GPU=4)]
    assert choose_node(need, nodes) is None and shortfall([need], nodes) is None
    assert why_no_node(need, nodes) == "it needs 4 GPU on one node, and the best of 2 nodes has 3 of 4 GPU free"
    assert shortfall([need, need], nodes) == "the run needs 8 GPU and the cluster has 6"


def test_fractions_of_a_gpu_add_up():
    assert shortfall([Need("engine", {"GPU": 0.1})] * 30, [node("a", GPU=3)]) is None


@pytest.mark.parametrize(
    ("settings", "has_gpus", "may_grow", "gpus"),
    [
        ({"kind": "vllm", "args": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}}, True, False, 4),
        ({"kind": "vllm"}, False, True, 1),
        ({"kind": "vllm"}, False, False, 0),
        ({"kind": "vllm", "gpus": 0}, True, True, 0),
        ({"kind": "auto"}, False, True, 0),
        ({"kind": "transformers"}, True, True, 1),
        ({"kind": "sim"}, True, True, 0),
    ],
)
def test_how_many_gpus_an_engine_takes(settings, has_gpus, may_grow, gpus):
    need = engine_need(EngineConfig(model="m", **settings), has_gpus=has_gpus, may_grow=may_grow)
    assert need.resources.get("GPU", 0) == gpus


@pytest.mark.slow
def test_a_request_that_this_machine_cannot_meet_fails_at_once(ray_address, tmp_path):
    write_jsonl(tmp_path / "tasks.jsonl", [{"prompt": "2+2?"}])
    config = write_config(tmp_path, ray=ray_address, tasks="tasks.jsonl", runners={"resources": {"sandbox": 3}})
    failed = rollstream("run", config, "engine.gpus=1000", expect=1).stderr
    assert "the run needs 6 sandbox and the cluster has 0" in failed and "needs 1000 GPU" in failed


@pytest.mark.slow
async def test_a_wait_for_a_node_is_reported_and_ends_at_the_limit(ray_address, make_config, monkeypatch):
    from rollstream.cluster.ray import placer
    from rollstream.cluster.ray.connection import join, ray
    from rollstream.errors import RollstreamError

    async def report(reason):
        reported.append(reason)

    reported, was_connected = [], ray.is_initialized()
    join(ray_address)
    monkeypatch.setattr(placer, "is_loopback", lambda: False)
    waiting = placer.Placer(make_config(engine={"gpus": 1000}, cluster={"node_timeout": 2}), "nobody", report)
    try:
        with pytest.raises(
            RollstreamError, match=r"engine-policy-0 has no place after 2 s .* needs 1000 GPU on one node"
        ):
            await waiting.place(ActorId(ReplicaId.engine("policy", 0), 1))
    finally:
        if not was_connected:
            ray.shutdown()
    assert reported[0].startswith("engine-policy-0 is waiting for a node") and reported[1:] == [None]
