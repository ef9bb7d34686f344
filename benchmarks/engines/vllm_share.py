"""Compares tokens per second through the whole stack on real vLLM with the same requests sent straight to AsyncLLM.

After each round of the stack, an engine with the same arguments replays the prompt ids and seeds that it delivered. On
both sides a round's requests all run at once. The last line is a JSON object of lists, with a value for each repeat.
"""

import asyncio
import dataclasses
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import rollstream as rs
from benchmarks import baselines
from benchmarks.engines.rounds import Generate, Sample, alternate, figures
from rollstream.config import load_config
from rollstream.engines.vllm import setup

SAMPLES = 4
_SETTINGS = {"max_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "ignore_eos"}


def make_task(number: int) -> rs.Task:
    """Return a task that is short, so that generation outweighs prefill, and unique, so that no prompt is cached."""
    messages = [{"role": "system", "content": f"story {number}"}, {"role": "user", "content": "go on"}]
    return rs.Task(id=str(number), messages=messages, n=SAMPLES)


async def start_engine(config: rs.Config) -> Any:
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


@contextmanager
def open_async_llm(config: rs.Config) -> Iterator[Generate]:
    async def replay(sample: Sample) -> Sample:
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        params = SamplingParams(
            **config.sampling.model_dump(include=_SETTINGS),
            seed=sample.seed,
            logprobs=0,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        outputs = [output async for output in llm.generate(tokens_input(sample.prompt), params, str(sample.seed))]
        return sample._replace(response=list(outputs[-1].outputs[0].token_ids))

    async def replay_all(samples: list[Sample]) -> list[Sample]:
        return await asyncio.gather(*map(replay, samples))

    with asyncio.Runner() as runner:
        llm = runner.run(start_engine(config))
        try:
            yield lambda samples: runner.run(replay_all(samples))
        finally:
            llm.shutdown()
            llm.shutdown = lambda: None  # Its finalizer would call it again as the interpreter exits, which raises.


def main() -> None:
    parser = baselines.parser(__doc__, 8)
    parser.set_defaults(repeats=5)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=baselines.positive, default=64, help="tokens in each reply")
    parser.add_argument("--spare-core", action="store_true", help="on both sides, a CPU engine leaves one core free")
    given = parser.parse_args()
    if given.spare_core:
        os.environ["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) - 1))
    tasks = [[make_task(turn * given.tasks + at) for at in range(given.tasks)] for turn in range(1 + given.repeats)]
    # Both engines stay loaded, so on a GPU each gets less than half of its memory.
    args = {} if setup.is_cpu_build() else {"gpu_memory_utilization": 0.4}
    with baselines.scratch() as folder:
        settings = {
            "dir": folder,
            "engine": {"kind": "vllm", "model": given.model, "max_length": 128 + given.tokens, "args": args},
            "sampling": {"max_tokens": given.tokens, "ignore_eos": True},
            "runners": {"slots": given.tasks * SAMPLES},
        }
        pairs = alternate(load_config(settings), open_async_llm, tasks)
    alike = [one == other for ours, theirs in pairs for one, other in zip(ours.samples, theirs.samples, strict=True)]
    print(json.dumps(figures(pairs) | {"percent_of_replies_alike": [100 * sum(alike) / len(alike)]}))


if __name__ == "__main__":
    main()
