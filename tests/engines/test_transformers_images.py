"""Images on the transformers engine, against each family's own processor and a plain forward pass."""

import asyncio
import threading

import numpy as np
import pytest

import rollstream as rs
from rollstream.errors import PermanentError
from tests.support.conformance import ask, asking, ids
from tests.support.started import started
from tests.support.vision import VisionReference, noise, tiny_vision_model, without_video_processors

pytestmark = pytest.mark.slow

QUICK = ["llava", "idefics3", "gemma3", "qwen3_vl"]
FURTHER = ["smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_5", "qwen3_vl_moe"]


WIDE, OTHER_WIDE, SQUARE = noise(0, 48, 16), noise(1, 48, 16), noise(2, 32, 32)


@pytest.fixture(autouse=True)
def no_video():
    with without_video_processors():
        yield


@pytest.mark.parametrize("family", [*QUICK, *(pytest.param(each, marks=pytest.mark.system) for each in FURTHER)])
async def test_a_batch_of_text_and_images_is_exact_over_several_turns(family, tmp_path):
    reference = VisionReference(tmp_path, family)
    requests = [
        reference.ask("see @ here", WIDE, tokens=5),
        reference.ask("see @ here", WIDE, seed=1),
        reference.ask("see @ here", OTHER_WIDE, seed=1),
        reference.ask("a text that is longer than any of the prompts with one image are", tokens=9),
        reference.ask("@ or @?", SQUARE, WIDE),
        reference.ask("hi", tokens=14),
    ]
    async with started(reference.folder) as engine:
        first = await asyncio.gather(*map(engine.generate, requests))
        turns = list(zip(requests, first, strict=True))
        requests = [reference.ask("and @", SQUARE, before=turn, tokens=6) for turn in turns[2:4]]
        requests += [reference.ask("go on", before=turn, tokens=8) for turn in turns[4:]]
        turns += zip(requests, await asyncio.gather(*map(engine.generate, requests)), strict=True)
        scores = await engine.score(requests[0].prompt, 3, requests[0].media)

    assert max(reference.gaps(*turn).max() for turn in turns) < 1e-3
    assert reference.gaps(turns[1][0], first[2]).max() > 0.02, "the model does not look at its images"
    expected = reference.logits(requests[0].prompt, requests[0].media)[:-1].log_softmax(-1)
    np.testing.assert_allclose(scores.top_logprobs, expected.topk(3).values, atol=1e-3)
    np.testing.assert_allclose(scores.logprobs, expected[np.arange(len(expected)), requests[0].prompt[1:]], atol=1e-3)


def test_every_family_that_is_spared_the_check_is_tested():
    from rollstream.engines.transformers.image_check import TESTED_FAMILIES

    assert TESTED_FAMILIES.issubset(QUICK + FURTHER)


async def described(folder, **settings):
    """Return what an engine says of itself, once it has answered a request for text."""
    from rollstream.config.engine import EngineConfig
    from rollstream.engines.registry import make_engine

    engine = make_engine(EngineConfig(kind="transformers", model=str(folder), **settings))
    try:
        info = await engine.start()
        assert len(await engine.generate(ask(ids(5)))) == 12
        return info
    finally:
        await engine.close()


async def test_an_untested_family_is_refused_by_name_if_its_positions_are_wrong(tmp_path, monkeypatch):
    from rollstream.engines.transformers.vision import RopeDeltas

    folder = tiny_vision_model(tmp_path, "qwen3_vl_moe")
    assert "image" in (await described(folder)).capabilities
    monkeypatch.setattr(RopeDeltas, "take", lambda _: 0)
    info = await described(folder)
    assert "image" not in info.capabilities
    assert "'qwen3_vl_moe' cannot take images here: after an image, the sampled logprobs" in info.remedies["image"]


async def test_paligemma_fails_the_check_and_serves_only_text(tmp_path):
    info = await described(tiny_vision_model(tmp_path, "paligemma"))
    assert "image" not in info.capabilities and "'paligemma' cannot take images" in info.remedies["image"]


async def test_a_model_without_a_processor_serves_text_and_gives_the_cause(tiny_model, tmp_path):
    assert "is a text model" in (await described(tiny_model)).remedies["image"]
    folder = tiny_vision_model(tmp_path, "llava")
    assert "no setting 'sise'" in (await described(folder, processor_kwargs={"sise": 1})).remedies["image"]
    (folder / "processor_config.json").write_text("{")
    info = await described(folder)
    assert "image" not in info.capabilities and "did not load" in info.remedies["image"]


async def test_images_that_the_model_cannot_read_fail_that_request_alone(tmp_path):
    reference = VisionReference(tmp_path)
    # Pixels of another size pass the processor, and fail inside the model.
    async with started(reference.folder, processor_kwargs={"crop_size": {"height": 8, "width": 8}}) as engine:
        prompt = np.array([5, reference.image_token], np.int32)
        with pytest.raises(PermanentError, match="cannot read the request's images"):
            await engine.generate(asking(ask(prompt), media=(WIDE,)))
        text = reference.ask("hi")
        assert reference.gaps(text, await engine.generate(text)).max() < 1e-3


async def test_samples_share_a_prefill_in_the_models_dtype_and_off_the_event_loop(tmp_path, monkeypatch):
    reference, threads, to_pil = VisionReference(tmp_path), set(), rs.Media.to_pil
    requests = [reference.ask("@", WIDE, seed=seed, tokens=2) for seed in range(4)]
    async with started(reference.folder, args={"dtype": "bfloat16"}) as engine:
        passes = []
        engine._model.model.vision_tower.register_forward_pre_hook(lambda _, args: passes.append(args[0].dtype))
        monkeypatch.setattr(rs.Media, "to_pil", lambda self: (threads.add(threading.get_ident()), to_pil(self))[1])
        await asyncio.gather(*map(engine.generate, requests))
    assert list(map(str, passes)) == ["torch.bfloat16"] and threads and threading.get_ident() not in threads


async def test_a_reply_goes_on_with_its_images_under_new_weights(tmp_path):
    old, new = (VisionReference(tmp_path / str(seed), "qwen3_vl", seed) for seed in (0, 1))
    request, begun = asking(old.ask("@ or @?", SQUARE, WIDE, tokens=80), chunk_tokens=2), asyncio.Event()
    async with started(old.folder) as engine:
        running = asyncio.create_task(engine.generate(request, lambda _: begun.set()))
        await begun.wait()
        await engine.load(new.folder, 1)
        reply = await running
    for (start, end, _), reference in zip(reply.spans, (old, new), strict=True):
        assert reference.gaps(request, reply)[start:end].max() < 1e-3


@pytest.mark.parametrize("weights", ["full", "adapter"])
@pytest.mark.parametrize(
    "family", ["llava", *(pytest.param(each, marks=pytest.mark.system) for each in ("idefics3", "qwen3_5"))]
)
async def test_a_trainer_publishes_its_vision_tower_too(family, weights, rig, tmp_path):
    import torch

    from tests.support.tiny import perturb, with_lora

    reference = VisionReference(tmp_path / "model", family)
    engine = {"kind": "transformers", "model": str(reference.folder)}
    training = {"weights": weights, "groups_per_step": 1}
    run = (await rig(engine=engine, training=training, runners={"count": 1})).run
    if weights == "adapter":
        reference.model = with_lora(reference.model, ["q_proj", "v_proj", "qkv"])
    await run.publish_weights(perturb(reference.model, 1, spread=0.05), step=1)

    content = [{"type": "image", "image": WIDE}, {"type": "text", "text": "what?"}]
    await run.submit([rs.Task(messages=[{"role": "user", "content": content}], n=2)])
    batch = (await anext(run.reader().steps(timeout=60))).to_torch()
    with torch.no_grad():
        logits = reference.model(batch["input_ids"], attention_mask=batch["attention_mask"], **batch["media"]).logits
    logits[..., reference.image_token] = -torch.inf
    found = logits[:, :-1].log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])[..., 0]
    assert set(batch["versions"][batch["action_mask"]].tolist()) == {1}
    assert (found - batch["logprobs"][:, 1:])[batch["action_mask"][:, 1:]].abs().max() < 1e-3


@pytest.mark.parametrize("weights", ["full", "adapter"])
async def test_a_trainer_of_the_language_model_alone_still_publishes(weights, rig, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    from tests.support.tiny import perturb, with_lora

    reference = VisionReference(tmp_path / "model", "qwen3_5")
    model = AutoModelForCausalLM.from_pretrained(reference.folder)
    assert not any("visual" in name for name in model.state_dict())
    engine = {"kind": "transformers", "model": str(reference.folder)}
    run = (await rig(engine=engine, training={"weights": weights, "groups_per_step": 2}, runners={"count": 1})).run
    model = with_lora(model, ["q_proj", "v_proj", "down_proj"]) if weights == "adapter" else model
    await run.publish_weights(perturb(model, 1, spread=0.05), step=1)

    await run.submit([rs.Task(prompt="what?", n=2), rs.Task(messages=[{"role": "user", "content": [WIDE]}])])
    groups = (await anext(run.reader().steps(timeout=60))).groups
    batch = rs.collate([group for group in groups if group.task.prompt])
    with torch.no_grad():
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    found = rs.sampler_logprobs(logits, batch, image_token_id=reference.image_token)
    assert set(batch["versions"][batch["action_mask"]].tolist()) == {1}
    assert (found - batch["logprobs"]).abs().max() < 1e-3
