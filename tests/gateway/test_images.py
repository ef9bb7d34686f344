"""Images through the gateway and `ctx.openai()`: data URLs only, and one exact experience over several turns."""

import asyncio
import io
import threading
from functools import partial

import numpy as np
import openai
import pytest

import rollstream as rs
from rollstream.protocols.server import MAX_BODY_BYTES
from rollstream.wire import media
from tests.support.crashes import kill_runners
from tests.support.scripted import user_file
from tests.support.vision import TOKENS_PER_IMAGE, png, tiny_llava

RED, BLUE = rs.image(png("red")), rs.image(png("blue"))


def part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    engine = {"kind": "transformers", "model": str(tiny_llava(tmp_path_factory.mktemp("llava")))}
    sampling = {"max_tokens": 6, "ignore_eos": True}
    return {"engine": engine, "sampling": sampling, "runners": {"count": 1}, "scheduler": {"heartbeat": 300}}


def assert_logprobs_follow_from_the_images(group, folder):
    import torch
    from transformers import AutoModelForImageTextToText

    (experience,), model = group.experiences, AutoModelForImageTextToText.from_pretrained(folder)
    tokens, image_token = torch.tensor(experience.tokens)[None].long(), model.config.image_token_id
    assert (tokens == image_token).sum() == TOKENS_PER_IMAGE * len(experience.media)
    with torch.no_grad():
        logits = model(input_ids=tokens, **rs.collate([group])["media"]).logits[0, experience.prompt_length - 1 : -1]
    logits[:, image_token] = -torch.inf
    expected = logits.log_softmax(-1)[range(len(logits)), experience.response_ids.tolist()].numpy()
    np.testing.assert_allclose(experience.logprobs[experience.mask], expected[experience.mask], atol=1e-3)


@pytest.mark.slow
async def test_an_episode_with_images_stays_one_experience_across_a_new_gateway_and_runner(gateway, vision):
    agent = await gateway(workflow="outside", **vision)
    asked = [{"role": "user", "content": [RED, "Which?"]}]
    await agent.rig.run.submit([rs.Task(messages=asked, data={"solution": BLUE})])
    sample = await agent.post("/samples", {"wait": 100})
    messages, client = sample["task"]["messages"], agent.client(sample)
    assert messages[0]["content"][0] == {"type": "image_url", "image_url": {"url": RED.data_url}}
    assert sample["task"]["data"] == {"solution": BLUE.data_url}

    tool = {"role": "tool", "tool_call_id": "1", "content": [part(BLUE.data_url)]}
    for following in (tool, {"role": "user", "content": [part(RED.data_url), {"type": "text", "text": "Sure?"}]}, None):
        answer = await client.chat.completions.create(model="any", messages=messages)
        messages += [answer.choices[0].message, following]
        if following is tool:
            await agent.rig.kill_service("gateway")
            await kill_runners(agent.rig)
            await agent.start_gateway()
    await agent.reward(sample, 1)

    (group,) = await agent.groups()
    (experience,) = group.experiences
    assert experience.media == (RED, BLUE, RED) and experience.action_mask.sum() == 18
    assert answer.usage.total_tokens == len(experience.tokens)
    assert_logprobs_follow_from_the_images(group, vision["engine"]["model"])


@pytest.mark.slow
async def test_the_images_of_the_responses_and_the_messages_api_reach_the_model(gateway, vision, messages_client):
    agent = await gateway(**vision)
    sample = await agent.post("/samples", {"group": {"id": "items"}, "wait": 100})
    create = agent.client(sample).responses.create
    red, blue = ([{"type": "input_image", "image_url": each.data_url}] for each in (RED, BLUE))
    first = await create(model="any", input=[{"role": "user", "content": red}])
    output = {"type": "function_call_output", "call_id": "1", "output": blue}
    await create(model="any", previous_response_id=first.id, input=[output])
    await agent.reward(sample, 1)

    sample = await agent.open({"id": "blocks"})
    create = partial(messages_client(sample).messages.create, model="any", max_tokens=6)
    sources = [{"type": "base64", "data": each.data_url.partition(",")[2]} for each in (RED, BLUE)]
    red, blue = ([{"type": "image", "source": source}] for source in sources)
    first = await create(messages=(messages := [{"role": "user", "content": red}]))
    result = {"type": "tool_result", "tool_use_id": "1", "content": blue}
    await create(
        messages=[*messages, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    )
    await agent.reward(sample, 1)

    for group in await agent.groups(2):
        assert group.experiences[0].media == (RED, BLUE)
        assert_logprobs_follow_from_the_images(group, vision["engine"]["model"])


@pytest.mark.slow
async def test_a_workflows_openai_client_takes_data_urls_only(rig, vision, tmp_path):
    (tmp_path / "red.png").write_bytes(RED.data)
    user = user_file(
        tmp_path,
        """
        import openai
        REFUSED = []

        async def flow(task, ctx):
            recording, messages = ctx.openai(), []
            for part in task.data["parts"]:
                asked = [*messages, {"role": "user", "content": [part]}]
                try:
                    answer = await recording.async_client.chat.completions.create(model="any", messages=asked)
                    messages = [*asked, answer.choices[0].message]
                except openai.BadRequestError as error:
                    REFUSED.append(error.message)
            return recording.experiences(1)
        """,
    )
    started = await rig(workflow="user.py:flow", **vision)
    await started.roll([rs.Task(data={"parts": list(map(part, [BLUE.data_url, f"{tmp_path}/red.png", RED.data_url]))})])
    (group,) = await started.delivered()
    assert group.experiences[0].media == (BLUE, RED) and "is not opened or fetched" in user.REFUSED[0]
    assert_logprobs_follow_from_the_images(group, vision["engine"]["model"])


async def test_no_file_is_opened_and_no_address_fetched(gateway, tmp_path, monkeypatch):
    (path := tmp_path / "red.png").write_bytes(RED.data)
    reached, opened = [], []
    monkeypatch.setattr(media, "open", lambda *given: opened.append(given) or io.BytesIO(RED.data), raising=False)
    agent = await gateway()
    sample = await agent.open({"id": "one"})
    async with await asyncio.start_server(lambda _, writer: reached.append(writer.close()), "127.0.0.1", 0) as server:
        host, port = server.sockets[0].getsockname()
        for url in (str(path), path.as_uri(), f"http://{host}:{port}/red.png"):
            for role, named in (("user", part(url)), ("tool", part(url)), ("user", {"type": "image", "path": url})):
                with pytest.raises(openai.BadRequestError, match="is not opened or fetched: give the image as a data"):
                    messages = [{"role": role, "content": [named]}]
                    await agent.client(sample).chat.completions.create(model="any", messages=messages)
        assert (reached, opened, (await agent.counts())["calls"]) == ([], [], 0)

        # Both watches do notice what they watch for.
        reader, writer = await asyncio.open_connection(host, port)
        await reader.read()
        writer.close()
        assert rs.image(path) == RED and len(reached) == len(opened) == 1


async def test_a_bad_image_or_a_text_model_is_refused_off_the_event_loop(gateway, monkeypatch):
    threads, to_pil = [], media.Media.to_pil
    monkeypatch.setattr(media.Media, "to_pil", lambda one: threads.append(threading.current_thread()) or to_pil(one))
    agent = await gateway()
    sample = await agent.open({"id": "one"})
    for url, said in {RED.data_url[:102]: "the image is damaged", RED.data_url: "image"}.items():
        assert said in (await agent.say(sample, [part(url)], expect=400))["message"]
    assert threads and threading.current_thread() not in threads

    with pytest.raises(openai.BadRequestError, match="has `images` beside its `content`"):
        messages = [{"role": "user", "content": "What is this?", "images": [RED.data_url]}]
        await agent.client(sample).chat.completions.create(model="any", messages=messages)

    body = io.BytesIO(bytes(MAX_BODY_BYTES + 1))
    refusal = await agent.post(f"{sample['base_url']}/chat/completions", expect=413, data=body)
    assert "33,554,432 bytes, with all its images" in refusal["message"]
    assert await agent.say(sample, "still here")
