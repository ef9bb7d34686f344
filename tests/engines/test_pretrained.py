"""Stops, reshaped logprobs and constraints on a pretrained model, whose tokens are words and parts of characters.

With `-s`, these tests print the figures of docs/engines.md.
"""

import json
import os
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import pytest_asyncio

from rollstream.config.engine import EngineConfig
from rollstream.engines.constraints import Grammars
from rollstream.engines.protocol import Constraint
from rollstream.episodes.call_limits import answer_or_call, starts_call
from rollstream.rendering.renderer import load_renderer
from tests.support.conformance import Subject, ask, asking, assert_stops_at_5, distribution
from tests.support.scripted import ADD, CALL
from tests.support.vllm_server import KEY, vllm_serve

pytestmark = [pytest.mark.model, pytest.mark.asyncio(loop_scope="module")]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KINDS = ["transformers", pytest.param("vllm", marks=pytest.mark.vllm), pytest.param("openai", marks=pytest.mark.vllm)]


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=KINDS)
async def subject(request, tmp_path_factory):
    settings = {"kind": request.param, "model": SMOL, "max_length": 512}
    with ExitStack() as stack:
        if request.param == "openai":
            log = tmp_path_factory.mktemp("serve") / "log"
            url = stack.enter_context(vllm_serve(SMOL, log, "--max-model-len=512", "--kv-cache-memory-bytes=256M"))
            settings |= {"url": url, "args": {"api_key_env": "SERVER_KEY"}}
        made = Subject(EngineConfig(**settings), [SMOL])
        with mock.patch.dict(os.environ, SERVER_KEY=KEY):
            await made.start()
        yield made
        await made.engine.close()


def prompt_of(subject, text):
    chat = subject.tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    return np.array(chat["input_ids"], np.int32)


async def test_a_stop_at_token_5_of_400_ends_generation(subject):
    prompt = prompt_of(subject, "Tell a long story about a lighthouse.")
    free = (await subject.engine.generate(ask(prompt, tokens=5, temperature=0))).ids.tolist()
    by_string = ask(prompt, tokens=400, temperature=0, stop=(subject.text(free[3:5]),))
    by_token = asking(ask(prompt, tokens=400, temperature=0, ignore_eos=False), stop_ids=(free[4],))
    sampled = [await assert_stops_at_5(subject, request, free) for request in (by_string, by_token)]
    print(f"\n{subject.kind}: tokens sampled with a stop string and with a stop token: {sampled}")


async def test_logprobs_under_min_p_and_a_penalty_are_those_of_a_forward_pass_with_the_same_rule(subject):
    prompt = prompt_of(subject, "Tell a long story about a lighthouse.")
    requests = [ask(prompt, seed, 32, temperature=0.8, min_p=0.1, repetition_penalty=1.3) for seed in range(4)]
    same_rule, temperature_only = [], []
    for request, reply in zip(requests, await subject.all(requests), strict=True):
        same_rule += [*abs(reply.logprobs - subject.expected(request, reply))]
        temperature_only += [*abs(reply.logprobs - subject.expected(ask(prompt, temperature=0.8), reply))]
    assert len(same_rule) == 128 and np.max(same_rule) < 1e-3 and np.max(temperature_only) > 0.5
    print(f"\n{subject.kind}: off by {max(same_rule):.1e}, and by {max(temperature_only):.1f} with temperature only")


async def test_a_reply_keeps_to_a_schema(subject):
    prompt = prompt_of(subject, "Give the capital of France and its number of districts, as JSON.")
    fields = {"city": {"enum": ["Paris", "Lyon"]}, "districts": {"type": "integer", "minimum": 1, "maximum": 99}}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    request = asking(ask(prompt, 0, 60, False, temperature=0), constraint=Constraint(json.dumps(schema)))
    answer = json.loads(subject.text((await subject.engine.generate(request)).ids[:-1]))
    assert answer.keys() == fields.keys() and answer["city"] == "Paris" and 1 <= answer["districts"] <= 99


async def test_beside_tools_a_reply_calls_or_keeps_to_the_schema_with_the_logprobs_of_that_mask(subject, tmp_path):
    renderer = load_renderer(EngineConfig(model=SMOL), tmp_path)
    constraint = answer_or_call(renderer, '{"const": {"sum": 5}}', [ADD])
    grammars, gaps = Grammars(lambda: subject.tokenizer), []
    for text, calls in (CALL, True), ('{"sum": 5}', False):
        prompt = prompt_of(subject, f"Repeat this exactly: {text}")
        prompt = np.concatenate([prompt, renderer.tokenizer.encode(f"{text}\n{text}\n")])
        request = asking(ask(prompt, 0, 20, False, temperature=0.5), constraint=constraint)
        reply, matcher = await subject.engine.generate(request), await grammars.matcher(request)
        assert starts_call(renderer, reply.ids) == calls
        assert calls or json.loads(subject.text(reply.ids[:-1])) == {"sum": 5}
        rows = subject.logits(np.concatenate([prompt, reply.ids]), 0)[len(prompt) - 1 :]
        for row, token, logprob in zip(rows, reply.ids.tolist(), reply.logprobs, strict=False):
            gaps.append(abs(distribution(np.where(matcher.allowed(), row, -np.inf), request.sampling)[token] - logprob))
            matcher.advance(token)
    assert max(gaps) < 1e-3
    print(f"\n{subject.kind}: under a schema beside tools, {len(gaps)} logprobs are off by {max(gaps):.1e}")


async def test_a_stop_string_may_end_inside_a_token_or_with_a_character_of_several_tokens(subject):
    prompt, forced = prompt_of(subject, "Hello"), Constraint(choices=("Information 🦙 and more",))
    for stop, text in [("form", "Information"), ("n 🦙", "Information 🦙")]:
        reply = await subject.engine.generate(asking(ask(prompt, 0, 60, False, stop=(stop,)), constraint=forced))
        assert (subject.text(reply.ids), reply.finish_reason) == (text, "stop")
