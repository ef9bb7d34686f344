"""Which GPUs the engines get, on a simulated machine, and that the recipes of docs/gpus.md do what the page says."""

import asyncio
import json
import os
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
import yaml

import rollstream as rs
from rollstream.cluster.devices import offered_devices
from rollstream.cluster.ray.placement import Node, choose_node, engine_need
from rollstream.config import load_config
from rollstream.engines.sim import SimEngine
from rollstream.engines.vllm.setup import engine_arguments
from rollstream.errors import InputError
from rollstream.stack.preflight import preflight, warn_if_no_gpu_is_left
from rollstream.stack.ray.join import confine_node
from rollstream.util.gpus import visible_gpus
from tests.support.gpus import uuid
from tests.support.waiting import eventually

UNLIKE = ["NVIDIA T400", "NVIDIA H100"]
PAGE = (Path(__file__).parents[2] / "docs" / "gpus.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("gpus", "variables", "numbers"),
    [
        (3, {}, [0, 1, 2]),
        (0, {}, []),
        (3, {"CUDA_VISIBLE_DEVICES": ""}, []),
        (3, {"CUDA_VISIBLE_DEVICES": "2,0"}, [2, 0]),
        (3, {"CUDA_VISIBLE_DEVICES": "1,-1,2"}, [1]),
        (3, {"CUDA_VISIBLE_DEVICES": "MIG-abc"}, None),
        (UNLIKE, {"CUDA_VISIBLE_DEVICES": "0"}, None),
        (UNLIKE, {"CUDA_VISIBLE_DEVICES": "GPU-1a"}, [1]),
        (UNLIKE, {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [0]),
    ],
)
def test_the_gpus_that_a_process_sees(machine, gpus, variables, numbers):
    machine(gpus, **variables)
    visible = visible_gpus()
    assert (visible and [gpu.number for gpu in visible]) == numbers


@pytest.mark.parametrize(
    ("gpus", "visible", "settings", "why"),
    [
        (2, None, {"engine": {"devices": [2]}}, r"names GPU 2.*lists only \[0, 1\]"),
        (0, None, {"engine": {"devices": [0]}}, "lists no GPU"),
        (8, "4,5", {"engine": {"devices": [0]}}, r"CUDA_VISIBLE_DEVICES='4,5' this process sees only \[4, 5\]"),
        (UNLIKE, "0", {"engine": {"devices": [0]}}, "CUDA_DEVICE_ORDER=PCI_BUS_ID"),
        (2, None, {"engine": {"devices": [0, 0]}}, "listed twice"),
        (2, None, {"engine": {"gpus": 1.5}}, "whole number"),
        (2, None, {"engine": {"devices": [0]}, "ray": "127.0.0.1:1"}, "cannot apply to the Ray cluster"),
        (2, None, {"models": {"judge": {"kind": "sim", "devices": [1]}}}, "goes under `engine`"),
        (2, None, {"engine": {"devices": [0]}, "cluster": {"env": ["CUDA_VISIBLE_DEVICES=1"]}}, "would override"),
        (
            2,
            None,
            {"engine": {"devices": [0], "gpus": 1}, "models": {"judge": {"kind": "sim", "gpus": 0.5}}},
            "need 1.5 GPUs, and engine.devices lists 1",
        ),
    ],
)
def test_devices_that_cannot_be_kept_to_are_refused(machine, make_config, gpus, visible, settings, why):
    machine(gpus, **({"CUDA_VISIBLE_DEVICES": visible} if visible else {}))
    with pytest.raises(InputError, match=why):
        preflight(make_config(**settings))


def test_a_node_that_joins_offers_only_the_devices(machine, make_config):
    config = make_config(engine={"devices": [5, 6]})
    machine(8, CUDA_VISIBLE_DEVICES="4,5,6")
    with pytest.raises(InputError, match="gives this node only 2"):
        confine_node(config, {"GPU": 3})
    assert confine_node(config, {"sandbox": 1}) == {"GPU": 2, "sandbox": 1}
    assert [gpu.number for gpu in visible_gpus()] == [5, 6]
    machine(0)
    assert confine_node(config, {}) == {"GPU": 0}


@pytest.mark.parametrize(
    ("gpus", "engine", "is_warned"),
    [
        (1, {"gpus": 1}, True),
        (2, {"gpus": 0.5, "count": 4, "devices": [0, 1]}, True),
        (1, {"gpus": 1, "colocate": True}, False),
        (1, {"gpus": 0.5}, False),
        (2, {"gpus": 1, "devices": [1]}, False),
        (0, {"gpus": 1}, False),
    ],
)
def test_a_run_that_leaves_its_trainer_no_gpu_is_warned(machine, make_config, caplog, gpus, engine, is_warned):
    machine(gpus)
    warn_if_no_gpu_is_left(make_config(engine=engine, training={"max_staleness": 0}))
    assert ("take every GPU" in caplog.text) == is_warned


@pytest.mark.parametrize(("gpus", "at_once"), [(0.5, 1), (1, 2)])
async def test_engines_that_share_a_gpu_start_one_at_a_time(rig, monkeypatch, caplog, gpus, at_once):
    async def start(engine):
        loading.append(engine)
        await go.wait()
        return await real(engine)

    loading, go, real = [], asyncio.Event(), SimEngine.start
    monkeypatch.setattr(SimEngine, "start", start)
    caplog.set_level("INFO")
    rig = await rig(engine={"gpus": gpus}, models={"judge": {"kind": "sim", "gpus": gpus}})
    await eventually(lambda: len(loading) == 2 or (loading and "waiting for another engine" in caplog.text))
    assert len(loading) == at_once
    go.set()
    await eventually(lambda: len(rig.scheduler.leader.dispatcher.engines) == 2)


def recipe(title):
    """Return a section's settings, the overrides of its `up`, and the cells of its table's rows."""
    section = PAGE.partition(f"\n## {title}\n")[2].partition("\n## ")[0]
    settings = yaml.safe_load(re.search(r"```yaml\n(.*?)```", section, re.DOTALL)[1])
    overrides = [word for word in shlex.split(re.search(r"rollstream up (.*?)&", section)[1]) if "=" in word]
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in section.splitlines() if line.startswith("| ")]
    return settings, overrides, rows[1:]


def numbers(cell):
    return [int(number) for number in re.findall(r"\d+", cell)]


@pytest.mark.parametrize("title", ["One GPU", "Eight GPUs", "Several nodes"])
def test_a_recipe_places_its_engines_as_its_table_says(machine, title):
    settings, overrides, rows = recipe(title)
    engine, nodes = load_config(settings).engine, []
    for index, (gpus, for_engines, _, for_trainer, _) in enumerate(rows):
        machine(int(gpus))
        devices = load_config(settings, [] if index else overrides).engine.devices
        offered = offered_devices(devices, is_only_node=len(rows) == 1)
        offered = list(range(int(gpus))) if offered is None else offered
        assert offered == numbers(for_engines)
        assert sorted(offered + numbers(for_trainer)) == list(range(int(gpus)))
        nodes.append(Node(str(index), {"CPU": 8, "GPU": len(offered)}, {"GPU": len(offered)}))
    need = engine_need(engine, has_gpus=True, may_grow=len(rows) > 1)
    for _ in range(engine.count):
        node = choose_node(need, nodes)
        node.free["GPU"] -= need.resources["GPU"]
        node.actors["engine"] += 1
    assert [(node.actors["engine"], node.free["GPU"]) for node in nodes] == [(int(row[2]), 0) for row in rows]
    share = engine_arguments(engine, False, engine.args)["gpu_memory_utilization"]
    assert {row[4] for row in rows} - {""} == {str(share)}
    assert engine.colocate or any(numbers(row[3]) for row in rows)


REPORTING = """
import json, os, pathlib
from rollstream.engines.sim import SimEngine

def seen():
    return {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "TORCHELASTIC_USE_AGENT_STORE")}

class Reporting(SimEngine):
    async def start(self):
        pathlib.Path(__file__).with_name(f"{os.getpid()}.json").write_text(json.dumps(seen()))
        return await super().start()
"""


@pytest.mark.system
def test_on_ray_each_actor_sees_only_its_own_gpus_and_a_trainer_on_one_is_warned(
    machine, make_config, tmp_path, caplog
):
    settings, _, [(gpus, for_engines, count, _, _)] = recipe("Eight GPUs")
    # In this order the trainer's default is an engine's card, and Ray's own numbers are not the machine's.
    machine(int(gpus), CUDA_VISIBLE_DEVICES="3,4,5,6,7,0,1,2")
    (tmp_path / "own.py").write_text(REPORTING)
    settings["engine"] |= {"kind": "own.py:Reporting", "model": "", "gpus": 1}
    runners = {"count": 1, "calls": {"seen": "own.py:seen"}}
    config = make_config(**settings, runners=runners, models={"judge": {"kind": "own.py:Reporting"}})
    with mock.patch.dict(os.environ, TORCHELASTIC_USE_AGENT_STORE="True"), rs.start(config) as run:
        [answer] = run.call_runners("seen").wait(timeout=60).values()
        engines = {each["name"]: each for each in run.status()["processes"] if each["role"] == "engine"}
    seen = {name: json.loads((tmp_path / f"{each['pid']}.json").read_text()) for name, each in engines.items()}
    nothing = {"CUDA_VISIBLE_DEVICES": "", "TORCHELASTIC_USE_AGENT_STORE": None}
    assert answer.value == seen.pop("engine-judge-0") == nothing
    cards = {name: int(each["CUDA_VISIBLE_DEVICES"]) for name, each in seen.items()}
    assert len(cards) == int(count) and sorted(cards.values()) == numbers(for_engines)
    assert all(engines[name]["detail"]["gpus"] == {uuid(card): 1} for name, card in cards.items())
    [shared] = (name for name, card in cards.items() if card == 3)
    assert f"would by default use cuda:0, {uuid(3)}, which {shared} also uses" in caplog.text
