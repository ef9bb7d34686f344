"""What `check --engine` finds in a sound engine and in broken ones. For speed, a rig stands in for the stack."""

import asyncio
from contextlib import asynccontextmanager
from copy import deepcopy

import pytest

from rollstream.engine_check import limits, scratch_run
from rollstream.engine_check.comparison import check_real_engine
from rollstream.errors import InputError
from rollstream.stack.folder import locked
from tests.support.command import write_jsonl
from tests.support.rig import Rig
from tests.support.vision import png, tiny_llava

pytestmark = pytest.mark.slow


@pytest.fixture
def check(make_config, tiny_model, monkeypatch):
    """A function that checks a transformers engine, and returns the findings."""

    @asynccontextmanager
    async def on_a_rig(config):
        user = make_config()
        rig = Rig(config.model_copy(update={"name": user.name, "redis": user.redis}))
        rig.failed = asyncio.Event().wait
        try:
            yield await rig.start()
        finally:
            await rig.stop()

    monkeypatch.setattr(scratch_run, "running", on_a_rig)

    def run(weights="full", tasks=None, **engine):
        engine = {"kind": "transformers", "model": str(tiny_model)} | engine
        training = {"weights": weights, "max_staleness": 0}
        given = {"engine": engine, "training": training, "sampling": {"temperature": 0.7}}
        return check_real_engine(make_config(**given | ({"tasks": tasks} if tasks else {})))

    return run


@pytest.fixture
def engine_class():
    from rollstream.engines.transformers.engine import TransformersEngine

    return TransformersEngine


def results(findings):
    return [(finding.kind, finding.status) for finding in findings]


STARTED = [("engine", "ok"), ("logprobs", "ok")]


@pytest.mark.parametrize(
    ("weights", "kinds", "engine"),
    [
        ("delta", ["full", "delta"], {"args": {"dtype": "bfloat16"}, "colocate": True}),
        ("adapter", ["adapter", "adapter"], {}),
    ],
)
async def test_a_sound_engine_passes_two_updates_of_the_configured_kind(check, weights, kinds, engine, tmp_path):
    findings = await check(weights, **engine)
    assert results(findings) == [*STARTED, ("weight_update", "ok"), ("weight_update", "ok")]
    assert findings[0].message.endswith(f"in {engine.get('args', {}).get('dtype', 'float32')}")
    for number, (kind, finding) in enumerate(zip(kinds, findings[2:], strict=True), 1):
        assert finding.message.startswith(f"update {number} ({kind}, ")
        assert ("sleeping" in finding.message) == ("colocate" in engine)
    assert not list(tmp_path.iterdir())


async def test_one_matrix_that_the_second_update_leaves_stale_shows_in_bfloat16(check, engine_class, monkeypatch):
    load = engine_class.load

    async def load_all_but_one(self, folder, version):
        kept = self._model.model.layers[1].mlp.down_proj.weight.clone()
        await load(self, folder, version)
        if version == 2:
            self._model.model.layers[1].mlp.down_proj.weight.data = kept

    monkeypatch.setattr(engine_class, "load", load_all_but_one)
    findings = await check(args={"dtype": "bfloat16"})
    assert results(findings) == [*STARTED, ("weight_update", "ok"), ("weight_update", "error")]
    assert "stale or wrong" in findings[-1].message


@pytest.fixture
def with_images(tmp_path):
    """The settings of a check whose model takes images, and whose second task has one."""
    (tmp_path / "red.png").write_bytes(png())
    rows = [{"prompt": "No image", "images": []}, {"prompt": "<image>What is this?", "images": ["red.png"]}]
    write_jsonl(tmp_path / "tasks.jsonl", rows)
    return {"tasks": str(tmp_path / "tasks.jsonl"), "model": str(tiny_llava(tmp_path / "llava"))}


async def test_a_vision_tower_that_the_second_update_leaves_stale_shows(check, with_images, engine_class, monkeypatch):
    load = engine_class.load

    async def load_all_but_the_tower(self, folder, version):
        kept = deepcopy(self._model.model.vision_tower.state_dict())
        await load(self, folder, version)
        if version == 2:
            self._model.model.vision_tower.load_state_dict(kept)

    monkeypatch.setattr(engine_class, "load", load_all_but_the_tower)
    findings = await check(**with_images)
    assert results(findings) == [*STARTED, ("weight_update", "ok"), ("weight_update", "error")]
    assert "288 logprobs after text and 96 after an image" in findings[1].message


async def test_a_vision_model_passes_on_text_though_it_never_samples_the_image_token(check, with_images):
    findings = await check("adapter", model=with_images["model"])
    assert results(findings) == [*STARTED, *[("weight_update", "ok")] * 2, ("logprobs", "not_checked")]


async def test_logprobs_that_are_slightly_wrong_in_float32_end_the_check(check, engine_class, monkeypatch):
    generate = engine_class.generate

    async def slightly_wrong(self, request, on_chunk=None):
        tokens = await generate(self, request)  # Chunks of a slow reply would be delivered unchanged.
        tokens.logprobs = tokens.logprobs - 0.005
        return tokens

    monkeypatch.setattr(engine_class, "generate", slightly_wrong)
    assert results(await check()) == [("engine", "ok"), ("logprobs", "error"), ("weight_update", "not_checked")]


async def test_weights_that_the_engine_refuses_are_an_error(check, engine_class, monkeypatch):
    async def refuse(*_):
        raise InputError("no room")

    monkeypatch.setattr(engine_class, "load", refuse)
    findings = await check()
    assert results(findings) == [*STARTED, ("weight_update", "error")]
    assert findings[-1].message.startswith("update 1 fails") and "no room" in findings[-1].message


async def test_what_the_check_leaves_out_is_named(check, monkeypatch):
    monkeypatch.setattr(limits, "find_spec", lambda name: name != "peft")
    findings = await check("adapter", count=3)
    assert results(findings) == [*STARTED, ("weight_update", "not_checked"), ("engine", "not_checked")]
    assert "needs peft" in findings[2].message and "3 engines" in findings[3].message


async def test_no_engine_is_started_on_the_gpus_of_a_run_that_is_up(check, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "installed_gpus", lambda: ["a card"])
    async with locked(tmp_path / "run"):
        (finding,) = await check()
    assert finding.status == "not_checked" and "the run is up" in finding.message


@pytest.mark.parametrize("architecture", ["tied", "dense", "moe"])
def test_every_parameter_changes_and_the_pass_in_layers_is_one_in_float32(architecture, tmp_path):
    import numpy as np

    import rollstream as rs
    from rollstream.config import EngineConfig
    from rollstream.engine_check.changes import change_weights
    from rollstream.engine_check.reference import load_model, logprobs_of
    from tests.support.tiny import forward_logprobs, save_tiny_model

    folder = save_tiny_model(tmp_path, architecture=architecture, dtype="bfloat16")
    saved, model = (folder / "model.safetensors").read_bytes(), load_model(EngineConfig(model=str(folder)), "bfloat16")
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    change_weights(model, 1)
    assert not [name for name, parameter in model.named_parameters() if parameter.equal(before[name])]
    assert (folder / "model.safetensors").read_bytes() == saved

    samples = [rs.Experience(prompt_ids=[3, 4], response_ids=range(5, end), logprobs=range(5, end)) for end in (9, 20)]
    found = logprobs_of(model, samples)
    assert {str(parameter.dtype) for parameter in model.parameters()} == {"torch.bfloat16"}
    expected = [forward_logprobs(model.float(), each.tokens, 2) for each in samples]
    np.testing.assert_allclose(found, np.concatenate(expected), atol=1e-5)
