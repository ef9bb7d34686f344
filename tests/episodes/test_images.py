"""Episodes with images on a real engine: their logprobs against the trainer's, and their resumption after a crash."""

import shutil

import numpy as np
import pytest
from pydantic import BaseModel

import rollstream as rs
from rollstream.errors import PermanentError
from rollstream.workflows.tools import Toolbox
from tests.support.crashes import recovery
from tests.support.vision import png, tiny_llava

RED, BLUE = rs.image(png("red")), rs.image(png("blue"))

# The first reply is made to start with a call, since these models would write none.
EPISODE = """
from PIL import Image

def look():
    "Look closer."
    RUNS["look"] += 1
    return ["Closer:", Image.new("RGB", (60, 90), COLORS[RUNS["look"] > 2])]

COLORS = ["green", "green"]

async def flow(task, ctx):
    chat = ctx.chat(task.messages, tools=[rs.recorded(look) if task.data.get("recorded") else look])
    chat.add("assistant", '<tool_call>{"name": "look", "arguments": {}}</tool_call>')
    LOG.append(await chat.run_tools(await chat.generate()))
    await chat.generate()
    chat.add("user", "Sure?")
    await crash_point()
    await chat.generate()
    return chat.experience(1.0)
"""
SAMPLING = {"max_tokens": 5, "ignore_eos": True}


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return str(tiny_llava(tmp_path_factory.mktemp("llava")))


def task(**data):
    return [rs.Task(id="q", n=2, messages=[{"role": "user", "content": [RED, "What is this?"]}], data=data)]


def gap(model, experiences):
    """Return the largest difference between the delivered logprobs and those of a forward pass on their batch."""
    import torch

    batch = rs.collate(experiences)
    with torch.no_grad():
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], **batch["media"]).logits
    if logits.shape[-1] < 1000:  # The engine never samples the image token, which only a tiny model finds likely.
        logits[..., model.config.image_token_id] = -torch.inf
    logprobs = logits[:, :-1].log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])[..., 0]
    return float((logprobs - batch["logprobs"][:, 1:])[batch["action_mask"][:, 1:]].abs().max())


def load(name):
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(name, dtype="float32")


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        pytest.param(None, {}, marks=pytest.mark.slow),
        pytest.param("HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}, marks=pytest.mark.model),
    ],
)
async def test_an_episode_with_an_image_from_a_tool_resumes_with_the_trainers_logprobs(crashing, llava, name, kwargs):
    engine = {"kind": "transformers", "model": name or llava, "processor_kwargs": kwargs}
    run = await crashing(EPISODE, engine=engine, sampling=SAMPLING)
    batch = await run.rig.run.submit(task())
    await run.crash(held=2)
    experiences = await run.result(batch)

    assert run.user.LOG == [["Closer:<image>"]] * 4
    assert recovery(experiences) == {"tokens_resumed": 2 * 2 * 5}
    assert [[one.to_pil().size for one in each.media] for each in experiences] == [[(32, 32), (60, 90)]] * 2
    model = load(name or llava)
    right = gap(model, experiences)
    experiences[0].media = (RED, BLUE)
    wrong = gap(model, experiences[:1])
    print(f"{name}: at most {right:.1e} off, and {wrong:.2f} with another second image")
    assert right < 1e-3 < wrong / 10


@pytest.mark.slow
@pytest.mark.parametrize("recorded", [False, True])
async def test_a_reply_is_never_resumed_behind_another_image_with_the_same_tokens(crashing, llava, recorded):
    run = await crashing(EPISODE, engine={"kind": "transformers", "model": llava}, sampling=SAMPLING)
    run.user.COLORS[1] = "blue"
    experiences = await run.through_a_crash(task(recorded=recorded), held=2)

    assert {each.media[1].to_pil().getpixel((0, 0)) for each in experiences} == {
        (0, 128, 0) if recorded else (0, 0, 255)
    }
    assert recovery(experiences).get("tokens_redone", 0) == (0 if recorded else 2 * 5)
    assert gap(load(llava), experiences) < 1e-3


@pytest.mark.slow
async def test_image_tokens_count_toward_the_context(rig, llava):
    started = await rig(engine={"kind": "transformers", "model": llava, "max_length": 40}, sampling=SAMPLING)
    tasks = [rs.Task(id=str(count), messages=[{"role": "user", "content": [RED] * count}]) for count in (5, 6)]
    outcomes = {each.task_id: each async for each in (await started.run.submit(tasks)).outcomes(120)}
    ((experience,),) = [group.experiences for group in await started.delivered()]
    assert (experience.prompt_length, len(experience.tokens)) == (19 + 5 * 4, 40)
    assert outcomes["6"].outcome == "dead" and "the prompt has 43 tokens" in outcomes["6"].reason


async def test_an_image_for_a_text_model_kills_its_task_with_the_cause(rig):
    started = await rig()
    (outcome,) = [each async for each in (await started.run.submit(task())).outcomes(120)]
    assert outcome.outcome == "dead" and "is a text model, and takes no images" in outcome.reason


class McpImage(BaseModel):
    type: str = "image"
    data: str = RED.data_url.partition(",")[2]
    mimeType: str = "image/png"
    annotations: None = None


@pytest.mark.parametrize(
    ("result", "content"),
    [
        (RED, [RED]),
        (RED.data, [RED]),
        (["a", McpImage(), McpImage().model_dump()], ["a", RED, RED]),
        ({"type": "image_url", "image_url": {"url": RED.data_url}}, [RED]),
        (("a", RED, {"type": "text", "text": "b"}, {"n": np.int8(1)}, BLUE), ["a", RED, 'b{"n": "1"}', BLUE]),
    ],
)
async def test_a_tool_returns_images_alone_or_in_a_list(result, content):
    def look():
        return result

    parts = await Toolbox([look]).run(rs.ToolCall("1", "look", {}))
    assert [part.get("image") or part["text"] for part in parts] == content


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ({"screen": RED}, "an image inside another value"),
        ({"screen": RED.data}, "an image inside another value"),
        (np.asarray(RED.to_pil()), "has pixels as an array"),
        ([RED, {"type": "image", "image": "red.png"}], "'red.png' is not opened or fetched"),
        ({"type": "image_url", "image_url": {"url": "https://example.invalid/a"}}, "is not opened or fetched"),
    ],
)
async def test_an_image_that_the_model_would_get_as_text_is_refused(result, cause):
    def look():
        return result

    with pytest.raises(PermanentError, match=cause):
        await Toolbox([look]).run(rs.ToolCall("1", "look", {}))


async def test_a_record_about_an_image_stays_json():
    def search():
        return [{"type": "image", "url": "a.png", "source": "a site"}, {"data": np.arange(2)}, b"ab"]

    assert (await Toolbox([search]).run(rs.ToolCall("1", "search", {}))).startswith('[{"type": "image", "url"')


@pytest.mark.slow
async def test_groups_from_before_the_models_folder_moved_still_collate(rig, llava, tmp_path):
    first, second = shutil.copytree(llava, tmp_path / "first"), tmp_path / "second"
    started = await rig(engine={"kind": "transformers", "model": str(first)}, sampling=SAMPLING)
    await started.roll(task())
    await started.stop()
    started.services.clear()
    started = await rig(engine={"kind": "transformers", "model": str(first.rename(second))}, sampling=SAMPLING)
    await started.roll(task())
    await started.run.end_of_data()
    groups = [group async for group in started.run.reader("groups").groups()]
    steps = [step async for step in started.run.reader("steps").steps()]
    for read in (groups, [group for step in steps for group in step.groups]):
        assert len(read) == 2 and gap(load(second), read) < 1e-3
