"""A workflow's stops and constraints, from `ctx.chat` to a real engine, and on to a trainer's batch and an export."""

import os
import re
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest

import rollstream as rs
from rollstream.client.collate import pad
from rollstream.client.export.rows import Selection, export
from rollstream.engines.client import EngineClient
from tests.support.command import read_jsonl

KINDS = [
    pytest.param("transformers", marks=pytest.mark.slow),
    pytest.param("vllm", marks=pytest.mark.vllm),
    pytest.param("openai", marks=pytest.mark.vllm),
]
WORKFLOW = """
async def solve(task, ctx):
    chat = ctx.chat(task.messages)
    replies = [await chat.generate(ignore_eos=True)]
    for constraint in ({"choices": ["yes", "no"]}, {"regex": "[a-c]{3}"}, {"schema": {"enum": [17, 230]}}):
        chat.add("user", "go on")
        replies.append(await chat.generate(**constraint))
    texts, ids = [reply.text for reply in replies], [reply.ids.tolist() for reply in replies]
    return chat.experience(info={"texts": texts, "ids": ids})
"""


@pytest.mark.parametrize("kind", KINDS)
async def test_the_engine_stops_and_constrains_a_chat_and_the_trainer_is_told(kind, toy_rig, tmp_path, request):
    (tmp_path / "flow.py").write_text(WORKFLOW)
    engine = {"kind": kind}
    if kind == "openai":
        engine |= {"url": request.getfixturevalue("vllm_url"), "args": {"api_key_env": "SERVER_KEY"}}
    complete, generated = EngineClient.complete, []

    async def recording(*arguments):
        reply = await complete(*arguments)
        generated.append(reply.ids.tolist())
        return reply

    sampling = {"max_tokens": 400, "ignore_eos": False, "stop": ["k", "m", "q"]}
    with mock.patch.dict(os.environ), mock.patch.object(EngineClient, "complete", recording):
        started = await toy_rig(engine=engine, workflow="flow.py:solve", sampling=sampling, reward=None)
        await started.roll([rs.Task(prompt="abc", n=4)])
    (group,) = await started.delivered()
    assert len(group.experiences) == 4
    batch = pad(group.experiences)
    for row, experience in enumerate(group.experiences):
        (free, *constrained), ids = experience.info["texts"], experience.info["ids"]
        assert not set(free) & set("kmq") and len(ids[0]) < 400
        assert ids[0] in generated, "the engine sampled past the stop string"
        assert re.fullmatch("(yes|no) [a-c]{3} (17|230)", " ".join(constrained))
        assert batch["input_ids"][row, batch["constrained"][row]].tolist() == np.concatenate(ids[1:]).tolist()

    end, masks = (await started.store.log.head()).position, [each.constrained.tolist() for each in group.experiences]
    for name, read in [("out.jsonl", read_jsonl), ("out.parquet", lambda path: pq.read_table(path).to_pylist())]:
        await export(started.history, end, tmp_path / name, Selection())
        assert [row["constrained"] for row in read(tmp_path / name)] == masks
