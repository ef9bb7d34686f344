"""The conformance suite for all engines. Each is started once, and a real one is compared with a plain forward pass."""

import asyncio
import itertools
import os
import re
from unittest import mock

import numpy as np
import pytest
import pytest_asyncio

from rollstream.config.engine import EngineConfig
from rollstream.engines.protocol import Request
from rollstream.engines.registry import make_engine
from rollstream.errors import InputError, PermanentError
from rollstream.wire import Sampling
from tests.support.vllm_server import get

pytestmark = pytest.mark.asyncio(loop_scope="module")

END, LENGTH, AT_ONCE = 2, 512, 8
KINDS = [
    "sim",
    pytest.param("transformers", marks=pytest.mark.slow),
    pytest.param("vllm", marks=pytest.mark.vllm),
    pytest.param("openai", marks=pytest.mark.vllm),
]


def ids(length, seed=0):
    return np.random.default_rng(seed).integers(3, 48, length, dtype=np.int32)


def ask(prompt, seed=0, tokens=12, ignore_eos=True, **sampling):
    return Request(prompt, Sampling(tokens, ignore_eos=ignore_eos, **sampling), seed)


class Subject:
    """The engine under test, with a reference model for each version of its weights."""

    def __init__(self, config, folders):
        self.kind, self.url, self.folders = config.kind, config.url, folders
        self.engine, self.version, self._models = make_engine(config), 0, []
        self._rows = 0
        if self.kind != "sim":
            from transformers import AutoModelForCausalLM

            self._models = [AutoModelForCausalLM.from_pretrained(folder) for folder in folders]

    async def start(self):
        self.info = await self.engine.start()
        if self.kind == "transformers":
            self.engine._model.register_forward_hook(self._count_rows)

    def _count_rows(self, model, inputs, output):
        self._rows += len(output.logits)

    async def all(self, requests):
        return await asyncio.gather(*map(self.engine.generate, requests))

    async def swap(self):
        await self.engine.load(self.folders[(self.version + 1) % 2], self.version + 1)
        self.version += 1

    def logits(self, tokens, version):
        import torch

        with torch.no_grad():
            return self._models[version % 2](torch.tensor(tokens[None].tolist())).logits[0].double().numpy()

    def assert_exact(self, request, reply):
        """Assert that each token's logprob is the one that the version named by its span gives it."""
        edges = [0, *(end for _, end, _ in reply.spans)]
        assert [span[:2] for span in reply.spans] == list(itertools.pairwise(edges)) and edges[-1] == len(reply.ids)
        for start, end, version in reply.spans if self._models else ():
            rows = self.logits(np.concatenate([request.prompt, reply.ids]), version)[len(request.prompt) - 1 :]
            expected = [distribution(rows[at], request.sampling)[reply.ids[at]] for at in range(start, end)]
            np.testing.assert_allclose(reply.logprobs[start:end], expected, atol=1e-3, rtol=0)

    def tokens_sampled(self):
        """Return how many tokens the engine has sampled, by its own count."""
        if self.kind == "transformers":
            return self._rows
        from prometheus_client import generate_latest

        text = get(self.url.replace("/v1", "/metrics")) if self.url else generate_latest().decode()
        return float(re.search(r"^vllm:generation_tokens_total\S* (\S+)", text, re.MULTILINE)[1])


def distribution(logits, sampling):
    """Return the logprobs after temperature, top_k and top_p, computed independently of any engine."""
    odds = np.exp((logits - logits.max()) / (sampling.temperature or 1))
    if sampling.temperature:
        kept = np.argsort(-odds)[: sampling.top_k or None]
        kept = kept[: np.searchsorted(np.cumsum(odds[kept]) / odds[kept].sum(), sampling.top_p) + 1]
        odds = np.where(np.isin(np.arange(len(odds)), kept), odds, 0)
    with np.errstate(divide="ignore"):
        return np.log(odds / odds.sum())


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
    ]
    requests = [ask(ids(1 + 11 * n, n), n, tokens=5 + 6 * n, **given) for n, given in enumerate(settings * 2)]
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
