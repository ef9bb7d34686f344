"""An engine under test, with the logprobs and the token counts to hold it to."""

import asyncio
import itertools
import re

import msgspec
import numpy as np

from rollstream.engines.protocol import Request
from rollstream.engines.registry import make_engine
from rollstream.wire import Sampling
from tests.support.vllm_server import get

END = 2


def ids(length, seed=0):
    return np.random.default_rng(seed).integers(3, 48, length, dtype=np.int32)


def ask(prompt, seed=0, tokens=12, ignore_eos=True, **sampling):
    return Request(prompt, Sampling(tokens, ignore_eos=ignore_eos, **sampling), seed)


def asking(request, **fields):
    return msgspec.structs.replace(request, **fields)


class Subject:
    """The engine under test, with a reference model for each version of its weights."""

    def __init__(self, config, folders):
        self.kind, self.url, self.folders = config.kind, config.url, folders
        self.engine, self.version, self._models = make_engine(config), 0, []
        self._rows = 0
        if self.kind != "sim":
            from transformers import AutoModelForCausalLM, AutoTokenizer

            self.tokenizer = AutoTokenizer.from_pretrained(folders[0])
            self._models = [AutoModelForCausalLM.from_pretrained(folder, dtype="float32") for folder in folders]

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

    def text(self, tokens):
        """Decode tokens, with special ones written out. Each other token of the tiny model is one character."""
        return self.tokenizer.decode(list(tokens)) if self._models else bytes(list(tokens)).decode()

    def assert_exact(self, request, reply, language=None):
        """Assert that each token's logprob is the one that the version named by its span gives it."""
        edges = [0, *(end for _, end, _ in reply.spans)]
        assert [span[:2] for span in reply.spans] == list(itertools.pairwise(edges)) and edges[-1] == len(reply.ids)
        if self._models:
            np.testing.assert_allclose(reply.logprobs, self.expected(request, reply, language), atol=1e-3, rtol=0)

    def expected(self, request, reply, language=None):
        """Return a reply's logprobs by a forward pass. `language` lists every text that the constraint allows."""
        found = []
        for start, end, version in reply.spans:
            rows = self.logits(np.concatenate([request.prompt, reply.ids]), version)[len(request.prompt) - 1 :]
            for at in range(start, end):
                logits = penalised(rows[at], [*request.prompt, *reply.ids[:at]], request.sampling.repetition_penalty)
                if language:
                    logits = np.where(self._allowed(self.text(reply.ids[:at]), language), logits, -np.inf)
                found.append(distribution(logits, request.sampling)[reply.ids[at]])
        return np.array(found)

    def _allowed(self, written, language):
        """Return whether each token may follow `written`, worked out with no grammar."""
        following = {text[len(written) :][:1] for text in language if text.startswith(written)}
        return [("" if token == END else self.text([token])) in following for token in range(48)]

    def tokens_sampled(self):
        """Return how many tokens the engine has sampled, by its own count."""
        if self.kind == "transformers":
            return self._rows
        from prometheus_client import generate_latest

        text = get(self.url.replace("/v1", "/metrics")) if self.url else generate_latest().decode()
        return float(re.search(r"^vllm:generation_tokens_total\S* (\S+)", text, re.MULTILINE)[1])


def penalised(logits, seen, penalty):
    factors = np.where(logits > 0, 1 / penalty, penalty)
    return np.where(np.isin(np.arange(len(logits)), seen), logits * factors, logits)


def distribution(logits, sampling):
    """Return the logprobs after temperature, min_p, top_k and top_p, computed independently of any engine."""
    odds = np.exp((logits - logits.max()) / (sampling.temperature or 1))
    if sampling.temperature:
        odds[odds < sampling.min_p] = 0
        kept = np.argsort(-odds)[: sampling.top_k or None]
        kept = kept[: np.searchsorted(np.cumsum(odds[kept]) / odds[kept].sum(), sampling.top_p) + 1]
        odds = np.where(np.isin(np.arange(len(odds)), kept), odds, 0)
    with np.errstate(divide="ignore"):
        return np.log(odds / odds.sum())


async def assert_stops_at_5(subject, request, free):
    """Assert that the reply is the first five of the `free` ids, and that the engine sampled hardly any more.

    Returns how many tokens the engine sampled, by its own count.
    """
    before = subject.tokens_sampled() if subject.kind != "sim" else 0
    reply = await subject.engine.generate(request)
    assert (reply.ids.tolist(), reply.finish_reason) == (free[:5], "stop")
    subject.assert_exact(request, reply)
    if subject.kind == "sim":
        return len(reply)
    # A request that went on in the engine would gain a token with each of this one's.
    await subject.engine.generate(ask(ids(5), tokens=30))
    sampled = subject.tokens_sampled() - before - 30
    assert 5 <= sampled <= 8
    return sampled
