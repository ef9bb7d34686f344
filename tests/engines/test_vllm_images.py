"""Images on vLLM, against a transformers forward pass. With `-s`, the last test prints the figures of the docs."""

import asyncio
import os
from unittest import mock

import numpy as np
import pytest
import pytest_asyncio

import rollstream as rs
from rollstream.config.engine import EngineConfig
from rollstream.engines.vllm.images import Images, find_expansions
from rollstream.errors import InputError, PermanentError
from rollstream.rendering.images import ImageProcessor
from rollstream.wire.experience import TOP_IDS
from tests.support.conformance import ask, asking
from tests.support.started import started
from tests.support.vision import png, tiny_vision_model
from tests.support.waiting import eventually

RED, BLUE, WIDE = rs.image(png("red")), rs.image(png("blue")), rs.image(png("green", (64, 20)))
SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = np.arange(30, 200, dtype=np.int32)
"""Enough tokens to fill a block of the prefix cache after an image."""


def on_one_engine(test):
    return pytest.mark.vllm(pytest.mark.asyncio(loop_scope="module")(test))


def load(name):
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(name, dtype="float32")


class Served:
    """A vLLM on a tiny Idefics3, whose odd versions differ from its even ones only in the vision tower."""

    def __init__(self, engine, folders):
        self.engine, self._folders, self.version = engine, folders, 0
        self.processor, self._models = ImageProcessor.of(engine.config), list(map(load, folders))

    def ask(self, *media, **sampling):
        parts = [TEXT[:5], *(part for one in media for part in (self.processor.process(one).ids, TEXT))]
        return asking(ask(np.concatenate(parts), **sampling), media=media)

    async def swap(self):
        self.version += 1
        await self.engine.load(self._folders[self.version % 2], self.version)

    def logits(self, tokens, media, version):
        import torch

        inputs = {name: torch.tensor(array) for name, array in self.processor.inputs([media], tokens[None]).items()}
        with torch.no_grad():
            return self._models[version % 2](input_ids=torch.tensor(tokens[None]).long(), **inputs).logits[0]

    def gap(self, request, reply, versions_off=0):
        """Return the largest difference between a reply's logprobs and those of the versions that its spans name."""
        gaps, tokens = [], np.concatenate([request.prompt, reply.ids])
        for start, end, version in reply.spans:
            logits = self.logits(tokens, request.media, version + versions_off)[len(request.prompt) - 1 : -1]
            logits[:, self.processor.token_id] = -np.inf
            expected = logits.log_softmax(-1).numpy()[np.arange(len(reply)), reply.ids]
            gaps.append(np.abs(expected - reply.logprobs)[start:end].max())
        return max(gaps)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def served(tmp_path_factory):
    from tests.support.tiny import perturb

    first, second = tiny_vision_model(tmp_path_factory.mktemp("first"), "idefics3"), tmp_path_factory.mktemp("second")
    perturb((model := load(first)).model.vision_model, 1)
    model.save_pretrained(second)
    settings = {"processor_kwargs": {"image_std": [0.3, 0.4, 0.5]}, "args": {"limit_mm_per_prompt": {"image": 3}}}
    async with started(first, "vllm", max_length=640, **settings) as engine:
        yield Served(engine, [first, second])


@on_one_engine
async def test_images_of_one_size_and_of_several_tiles_are_told_apart_also_in_the_prefix_cache(served):
    requests = [served.ask(*media) for media in [(RED,), (BLUE,), (RED, WIDE), (RED, BLUE, RED), (WIDE, RED), ()]]
    assert requests[0].prompt.tolist() == requests[1].prompt.tolist()
    for _ in range(2):  # Only streamed requests read the prefix cache on the CPU build.
        streams = (served.engine.generate(asking(request, chunk_tokens=4), lambda _: None) for request in requests)
        replies = await asyncio.gather(*streams)
        assert max(map(served.gap, requests, replies)) < 1e-3
    assert served.gap(requests[1], replies[0]) > 0.01


@on_one_engine
async def test_no_feature_of_an_image_outlives_an_update_also_in_a_running_request(served):
    requests = [served.ask(RED, tokens=150), served.ask(RED, tokens=150, stop=("never in a reply",))]
    await served.engine.generate(served.ask(RED))
    old, chunks = served.version, [[], []]
    running = [
        asyncio.create_task(served.engine.generate(asking(request, chunk_tokens=2), sent.append))
        for request, sent in zip(requests, chunks, strict=True)
    ]
    await eventually(lambda: all(chunks))
    await served.swap()
    replies = await asyncio.gather(*running, served.engine.generate(later := served.ask(RED)))
    assert [[span[2] for span in reply.spans] for reply in replies] == [[old, old + 1]] * 2 + [[old + 1]]
    assert max(map(served.gap, [*requests, later], replies)) < 1e-3
    assert served.gap(later, replies[-1], versions_off=1) > 0.01


@on_one_engine
async def test_the_image_token_is_never_sampled_and_a_score_leaves_it_in(served):
    token = served.processor.token_id
    size = served.logits(TEXT, (), 0).shape[-1]
    for request in (served.ask(top_logprobs=size), served.ask(RED, top_logprobs=size, temperature=0)):
        arrays = (await served.engine.generate(request)).arrays
        assert (arrays[TOP_IDS][:, -1] == token).all() and np.isneginf(arrays["top_logprobs"][:, -1]).all()

    start = served.ask(RED, WIDE).prompt
    for tokens in (start, np.concatenate([start, np.resize(TEXT, 640 - len(start))])):
        scores = await served.engine.score(tokens, 3, (RED, WIDE))
        expected = served.logits(tokens, (RED, WIDE), served.version)[:-1].log_softmax(-1)
        np.testing.assert_allclose(scores.logprobs, expected[np.arange(len(expected)), tokens[1:]], atol=1e-3)
        np.testing.assert_allclose(scores.top_logprobs, expected.topk(3).values, atol=1e-3)


@on_one_engine
async def test_a_score_of_the_whole_length_leaves_the_top_k_of_a_running_request_alone(served):
    running = asyncio.create_task(served.engine.generate(served.ask(tokens=200, temperature=0, top_logprobs=2)))
    await served.engine.score(np.resize(TEXT, 640))
    assert not running.done()
    reply = await running
    assert reply.arrays[TOP_IDS][:, 0].tolist() == reply.ids.tolist()


@on_one_engine
async def test_a_request_that_is_refused_or_cancelled_harms_no_later_one_with_its_image(served):
    request = served.ask(unseen := rs.image(png("yellow")))
    for wrong, why in [
        (asking(request, media=()), "image tokens, and vLLM expands its 0 images to 0"),
        (asking(served.ask(), media=(unseen,)), "has 0 image tokens"),
        (asking(served.ask(unseen, WIDE), media=(WIDE, unseen)), "expands image 1 of a sequence to other tokens"),
        (asking(request, media=(unseen,) * 4), "4 images, and vLLM takes 3"),
    ]:
        with pytest.raises(PermanentError, match=why):
            await served.engine.generate(wrong)
    with pytest.raises(PermanentError, match="image tokens"):
        await served.engine.score(request.prompt)
    cancelled = asyncio.create_task(served.engine.generate(served.ask(unseen, tokens=300)))
    await eventually(lambda: served.engine._queued)
    cancelled.cancel()
    assert served.gap(request, await served.engine.generate(request)) < 1e-3


@on_one_engine
@pytest.mark.parametrize(
    ("changed", "why"),
    [
        ({"processor_kwargs": {}}, "other pixel_values of a test image"),
        ({"processor_kwargs": {"do_image_splitting": False}}, "fails on a test image: a sequence has 4 image tokens"),
        ({"args": {"mm_processor_kwargs": {"do_rescale": False}}}, r"move engine\.args\.mm_processor_kwargs"),
    ],
)
async def test_a_vllm_that_processes_images_unlike_the_trainer_takes_none(served, changed, why):
    with pytest.raises(InputError, match=why):
        await Images.open(served.engine._llm, served.engine.config.model_copy(update=changed))


@on_one_engine
async def test_the_cpu_build_takes_no_images_for_a_model_that_attends_within_them(served, monkeypatch):
    monkeypatch.setitem(vars(served.engine._llm.vllm_config.model_config), "is_mm_prefix_lm", True)
    with pytest.raises(InputError, match="would make them causal"):
        await Images.open(served.engine._llm, served.engine.config)


def test_expansions_are_found_side_by_side_and_may_not_share_a_token():
    tiles, plain = np.array([7, 9, 9, 8, 9, 7]), np.array([9, 9])
    assert find_expansions(np.array([1, *tiles, *plain, *plain, 2]), [tiles, plain, plain], 9) == [1, 7, 9]
    for prompt in ([*tiles, *tiles[1:]], [*tiles[1:], *tiles], [*tiles, *tiles[:-1]]):
        with pytest.raises(PermanentError, match="to other tokens"):
            find_expansions(np.array(prompt), [tiles, tiles], 9)


# The first reply is made to start with a call, since this model would write none.
EPISODE = """
from PIL import Image

def look():
    "Look closer."
    return ["Closer:", Image.new("RGB", (60, 90), "green")]

async def flow(task, ctx):
    chat = ctx.chat(task.messages, tools=[look])
    chat.add("assistant", '<tool_call>{"name": "look", "arguments": {}}</tool_call>')
    reply = await chat.generate()
    if task.data["looks"]:
        await chat.run_tools(reply)
        await chat.generate()
    return chat.experience(1.0)
"""


@pytest.mark.vllm
@pytest.mark.model
async def test_smolvlm_with_an_image_from_a_tool_before_and_after_an_update_of_its_tower(rig, tmp_path):
    import torch

    def gap(experiences):
        batch = rs.collate(experiences)
        with torch.no_grad():
            logits = model(batch["input_ids"], batch["attention_mask"], **batch["media"]).logits[:, :-1]
        logprobs = logits.log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])[..., 0]
        return float((logprobs - batch["logprobs"][:, 1:])[batch["action_mask"][:, 1:]].abs().max())

    async def sample(looks):
        messages = [{"role": "user", "content": [RED, "What is this?"]}]
        await started.run.submit([rs.Task(messages=messages, data={"looks": looks})])
        step = await anext(steps)
        await step.ack()
        return step.groups[0].experiences

    # These two fetch the model's files by name. vLLM would list the repository, which a mirror may not allow.
    model = load(SMOL)
    engine = {"kind": "vllm", "model": SMOL, "max_length": 512, "processor_kwargs": {"do_image_splitting": False}}
    _ = ImageProcessor.of(EngineConfig(**engine)).probe
    engine["args"] = {"skip_mm_profiling": True, "max_num_seqs": 4, "max_num_batched_tokens": 512}
    engine["args"]["limit_mm_per_prompt"] = {"image": {"count": 2, "width": 64, "height": 64}}  # For a short warm-up.
    (tmp_path / "user.py").write_text(EPISODE)
    settings = {"sampling": {"max_tokens": 6, "ignore_eos": True, "temperature": 0}, "training": {"max_staleness": 0}}
    with mock.patch.dict(os.environ):  # vLLM sets variables that other tests' processes should not inherit.
        started = await rig(engine=engine, workflow="user.py:flow", runners={"count": 1}, **settings)
        steps = started.run.reader().steps(timeout=400)
        first = await sample(looks=True)
    assert [one.to_pil().size for one in first[0].media] == [(32, 32), (60, 90)]
    before = gap(first)

    with torch.no_grad():
        for layer in model.model.vision_model.encoder.layers:
            layer.mlp.fc2.weight.mul_(0.5)
    await started.run.publish_weights(model, step=1)
    second = await sample(looks=False)  # Each image takes seconds, and the first is the one that was cached.
    after, moved = gap(second), np.abs(first[0].logprobs[:6] - second[0].logprobs[:6]).max()
    print(f"\nat most {before:.1e} off, and {after:.1e} after an update that moves logprobs by up to {moved:.2f}")
    assert max(second[0].versions) == 1 and max(before, after) < 1e-3 < moved / 10
