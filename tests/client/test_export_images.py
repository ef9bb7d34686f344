"""Exports keep images as their original bytes, and the experiences' further arrays."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rollstream as rs
from rollstream.client.export.rows import Selection, export
from rollstream.wire.messages import images_in
from tests.support.command import read_jsonl
from tests.support.scripted import user_file

NOISE = rs.image(Image.fromarray(np.random.default_rng(0).integers(0, 256, (640, 640, 3), np.uint8)))
RED, BLUE = (rs.image(Image.new("RGB", (8, 8), colour)) for colour in ("red", "blue"))
WORKFLOW = """
    import numpy as np
    import rollstream as rs
    from rollstream.wire.messages import images_in

    def flow(task, ctx):
        messages = [*task.messages, {"role": "assistant", "content": f"reply {ctx.sample}"}]
        if "later" in task.data and ctx.sample:
            messages += [{"role": "user", "content": [{"type": "image", "image": task.data["later"]}]}, messages[-1]]
        made = rs.Experience(prompt_ids=[1], response_ids=[2, 3], logprobs=[-1, -2], reward=ctx.sample)
        made.messages, made.media = messages, images_in(messages)
        if task.id == "noise":
            made.arrays = {"top_logprobs": np.array([[-1, -np.inf], [-2, -3]], np.float32), "reward": np.ones(2)}
            made.input_arrays = {"routed_experts": np.arange(12, dtype=np.uint8).reshape(2, 3, 2)}
        return made
"""


@pytest.fixture
async def exported(rig, tmp_path):
    """A function that exports a run of a text task and then two with images, and returns the file's path."""
    user_file(tmp_path, WORKFLOW)
    started = await rig(workflow="user.py:flow", pipeline={"save_raw": True})
    for task in (
        rs.Task(id="text", prompt="plain", n=2, data={"images": [], "top_logprobs": 1}),
        rs.Task(id="noise", messages=[{"role": "user", "content": ["a", NOISE, "b"]}], n=8),
        rs.Task(id="red", messages=[{"role": "user", "content": [RED]}], n=2, data={"later": BLUE}),
    ):
        await started.roll([task])

    async def write(name, **selection):
        await export(
            started.history, (await started.store.log.head()).position, tmp_path / name, Selection(**selection)
        )
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
async def test_chats_are_read_back_as_tasks_and_store_each_image_once(exported, name, tmp_path):
    tasks = list(rs.read_tasks(path := await exported(name, chat=True)))
    assert [images_in(task.messages) for task in tasks] == [()] * 2 + [(NOISE,)] * 8 + [(RED,), (RED, BLUE)]
    assert [part.get("text") for part in tasks[2].messages[0]["content"]] == ["a", None, "b"]
    assert (tasks[0].prompt, tasks[0].data["source_images"], tasks[2].reference) == ("plain", [], "reply 0")
    assert tasks[-1].data["later"].strip('"') == BLUE.data_url
    assert sum(file.stat().st_size for file in (path, *tmp_path.glob("out.images/*"))) < 1.1 * len(NOISE.data)


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
async def test_tokens_have_their_images_and_arrays(exported, name):
    path = await exported(name, unique=True)
    # All have the same tokens, and differ only in their images.
    text, noise, _, both = read_jsonl(path) if name == "out.jsonl" else pq.read_table(path).to_pylist()
    files = [(path.parent / one).read_bytes() if name == "out.jsonl" else one["bytes"] for one in both["images"]]
    assert files == [RED.data, BLUE.data] and json.loads(both["prompt"])[0]["content"] == [{"type": "image"}]
    assert noise["top_logprobs"] == [[-1, None if name == "out.jsonl" else -np.inf], [-2, -3]]
    assert noise["routed_experts"] == np.arange(12).reshape(2, 3, 2).tolist()
    assert (noise["reward"], noise["array_reward"]) == (0, [1, 1])
    assert (text["top_logprobs"], text["source_top_logprobs"], text["images"]) == (None, 1, [])


async def test_the_raw_copy_has_each_image_once_for_its_group(exported, tmp_path):
    (path,) = (tmp_path / "run/raw").iterdir()
    text, noise, _ = read_jsonl(path)
    assert "images" not in text and noise["images"] == {NOISE.digest: NOISE.data_url}
    assert [one["media"] for one in noise["experiences"]] == [[{"sha256": NOISE.digest}]] * 8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
async def test_datasets_and_trl_load_the_images(exported, name, tmp_path, monkeypatch):
    import datasets
    from trl.data_utils import prepare_multimodal_messages

    def load(path):
        if name == "out.parquet":
            return datasets.Dataset.from_parquet(str(path), cache_dir=tmp_path / "cache")
        loaded = datasets.Dataset.from_json(str(path), cache_dir=tmp_path / "cache")
        return loaded.cast_column("images", datasets.List(datasets.Image()))

    monkeypatch.chdir(tmp_path)
    chat = load(await exported(name, chat=True))[-1]
    messages = prepare_multimodal_messages(chat["messages"], chat["images"])
    assert [messages[index]["content"][0]["image"].getpixel((0, 0)) for index in (0, 2)] == [(255, 0, 0), (0, 0, 255)]
    text, noise, red = load(await exported(f"pairs-{name}", pairs=True))
    (asked,) = prepare_multimodal_messages(noise["prompt"], noise["images"])
    assert asked["content"][1]["image"].tobytes() == NOISE.to_pil().tobytes() and text["images"] == []
    assert [len(red[column]) for column in ("images", "chosen_images", "rejected_images")] == [1, 1, 0]
