"""`engine.tokenizer` on each kind of engine."""

import json
import os
from contextlib import asynccontextmanager
from unittest import mock

import numpy as np
import pytest

from rollstream.config.engine import EngineConfig
from rollstream.engines.protocol import Constraint, Request
from rollstream.engines.registry import make_engine
from rollstream.errors import InputError, PermanentError
from rollstream.wire import Sampling

PROMPT = np.array([5, 6, 7], np.int32)
KINDS = [
    pytest.param("transformers", marks=pytest.mark.slow),
    pytest.param("vllm", marks=pytest.mark.vllm),
    pytest.param("openai", marks=pytest.mark.vllm),
]


@asynccontextmanager
async def started(**settings):
    engine = make_engine(EngineConfig(**settings))
    try:
        with mock.patch.dict(os.environ):
            info = await engine.start()
        yield engine, info
    finally:
        await engine.close()


@pytest.fixture
def settings(kind, tiny_model, request):
    server = (
        {"url": request.getfixturevalue("vllm_url"), "args": {"api_key_env": "SERVER_KEY"}} if kind == "openai" else {}
    )
    return {"kind": kind, "model": str(tiny_model)} | server


def changed_tokenizer(model, folder, **special):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_special_tokens(special)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("kind", KINDS)
async def test_an_engine_uses_and_reports_the_tokenizer_of_the_config(settings, tiny_model, tmp_path):
    folder = changed_tokenizer(tiny_model, tmp_path, eos_token="<|im_start|>")
    async with started(**settings, tokenizer=folder) as (engine, info):
        assert (info.tokenizer, info.revision) == (folder, None)
        if settings["kind"] != "openai":  # A server ends replies by its own tokenizer.
            reply = await engine.generate(Request(PROMPT, Sampling(), 0, constraint=Constraint(regex="ab")))
            assert (reply.ids.tolist(), reply.finish_reason) == ([3, 4, 1], "stop")


@pytest.mark.parametrize("kind", KINDS)
async def test_a_tokenizer_with_more_ids_than_the_model_is_refused(settings, tiny_model, tmp_path):
    with pytest.raises(InputError, match=r"engine\.tokenizer: .* has 49 token ids"):
        async with started(**settings, tokenizer=changed_tokenizer(tiny_model, tmp_path, eos_token="<|new|>")):
            pass


@pytest.mark.slow
async def test_sim_writes_in_the_tokenizer_of_the_config(tiny_model):
    async with started(kind="sim", tokenizer=str(tiny_model), args={"replies": ["abc"]}) as (engine, info):
        assert info.tokenizer == str(tiny_model)
        assert (await engine.generate(Request(PROMPT, Sampling(), 0))).ids.tolist() == [3, 4, 5, 2]
        assert (await engine.generate(Request(PROMPT, Sampling(stop=("ab",)), 0))).ids.tolist() == [3, 4]
    async with started(kind="sim", tokenizer=str(tiny_model)) as (engine, _):
        assert set((await engine.generate(Request(PROMPT, Sampling(), 0))).ids) == set(range(3, 29))


@pytest.mark.slow
async def test_a_tokenizer_that_llguidance_cannot_read_costs_only_constrained_requests(tiny_model, tmp_path):
    file = tmp_path / "tokenizer.json"
    changed_tokenizer(tiny_model, tmp_path)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"decoder": {"type": "Fuse"}}))
    async with started(kind="transformers", model=str(tiny_model), tokenizer=str(tmp_path)) as (engine, _):
        with pytest.raises(PermanentError, match="llguidance cannot use this model's tokenizer"):
            await engine.generate(Request(PROMPT, Sampling(), 0, constraint=Constraint(regex="a")))
        assert len(await engine.generate(Request(PROMPT, Sampling(3, ignore_eos=True), 0))) == 3
