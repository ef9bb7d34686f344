"""Compares tokens per second through the whole stack on real vLLM with the same requests sent straight to AsyncLLM.

The stack goes first, timed from submitting to the reader's last group. Once it has stopped, a new process replays the
prompt ids and seeds that it delivered, on an engine with the same arguments. On both sides a repeat's requests all run
at once, and the first round is a warm-up. The last line is a JSON object of lists, with a value for each repeat.
"""

import argparse
import asyncio
import dataclasses
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from typing import Any, NamedTuple

import rollstream as rs
from rollstream.config import load_config
from rollstream.engines.vllm import setup

SAMPLES = 4


class Sample(NamedTuple):
    prompt: list[int]
    seed: int
    response: list[int]


class Round(NamedTuple):
    """The samples of one repeat, and the time that they took."""

    samples: list[Sample]
    seconds: float

    @property
    def tokens_per_s(self) -> float:
        return round(sum(len(sample.response) for sample in self.samples) / self.seconds, 2)


def make_task(number: int) -> rs.Task:
    """Return a task that is short, so that generation outweighs prefill, and unique, so that no prompt is cached."""
    messages = [{"role": "system", "content": f"story {number}"}, {"role": "user", "content": "go on"}]
    return rs.Task(id=str(number), messages=messages, n=SAMPLES)


def through_stack(settings: dict[str, Any], tasks: int, count: int) -> list[Round]:
    """Run `count` rounds of `tasks` tasks through a stack."""
    rounds = []
    with rs.start(settings) as run:
        groups = run.reader().groups(timeout=600)
        for first in range(0, count * tasks, tasks):
            began = time.perf_counter()
            run.submit([make_task(first + index) for index in range(tasks)])
            read = [experience for group in islice(groups, tasks) for experience in group.experiences]
            seconds = time.perf_counter() - began
            samples = [Sample(each.prompt_ids.tolist(), each.seed, each.response_ids.tolist()) for each in read]
            rounds.append(Round(samples, seconds))
    return rounds


def open_engine(config: rs.Config) -> Any:
    """Start an AsyncLLM with the arguments that the stack's engine would have."""
    on_cpu = setup.is_cpu_build()
    setup.prepare_environment(config.engine, on_cpu)
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    settings = AsyncEngineArgs(**setup.engine_arguments(config.engine, on_cpu, known)).create_engine_config()
    if on_cpu:
        setup.size_cpu_cache(settings)
    return AsyncLLM.from_vllm_config(settings)


async def replay(config: rs.Config, rounds: list[Round]) -> list[Round]:
    """Generate the rounds' samples again, from the same prompts and seeds, straight on AsyncLLM."""
    llm = open_engine(config)
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    async def generate(sample: Sample) -> Sample:
        params = SamplingParams(
            **config.sampling.model_dump(),
            seed=sample.seed,
            logprobs=0,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        outputs = [output async for output in llm.generate(tokens_input(sample.prompt), params, str(sample.seed))]
        return sample._replace(response=list(outputs[-1].outputs[0].token_ids))

    replayed = []
    try:
        for samples, _ in rounds:
            began = time.perf_counter()
            replayed.append(Round(await asyncio.gather(*map(generate, samples)), time.perf_counter() - began))
    finally:
        llm.shutdown()
        llm.shutdown = lambda: None  # Its finalizer would call it again as the interpreter exits, which raises.
    return replayed


def directly(settings: dict[str, Any], rounds: list[Round]) -> list[Round]:
    return asyncio.run(replay(load_config(settings), rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", type=int, default=8, help=f"tasks of {SAMPLES} samples in each repeat")
    parser.add_argument("--tokens", type=int, default=64, help="tokens in each reply")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--spare-core", action="store_true", help="on both sides, a CPU engine leaves one core free")
    given = parser.parse_args()
    if given.spare_core:
        os.environ["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) - 1))
    if min(given.tasks, given.tokens, given.repeats) < 1:
        parser.error("--tasks, --tokens and --repeats must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "dir": folder,
            "engine": {"kind": "vllm", "model": given.model, "max_length": 128 + given.tokens},
            "sampling": {"max_tokens": given.tokens, "ignore_eos": True},
            "runners": {"slots": given.tasks * SAMPLES},
        }
        stack = through_stack(settings, given.tasks, 1 + given.repeats)
        # vLLM's settings must be in the environment before torch is imported, as they are in the stack's engine.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            direct = pool.submit(directly, settings, stack).result()
    ours, theirs = ([sample for each in side for sample in each.samples] for side in (stack, direct))
    same = sum(one == other for one, other in zip(ours, theirs, strict=True))
    sides = {"stack_tokens_per_s": stack, "direct_tokens_per_s": direct}
    figures = {key: [each.tokens_per_s for each in side[1:]] for key, side in sides.items()}
    print(json.dumps(figures | {"percent_of_replies_alike": [100 * same / len(ours)]}))


if __name__ == "__main__":
    main()
