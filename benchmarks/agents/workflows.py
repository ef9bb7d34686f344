"""An agent's episode, and the bare loop that it is compared with."""

import asyncio
import os
import random
import time
from pydoc_data.topics import topics

import numpy as np

import rollstream as rs
from rollstream.config.root import POLICY
from rollstream.engines.client import Affinity
from rollstream.engines.protocol import Request

REPLY_CHARACTERS, OBSERVATION_CHARACTERS = 256, 400
"""The mean lengths. An observation comes to about 110 tokens, and a reply to `REPLY_TOKENS`."""
REPLY_TOKENS = 70

_TEXT = "".join(topics.values())
"""Python's own manual, as a source of prose and code."""


def passage(generator: random.Random, mean_length: int) -> str:
    """Return a random piece of the manual, of half to one and a half times the mean length."""
    length = int(mean_length * (0.5 + generator.random()))
    start = int(generator.random() * (len(_TEXT) - length))
    return _TEXT[start : start + length]


async def episode(task: rs.Task, ctx: rs.Context) -> rs.Experience:
    """Take the task's `turns`, each after an observation of its own, and record how long each took."""
    chat, generator, seconds = ctx.chat(task.messages), random.Random(ctx.seed), []
    for _ in range(task.data["turns"]):
        began = time.perf_counter()
        await chat.generate()
        seconds.append(time.perf_counter() - began)
        chat.add("user", passage(generator, OBSERVATION_CHARACTERS))
    return chat.experience(float(ctx.sample % 2), info={"seconds": seconds})


async def bare(task: rs.Task, ctx: rs.Context) -> rs.Experience:
    """Run a loop for each row of the task's `prompt_lengths`, which calls the engine's actor and keeps nothing.

    It uses the runner's batched channel, since a Ray call for each turn would be far slower. If the task says `text`,
    each turn also has the tokenizer decode its reply and encode an observation, as any agent must, with no template.
    """
    client, sampling = ctx._attempt.models[POLICY], ctx._attempt.sampling
    tokenizer, stop_ids = client.renderer.tokenizer, client.renderer.stop_ids()
    ids = np.random.default_rng(ctx.seed).integers(100, 40_000, 1 << 17, dtype=np.int32)

    async def loop(row: int, lengths: list[int]) -> None:
        affinity, generator = Affinity(), random.Random(row)
        for turn, length in enumerate(lengths):
            request = Request(ids[row : row + length], sampling, row * len(lengths) + turn, stop_ids)
            reply = await client.generate(request, affinity)
            if task.data["text"]:
                tokenizer.decode(reply.ids)
                tokenizer.encode(passage(generator, OBSERVATION_CHARACTERS))

    began = time.time()
    async with asyncio.TaskGroup() as loops:
        for row, lengths in enumerate(task.data["prompt_lengths"]):
            loops.create_task(loop(row, lengths))
    info = {"began": began, "ended": time.time(), "pid": os.getpid()}
    return rs.Experience(
        prompt_ids=ids[:1],
        response_ids=ids[:1],
        logprobs=np.zeros(1, np.float32),
        spans=[(0, 1, 0)],
        reward=0.0,
        info=info,
    )
