"""Makes `sim` answer by a function of the prompt, for tests in this process."""

import inspect
import textwrap

import numpy as np

from rollstream.engines.protocol import Completion
from rollstream.engines.sim import SimEngine

CALL = '<tool_call>{"name":"add",  "arguments":{"a":2,"b":3}}</tool_call>'
"""A tool call that is spaced as no template would write it, so that a reply which was rendered again shows."""
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def text_of(ids):
    return np.asarray(ids).astype(np.uint8).tobytes().decode()


def call_then_answer(prompt):
    return "It is 5." if "<tool_response>" in prompt else CALL


def script(monkeypatch, reply_to):
    """Make `sim` reply with `reply_to(prompt)`, which may be async.

    Returns a list that gains an (engine, request, completion) for each reply.
    """
    served = []

    async def generate(engine, request, on_chunk=None):
        reply = reply_to(text_of(request.prompt))
        reply = await reply if inspect.isawaitable(reply) else reply
        ids = np.array([*reply.encode(), 3], np.int32)[: request.sampling.max_tokens]
        logprobs = -np.random.default_rng(request.seed).random(len(ids), np.float32) - np.float32(0.01)
        completion = Completion(ids, logprobs, "stop" if ids[-1] == 3 else "length", [(0, len(ids), 0)])
        served.append((engine, request, completion))
        return completion

    monkeypatch.setattr(SimEngine, "generate", generate)
    return served


def assert_exact(experiences, served):
    """Assert that each sampled reply is trained on once, behind the prompt that the engine saw, and nothing else is."""
    trained = []
    for experience in experiences:
        edges = np.flatnonzero(np.diff([False, *experience.action_mask, False])).reshape(-1, 2)
        assert not experience.logprobs[~experience.action_mask].any()
        assert np.array_equal(experience.versions >= 0, experience.action_mask)
        for start, end in edges:
            prompt = experience.tokens[: experience.prompt_length + start]
            trained.append(
                [part.tolist() for part in (prompt, experience.response_ids[start:end], experience.logprobs[start:end])]
            )
    sampled = [[part.tolist() for part in (request.prompt, done.ids, done.logprobs)] for _, request, done in served]
    assert sorted(trained) == sorted(sampled)


def user_file(folder, source):
    """Write `user.py`, and return the module as the run will import it."""
    from rollstream.util.loading import load

    (folder / "user.py").write_text(f"import sys\nmodule = sys.modules[__name__]\n{textwrap.dedent(source)}")
    return load("module", "user.py:module", {}, folder)
