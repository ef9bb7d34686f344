"""The conformance suite for all engines. Each is started once, and a real one is compared with a plain forward pass."""

import asyncio
import itertools
import json
import os
import re
import time
from unittest import mock

import numpy as np
import pytest
import pytest_asyncio

import rollstream as rs
from rollstream.config.engine import EngineConfig
from rollstream.engines.capabilities import SETTINGS
from rollstream.engines.chunks import PartialReply
from rollstream.engines.protocol import Constraint
from rollstream.errors import InputError, PermanentError
from rollstream.wire import Sampling
from rollstream.wire.media import Media
from rollstream.wire.tokens import Tokens
from tests.support.conformance import END, Subject, ask, asking, assert_stops_at_5, distribution, ids, penalised
from tests.support.started import started
from tests.support.vision import VisionReference, noise, png
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

LENGTH, AT_ONCE = 512, 8
KINDS = [
    "sim",
    pytest.param("transformers", marks=pytest.mark.slow),
    pytest.param("vllm", marks=pytest.mark.vllm),
    pytest.param("openai", marks=pytest.mark.vllm),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=KINDS)
async def subject(request, tmp_path_factory):
    kind, folders = request.param, [tmp_path_factory.getbasetemp()] * 2
    settings = {"args": {"latency": 0.002}, "max_length": LENGTH}
    if kind != "sim":
        folders = [request.getfixturevalue(name) for name in ("tiny_model", "other_model")]
        args = {"transformers": {"max_batch": AT_ONCE}, "vllm": {"max_num_seqs": AT_ONCE}}
        settings = {"model": str(folders[0]), "args": args.get(kind, {"api_key_env": "SERVER_KEY"})}
    if kind == "openai":
        settings["url"] = request.getfixturevalue("vllm_url")
    made = Subject(EngineConfig(kind=kind, **settings), folders)
    with mock.patch.dict(os.environ):  # vLLM sets variables that other tests' processes should not inherit.
        await made.start()
    yield made
    await made.engine.close()


@pytest.fixture
def real(subject):
    """Return the subject, and skip the test if its engine has no model."""
    if subject.kind == "sim":
        pytest.skip("sim has no model")
    return subject


async def test_an_engine_reports_its_max_length_and_generates_up_to_it(subject):
    assert subject.info.max_length == LENGTH
    request = ask(ids(LENGTH - 5), tokens=5)
    reply = await subject.engine.generate(request)
    assert (len(reply.ids), reply.finish_reason, reply.spans) == (5, "length", [(0, 5, subject.version)])
    assert (reply.ids.dtype, reply.logprobs.dtype, reply.logprobs.shape) == (np.int32, np.float32, (5,))
    subject.assert_exact(request, reply)


async def test_a_seed_gives_the_same_reply_alone_and_in_any_batch(subject):
    request = ask(ids(20), seed=2**61 + 5, tokens=24)
    alone = await subject.engine.generate(request)
    others = [ask(ids(5 + 9 * seed, seed), seed, tokens=3 + 2 * seed) for seed in range(12)]
    for place in (0, 5, 12):
        replies = await subject.all([*others[:place], request, *others[place:]])
        assert replies[place].ids.tolist() == alone.ids.tolist()


async def test_other_seeds_give_other_replies(subject):
    replies = await subject.all([ask(ids(20), seed) for seed in range(16)])
    assert len({reply.ids.tobytes() for reply in replies}) == 16


async def test_more_prompt_tokens_at_once_than_one_forward_pass_takes(real):
    requests = [ask(ids(LENGTH - 10, seed=100 + index), seed=index, tokens=2) for index in range(2 * AT_ONCE)]
    for request, reply in zip(requests, await real.all(requests), strict=True):
        real.assert_exact(request, reply)


async def test_logprobs_are_of_the_distribution_sampled_from(real):
    """The requests share a batch, where an engine is likeliest to mix one request's settings with another's."""
    settings = [
        {},
        {"temperature": 0.7},
        {"temperature": 0},
        {"temperature": 0, "top_k": 2},
        {"top_k": 5},
        {"top_k": 10_000},
        {"top_p": 0.6},
        {"temperature": 1.5, "top_k": 12, "top_p": 0.8},
        {"min_p": 0.3},
        {"min_p": 0.2, "temperature": 0.6},
        {"repetition_penalty": 1.6},
        {"repetition_penalty": 0.7, "temperature": 0, "min_p": 0.5},
        {"repetition_penalty": 1.3, "temperature": 1.4, "min_p": 0.25, "top_k": 20, "top_p": 0.8},
    ]
    requests = [ask(ids(1 + 11 * (n % 9), n), n, tokens=5 + 3 * n, **given) for n, given in enumerate(settings * 2)]
    for request, reply in zip(requests, await real.all(requests), strict=True):
        real.assert_exact(request, reply)


async def test_tokens_come_as_often_as_their_logprobs_say(real):
    prompt, draws = ids(6), 400
    requests = [ask(prompt, seed, tokens=1, temperature=0.3, top_k=4) for seed in range(draws)]
    counts = np.bincount([reply.ids[0] for reply in await real.all(requests)], minlength=48)
    expected = draws * np.exp(distribution(real.logits(prompt, real.version)[-1], requests[0].sampling))
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()


async def test_temperature_0_takes_the_likeliest_token(real):
    reply = await real.engine.generate(ask(prompt := ids(9), temperature=0))
    assert reply.ids.tolist() == real.logits(np.concatenate([prompt, reply.ids]), real.version)[8:-1].argmax(1).tolist()


async def test_a_reply_ends_with_the_end_token_unless_that_is_ignored(real):
    requests = [ask(ids(8, seed), seed, tokens=40, ignore_eos=False) for seed in range(16)]
    replies = await real.all(requests)
    assert {reply.finish_reason for reply in replies} == {"stop", "length"}
    for request, reply in zip(requests, replies, strict=True):
        assert END not in reply.ids[:-1]
        assert (reply.finish_reason == "stop") == (reply.ids[-1] == END)
        assert reply.finish_reason == "stop" or len(reply.ids) == 40
        real.assert_exact(request, reply)
    seed, short = min(enumerate(replies), key=lambda pair: len(pair[1].ids))
    longer = await real.engine.generate(ask(ids(8, seed), seed, tokens=40))
    assert (len(longer.ids), longer.ids[: len(short.ids)].tolist()) == (40, short.ids.tolist())


async def test_a_built_in_engine_takes_every_sampling_setting_and_no_image_for_a_text_model(subject):
    constraints = {"constraint", "grammar"}
    further = {"sim": {"adapter"}, "openai": constraints}.get(subject.kind, {"adapter", *constraints})
    assert set(subject.info.capabilities) == SETTINGS | {"chunks", "sleep", "score_top_logprobs"} | further


async def free_reply(subject, wanted, **sampling):
    """Return the first request of 400 tokens, and the first 12 ids of its reply, for which `wanted(ids)` holds."""
    for first in range(0, 1000, AT_ONCE):
        replies = await subject.all([ask(ids(8), seed, **sampling) for seed in range(first, first + AT_ONCE)])
        for seed, reply in enumerate(replies, first):
            if len(reply) == 12 and wanted(reply.ids.tolist()):
                return ask(ids(8), seed, tokens=400, **sampling), reply.ids.tolist()
    raise AssertionError("no seed gives such a reply")


async def test_a_stop_string_that_spans_tokens_ends_generation(subject):
    request, free = await free_reply(subject, lambda free: min(free[:5]) > END and len(set(free[:5])) == 5)
    stops = ("never", subject.text(free[6:11]), subject.text(free[2:5]), "nor this", "more than a server takes")
    await assert_stops_at_5(subject, ask(request.prompt, request.seed, 400, stop=stops), free)
    at_the_limit = await subject.engine.generate(ask(request.prompt, request.seed, 5, stop=stops))
    assert at_the_limit.finish_reason == "stop"


async def test_a_stop_string_may_hold_special_tokens(real):
    request, free = await free_reply(real, lambda free: free[3] == 1 and 1 not in free[:3])
    stop = real.text(free[2:5])
    assert "<|im_start|>" in stop
    await assert_stops_at_5(real, ask(request.prompt, request.seed, 400, stop=(stop,)), free)


async def test_a_stop_string_that_begins_in_the_prompt_does_not_count(real):
    request, free = await free_reply(real, lambda free: ids(8)[-1] not in free)
    stop = real.text([request.prompt[-1], free[0]])
    assert (await real.engine.generate(ask(request.prompt, request.seed, stop=(stop,)))).ids.tolist() == free


async def test_a_stop_token_ends_generation_unless_end_tokens_are_ignored(subject):
    request, free = await free_reply(subject, lambda free: free[4] not in free[:4], ignore_eos=False)
    await assert_stops_at_5(subject, asking(request, stop_ids=(free[4],)), free)
    ignoring = asking(ask(request.prompt, request.seed), stop_ids=(free[4],))
    assert (await subject.engine.generate(ignoring)).ids.tolist() == free


CONSTRAINTS = [
    (Constraint(choices=("yes", "no", "not yet", "no.")), ["yes", "no", "not yet", "no."]),
    (Constraint(regex=r"[a-c]{1,2}=\d"), [f"{a}{b}={n}" for a in "abc" for b in ("", *"abc") for n in range(10)]),
    (Constraint(schema=json.dumps({"type": "integer", "minimum": 95, "maximum": 230})), [*map(str, range(95, 231))]),
    (Constraint(grammar='start: json | "no" "."?\njson: %json {"enum": [17, 23]}'), ["17", "23", "no", "no."]),
]


async def test_constrained_replies_match_and_their_logprobs_are_those_of_a_masked_forward_pass(real):
    settings = [{}, {"temperature": 0}, {"temperature": 0.7, "repetition_penalty": 1.5, "min_p": 0.2, "top_k": 4}]
    cases = list(itertools.product([*CONSTRAINTS, (None, None)], settings * 2))
    requests = [
        asking(ask(ids(9, n // 4), n, ignore_eos=False, **given), constraint=constraint)
        for n, ((constraint, _), given) in enumerate(cases)
    ]
    for ((_, language), _), request, reply in zip(cases, requests, await real.all(requests), strict=True):
        real.assert_exact(request, reply, language)
        if language:
            assert (real.text(reply.ids[:-1]) in language, reply.ids[-1], reply.finish_reason) == (True, END, "stop")


async def test_a_constrained_reply_that_runs_out_of_tokens_says_so(real):
    reply = await real.engine.generate(asking(ask(ids(9), 0, 3, False), constraint=Constraint(regex="[a-c]{5}")))
    assert re.fullmatch("[a-c]{3}", real.text(reply.ids)) and reply.finish_reason == "length"


async def test_a_bad_constraint_fails_that_request_alone(real):
    good = asyncio.create_task(real.engine.generate(request := ask(ids(7), tokens=100)))
    for constraint, why in [
        (Constraint(regex="(a"), "unclosed group"),
        (Constraint(regex="(?=a)b"), "look-around"),
        (Constraint(regex="[A-C]"), "no token can continue"),
        (Constraint(regex="[ab]{2}[A-C]"), "no token can continue|does not keep to its constraint"),
        (Constraint(schema="{"), "truncated"),
        (Constraint(schema='{"type": "whole"}'), "Invalid type"),
        (Constraint(schema='{"type": "array", "uniqueItems": true}'), "uniqueItems"),
        (Constraint(schema="[" * 100_000), "recursion"),
        (Constraint(choices=()), "no choices"),
        (Constraint(regex="a", choices=("a",)), "exactly one"),
    ]:
        with pytest.raises(PermanentError, match=why):
            await real.engine.generate(asking(ask(ids(5), ignore_eos=False), constraint=constraint))
    with pytest.raises(PermanentError, match="ignore_eos"):
        await real.engine.generate(asking(ask(ids(5)), constraint=Constraint(regex="a")))
    real.assert_exact(request, await good)
    real.engine.check()


async def test_chunks_are_the_start_of_the_reply_also_across_an_update_and_up_to_a_stop(subject):
    old, chunks, begun = subject.version, [], asyncio.Event()
    request = asking(ask(ids(30), tokens=200), chunk_tokens=7)
    running = asyncio.create_task(subject.engine.generate(request, lambda chunk: (chunks.append(chunk), begun.set())))
    await begun.wait()
    await subject.swap()
    reply, sent = await running, Tokens.join(chunks)
    subject.assert_exact(request, reply)
    assert [version for *_, version in reply.spans] == ([old] if subject.kind in ("sim", "openai") else [old, old + 1])
    assert min(map(len, chunks)) >= 7 and 100 < len(sent) < len(reply) == 200
    start = reply[: len(sent)]
    assert (sent.ids.tolist(), sent.logprobs.tolist()) == (start.ids.tolist(), start.logprobs.tolist())
    assert (sent.spans, sent.finish_reason) == (start.spans, "")

    request, free = await free_reply(subject, lambda free: min(free[:5]) > END and len(set(free[:5])) == 5)
    stopping, chunks = ask(request.prompt, request.seed, 400, stop=(subject.text(free[2:5]),)), []
    reply = await subject.engine.generate(asking(stopping, chunk_tokens=5), chunks.append)
    assert (reply.ids.tolist(), reply.finish_reason, chunks) == (free[:5], "stop", [])
    subject.assert_exact(stopping, reply)


async def test_chunks_come_no_more_often_than_chunk_seconds(subject):
    request, chunks = asking(ask(ids(30), tokens=100), chunk_tokens=1), []
    start = time.monotonic()
    whole = await subject.engine.generate(asking(request, chunk_seconds=600), chunks.append)
    assert chunks == []

    seconds, start = (time.monotonic() - start) / 20, time.monotonic()
    reply = await subject.engine.generate(asking(request, chunk_seconds=seconds), chunks.append)
    assert 1 <= len(chunks) <= (time.monotonic() - start) / seconds
    sent = Tokens.join(chunks)
    assert reply.ids.tolist() == whole.ids.tolist() and sent.ids.tolist() == reply.ids[: len(sent)].tolist()
    subject.assert_exact(request, reply)


async def test_a_request_behind_a_full_batch_is_queued_until_it_runs(subject):
    if subject.kind in ("sim", "openai"):
        pytest.skip("this engine cannot tell")
    engine, chunks = subject.engine, [[] for _ in range(AT_ONCE + 2)]
    requests = [asking(ask(ids(9, n), n, tokens=500), chunk_tokens=1) for n in range(AT_ONCE + 2)]
    tasks = []

    def start(numbers):
        tasks.extend(asyncio.create_task(engine.generate(requests[n], chunks[n].append)) for n in numbers)

    start(range(AT_ONCE))
    await eventually(lambda: all(chunks[:AT_ONCE]))
    start([AT_ONCE, AT_ONCE + 1])
    seen = len(chunks[0])
    await eventually(lambda: len(chunks[0]) > seen + 2)
    assert [engine.is_queued(request) for request in requests] == [False] * AT_ONCE + [True, True]

    for task in (tasks[-1], tasks[0]):
        task.cancel()
        await asyncio.wait([task])
    await eventually(lambda: chunks[AT_ONCE])
    assert not tasks[AT_ONCE].done() and not any(map(engine.is_queued, requests))
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def test_a_streamed_reply_is_the_same_as_a_whole_one_however_it_ends(real):
    _, free = await free_reply(real, lambda free: min(free) > END)
    requests = [ask(ids(8), seed, tokens=40, ignore_eos=False) for seed in range(8)]
    requests += [ask(ids(8), seed, tokens=length) for seed, length in enumerate((1, 2, 3, 4, 5, 17))]
    requests += [ask(ids(8), seed, tokens=60, stop=tuple(real.text([each]) for each in free)) for seed in range(8)]
    requests += [asking(ask(ids(8), seed, tokens=60), stop_ids=tuple(free)) for seed in range(2)]
    requests += [asking(ask(ids(9), 0, ignore_eos=False), constraint=constraint) for constraint, _ in CONSTRAINTS]

    async def streamed(request, chunk_tokens):
        chunks = []
        reply = await real.engine.generate(asking(request, chunk_tokens=chunk_tokens), chunks.append)
        sent = [token for chunk in chunks for token in chunk.ids.tolist()]
        assert len(sent) < len(reply) and sent == reply.ids[: len(sent)].tolist()
        return reply

    wholes = await real.all(requests)
    for chunk_tokens in (1, 4):
        replies = await asyncio.gather(*(streamed(request, chunk_tokens) for request in requests))
        for whole, reply in zip(wholes, replies, strict=True):
            assert reply.ids.tolist() == whole.ids.tolist()
            assert (reply.finish_reason, reply.spans) == (whole.finish_reason, whole.spans)
            np.testing.assert_allclose(reply.logprobs, whole.logprobs, atol=1e-3, rtol=0)


async def test_streamed_replies_are_exact_through_updates_whether_they_run_or_are_queued(real, tmp_path):
    if real.kind == "openai":
        pytest.skip("this engine lets running requests finish before an update")
    requests = [
        asking(ask(ids(9, n), n, 300, temperature=0.7, repetition_penalty=1.3), chunk_tokens=(4, 7)[n % 2])
        for n in range(AT_ONCE + 2)
    ]
    requests[:4] = [
        asking(ask(ids(9), 1, 300, False), constraint=Constraint(regex="[a-c]{400}"), chunk_tokens=4),
        asking(ask(ids(9), 2, 300, stop=("never in a reply",)), chunk_tokens=4),
        asking(ask(ids(9), 3, 300), chunk_tokens=1),
        asking(ask(ids(9), 4, 300), chunk_tokens=300),
    ]
    old, chunks, tasks = real.version, [[] for _ in requests], []
    for request, sent in zip(requests, chunks, strict=True):
        tasks.append(asyncio.create_task(real.engine.generate(request, sent.append)))
        if request.constraint:
            # Its grammar takes time to compile, in which the later requests would fill the batch.
            await eventually(lambda: chunks[0])
    await eventually(lambda: chunks[1] and chunks[4])
    await real.swap()
    await eventually(lambda: chunks[4][-1].spans[-1][2] == old + 1)
    with pytest.raises(InputError):
        await real.engine.load(tmp_path, 99)
    await real.swap()

    replies = await asyncio.gather(*tasks)
    assert [version for *_, version in replies[4].spans] == [old, old + 1, old + 2]
    for request, reply, sent in zip(requests, replies, chunks, strict=True):
        assert (len(reply), reply.finish_reason) == (300, "length")
        # The constraint allows the same three letters everywhere, so these stand for all the texts that it allows.
        text = real.text(reply.ids)
        language = request.constraint and [(text[:at] + c).ljust(400, "a") for at in range(300) for c in "abc"]
        real.assert_exact(request, reply, language)
        if sent:
            start, sent = reply[: sum(map(len, sent))], Tokens.join(sent)
            assert (sent.ids.tolist(), sent.spans, sent.finish_reason) == (start.ids.tolist(), start.spans, "")


async def test_an_abort_reaches_the_engine_and_harms_no_other_request(subject):
    before = subject.tokens_sampled() if subject.kind != "sim" else 0
    first = asyncio.create_task(subject.engine.generate(ask(ids(5), tokens=2)))
    survivor = asyncio.create_task(subject.engine.generate(kept := ask(ids(7), tokens=40)))
    doomed = [asyncio.create_task(subject.engine.generate(ask(ids(9, n), n, tokens=500))) for n in range(64)]
    await first
    for task in doomed:
        task.cancel()
    await asyncio.wait(doomed)
    assert doomed[-1].cancelled() or subject.kind == "sim"
    subject.assert_exact(kept, await survivor)
    # Requests are served in order, so without the aborts this one would wait for nearly all of the 32,000 tokens.
    await subject.engine.generate(ask(ids(5)))
    assert subject.kind == "sim" or 54 <= subject.tokens_sampled() - before < 8000


@pytest.mark.parametrize("length", [1, 2, 30, LENGTH])
async def test_an_engine_scores_given_tokens(subject, length):
    scores = await subject.engine.score(tokens := ids(length))
    assert (scores.dtype, scores.shape) == (np.float32, (length - 1,))
    assert (scores <= 0).all()
    if subject.kind != "sim":
        rows = subject.logits(tokens, subject.version)
        expected = [distribution(row, Sampling())[token] for row, token in zip(rows, tokens[1:], strict=False)]
        np.testing.assert_allclose(scores, expected, atol=1e-3, rtol=0)


async def test_a_token_that_the_model_lacks_fails_that_request_alone(real):
    good = asyncio.create_task(real.engine.generate(request := ask(ids(7))))
    with pytest.raises(PermanentError, match="vocabulary"):
        await real.engine.generate(ask(np.array([5, 100_000], np.int32)))
    real.assert_exact(request, await good)
    real.engine.check()


async def test_a_long_prompt_seen_before_an_update_is_prefilled_again_after_it(subject):
    request = ask(ids(400))
    for _ in range(2):
        subject.assert_exact(request, await subject.engine.generate(request))
        await subject.swap()
        reply = await subject.engine.generate(request)
        assert reply.spans == [(0, 12, subject.version)]
        subject.assert_exact(request, reply)


async def test_requests_in_flight_say_which_version_gave_each_token(subject):
    old, requests = subject.version, [ask(ids(130 + n, n), n, tokens=150 + 7 * n, temperature=0.7) for n in range(12)]
    first = asyncio.create_task(subject.engine.generate(ask(ids(5), tokens=20)))
    running = asyncio.ensure_future(subject.all(requests))
    await first
    await subject.swap()
    replies = await running
    for request, reply in zip(requests, replies, strict=True):
        subject.assert_exact(request, reply)
    versions = {tuple(version for *_, version in reply.spans) for reply in replies}
    if subject.kind in ("sim", "openai"):
        assert versions == {(old,)}
    else:
        assert (old, old + 1) in versions


async def test_a_folder_without_weights_is_refused_and_the_old_ones_go_on(real, tmp_path):
    with pytest.raises(InputError, match="no safetensors"):
        await real.engine.load(tmp_path, 99)
    reply = await real.engine.generate(request := ask(ids(7)))
    assert reply.spans == [(0, 12, real.version)]
    real.assert_exact(request, reply)


async def test_sleeping_and_waking_changes_no_reply(subject):
    before = await subject.engine.generate(request := ask(ids(200)))
    await subject.engine.sleep()
    await subject.engine.wake()
    subject.engine.check()
    assert (await subject.engine.generate(request)).ids.tolist() == before.ids.tolist()


def assert_likeliest(top_ids, top_logprobs, count, expected=None):
    """Assert that each row has the `count` likeliest tokens of its row of `expected` logprobs, if there is a model."""
    assert (top_ids.dtype, top_logprobs.dtype) == (np.int32, np.float32)
    assert top_ids.shape == top_logprobs.shape == (len(top_ids), count) and (top_ids >= 0).all()
    for row_ids, row in zip(top_ids, top_logprobs, strict=True):
        assert len(set(row_ids[row > -np.inf])) == (row > -np.inf).sum() and np.exp(row).sum() < 1.001
    if expected is not None:
        np.testing.assert_allclose(top_logprobs, -np.sort(-expected)[:, :count], atol=1e-3, rtol=0)
        kept = top_logprobs > -np.inf
        np.testing.assert_allclose(
            top_logprobs[kept], np.take_along_axis(expected, top_ids, 1)[kept], atol=1e-3, rtol=0
        )


def assert_top_logprobs(subject, request, reply):
    """Assert that a reply has the top-k of the distribution that each token was sampled from, if it asked for one."""
    subject.assert_exact(request, reply)
    sampling, tokens, expected = request.sampling, np.concatenate([request.prompt, reply.ids]), []
    if not sampling.top_logprobs:
        assert not reply.arrays
        return
    for start, end, version in reply.spans if subject.kind != "sim" else ():
        rows = subject.logits(tokens, version)
        for at in range(len(request.prompt) + start, len(request.prompt) + end):
            expected.append(distribution(penalised(rows[at - 1], tokens[:at], sampling.repetition_penalty), sampling))
    assert len(reply.arrays["top_ids"]) == len(reply)
    top = reply.arrays["top_ids"], reply.arrays["top_logprobs"]
    assert_likeliest(*top, sampling.top_logprobs, np.array(expected) if expected else None)


async def test_top_logprobs_are_of_the_distribution_sampled_from_whatever_shares_the_batch(subject):
    settings = [
        {"top_logprobs": 1},
        {},
        {"top_logprobs": 20, "temperature": 0.7},
        {"top_logprobs": 3, "temperature": 0},
        {"top_logprobs": 8, "top_k": 3},
        {"top_logprobs": 12, "top_p": 0.3, "temperature": 0.5},
        {"top_logprobs": 5, "min_p": 0.4, "repetition_penalty": 1.4},
    ]
    requests = [ask(ids(3 + 5 * n, n), n, tokens=6 + n, **given) for n, given in enumerate(settings)]
    replies, _ = await asyncio.gather(subject.all(requests), subject.engine.score(ids(20)))
    for request, reply in zip(requests, replies, strict=True):
        assert_top_logprobs(subject, request, reply)


async def test_a_trainer_renormalises_to_the_engines_logprobs(real):
    import torch

    rules = [
        {"top_p": 0.8, "top_k": 9, "min_p": 0.05},
        {"top_p": 0.9, "top_logprobs": 2},
        {"top_k": 3, "top_logprobs": 4},
    ]
    requests = [ask(ids(5), n, tokens=12, temperature=0.7, **rule) for n, rule in enumerate(rules)]
    for request, reply in zip(requests, await real.all(requests), strict=True):
        sampled = {"response_ids": reply.ids, "logprobs": reply.logprobs, "arrays": reply.arrays}
        batch = rs.collate([one := rs.Experience(prompt_ids=request.prompt, sampling=request.sampling, **sampled)])
        logits = torch.as_tensor(real.logits(one.tokens, real.version))[None]
        torch.testing.assert_close(rs.sampler_logprobs(logits, batch), batch["logprobs"], atol=1e-3, rtol=0)


async def test_top_logprobs_survive_an_event_loop_that_falls_behind_the_model(subject):
    # vLLM then merges the outputs that have queued up, and lists their tokens in another way.
    request = asking(ask(ids(9), tokens=40, top_logprobs=20), chunk_tokens=1)
    delays = [0.5 * (subject.kind == "vllm")] * 2
    reply = await subject.engine.generate(request, lambda _: time.sleep(delays.pop() if delays else 0))
    assert_top_logprobs(subject, request, reply)


async def test_top_logprobs_survive_chunks_an_update_a_resume_and_a_stop_string(subject):
    request, chunks, begun = asking(ask(ids(9), tokens=100, top_logprobs=4), chunk_tokens=7), [], asyncio.Event()
    running = asyncio.create_task(subject.engine.generate(request, lambda chunk: (chunks.append(chunk), begun.set())))
    await begun.wait()
    await subject.swap()
    assert_top_logprobs(subject, request, await running)
    assert_top_logprobs(subject, request, Tokens.join(chunks))

    partial = PartialReply(request, chunks[:1])
    partial.add(await subject.engine.generate(partial.remaining()))
    assert_top_logprobs(subject, request, partial.joined())

    request, free = await free_reply(subject, lambda free: min(free[:5]) > END and len(set(free[:5])) == 5)
    request = ask(request.prompt, request.seed, 400, stop=(subject.text(free[2:5]),), top_logprobs=4)
    reply = await subject.engine.generate(request)
    assert reply.ids.tolist() == free[:5]
    assert_top_logprobs(subject, request, reply)


@pytest.mark.parametrize("length", [1, 2, 30, LENGTH])
async def test_an_engine_scores_with_the_likeliest_tokens(subject, length):
    scores, expected = await subject.engine.score(tokens := ids(length), top_logprobs=5), None
    np.testing.assert_allclose(scores.logprobs, await subject.engine.score(tokens), atol=1e-3, rtol=0)
    if subject.kind != "sim":
        expected = np.array([distribution(row, Sampling()) for row in subject.logits(tokens, subject.version)])[:-1]
    assert len(scores.top_ids) == length - 1
    assert_likeliest(scores.top_ids, scores.top_logprobs, 5, expected)


async def test_more_top_logprobs_than_the_vocabulary_fail_that_request_alone(real):
    if real.kind == "openai":
        pytest.skip("the server has a limit of its own")
    good = asyncio.create_task(real.engine.generate(request := ask(ids(7))))
    with pytest.raises(PermanentError, match="vocabulary"):
        await real.engine.generate(ask(ids(5), top_logprobs=49))
    with pytest.raises(PermanentError, match="vocabulary"):
        await real.engine.score(ids(5), top_logprobs=49)
    real.assert_exact(request, await good)


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=KINDS[1:3])
async def seeing(request, tmp_path_factory):
    """Return an engine that has the capability `image`, and the reference for its model."""
    reference = VisionReference(tmp_path_factory.mktemp("vision"), "idefics3")
    async with started(reference.folder, request.param, max_length=LENGTH) as engine:
        yield engine, reference


async def test_replies_and_scores_depend_on_each_requests_own_images(seeing):
    (engine, reference), first, second = seeing, noise(0, 48, 16), noise(1, 20, 20)
    text = "a prompt that is long enough to be kept in a prefix cache. " * 3
    cases = [(f"@{text}", first), (f"@{text}", second), (text,), ("@ or @?", first, second), ("@ or @?", second, first)]
    requests = [reference.ask(*case) for case in cases]
    for _ in range(2):
        replies = await asyncio.gather(*map(engine.generate, requests))
        assert max(reference.gaps(*pair).max() for pair in zip(requests, replies, strict=True)) < 1e-3
    assert reference.gaps(requests[0], replies[1]).max() > 0.02

    tokens, media = requests[-1].prompt, requests[-1].media
    scores = await engine.score(tokens, top_logprobs=3, media=media)
    expected = reference.logits(tokens, media)[:-1].log_softmax(-1).numpy()
    np.testing.assert_allclose(scores.logprobs, expected[np.arange(len(expected)), tokens[1:]], atol=1e-3, rtol=0)
    assert_likeliest(scores.top_ids, scores.top_logprobs, 3, expected)


async def test_the_image_token_is_never_sampled(seeing):
    engine, reference = seeing
    requests = [reference.ask("hi", seed=seed, tokens=60, temperature=2) for seed in range(16)]
    for request, reply in zip(requests, await asyncio.gather(*map(engine.generate, requests)), strict=True):
        assert reference.image_token not in reply.ids and reference.gaps(request, reply).max() < 1e-3


async def test_images_that_are_broken_or_do_not_match_their_tokens_fail_that_request_alone(seeing):
    (engine, reference), image = seeing, noise(0, 48, 16)
    running = asyncio.create_task(engine.generate(good := reference.ask("see @ here", image, tokens=60)))
    for media, why in [
        ((), "its 0 images"),
        ((image, image), "its 2 images"),
        ((Media("image", png()[:60]),), "image"),
    ]:
        with pytest.raises(PermanentError, match=why):
            await engine.generate(asking(good, media=media))
        with pytest.raises(PermanentError, match=why):
            await engine.score(good.prompt, media=media)
    assert reference.gaps(good, await running).max() < 1e-3
    engine.check()
