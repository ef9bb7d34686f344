"""The rate, the CPU cost and the latency of an agent's turns.

To run the load at another size: `python -m benchmarks.agents.measures --episodes 128 --turns 20 --repeats 1`.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from operator import truediv
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import numpy as np
import psutil

import rollstream as rs
from benchmarks.agents.workflows import OBSERVATION_CHARACTERS, REPLY_CHARACTERS, REPLY_TOKENS, passage
from benchmarks.baselines import cpu_seconds, positive
from benchmarks.harness import REPEATS, Figures, stack
from benchmarks.workflows import GPU_TOKENS_PER_S
from rollstream.client.run import AsyncRun

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNNERS, SAMPLES = 2, 8
_WORKFLOWS = Path(__file__).with_name("workflows.py")


class _Load:
    """Runs episodes on a stack, and reads what its processes have used."""

    def __init__(self, run: AsyncRun) -> None:
        self.run, self._reader, self._generator = run, run.reader(), random.Random(1)
        self._groups = self._reader.groups()

    async def roll(self, tasks: list[rs.Task]) -> list[rs.Experience]:
        """Return the tasks' experiences, once they are read and archived."""
        await self.run.submit(tasks)
        groups = await self.read(len(tasks))
        await self._reader.state_dict()
        return [experience for group in groups for experience in group.experiences]

    async def read(self, count: int) -> list[rs.Group]:
        async with asyncio.timeout(600):
            return [await anext(self._groups) for _ in range(count)]

    async def episodes(self, count: int, turns: int) -> list[rs.Experience]:
        samples, data = min(count, SAMPLES), {"turns": turns}
        prompts = [passage(self._generator, 2 * OBSERVATION_CHARACTERS) for _ in range(count // samples)]
        return await self.roll([rs.Task(prompt=prompt, n=samples, data=data) for prompt in prompts])

    async def bare_seconds(self, prompt_lengths: list[list[int]], text: bool) -> float:
        """Return the time from the start of the first runner's bare loops to the end of the last one's."""
        shares = [{"prompt_lengths": prompt_lengths[index::RUNNERS], "text": text} for index in range(RUNNERS)]
        infos = [one.info for one in await self.roll([rs.Task(prompt="-", workflow="bare", data=d) for d in shares])]
        if len({info["pid"] for info in infos}) != RUNNERS:
            raise RuntimeError("the bare loops did not get a runner each")
        return float(max(info["ended"] for info in infos) - min(info["began"] for info in infos))

    async def used(self) -> dict[str, float]:
        """Return the microseconds of CPU that the processes have used so far, and Redis's commands and bytes.

        The commands include those that scripts call.
        """
        redis = await self.run._store.client.call("INFO")
        used = {
            "redis_cpu_us": 1e6 * (redis["used_cpu_sys"] + redis["used_cpu_user"]),
            "redis_commands": redis["total_commands_processed"],
            "redis_bytes_in": redis["total_net_input_bytes"],
            "redis_bytes_out": redis["total_net_output_bytes"],
            "all_cpu_us": 1e6 * cpu_seconds(),
        }
        processes = (await self.run.status())["processes"]
        for role in ("runner", "engine"):
            used[f"{role}_cpu_us"] = 1e6 * cpu_seconds(
                [psutil.Process(p["pid"]) for p in processes if p["role"] == role]
            )
        return used

    async def used_since(self, before: dict[str, float], turns: int) -> dict[str, float]:
        """Return what each of so many turns has used."""
        return {name: (value - before[name]) / turns for name, value in (await self.used()).items()}


@asynccontextmanager
async def _load(at_once: int, latency: float = 0, **settings: Any) -> AsyncIterator[_Load]:
    """Start a durable stack with slots for so many episodes, and warm up both its runners."""
    generator = random.Random(0)
    args = {"replies": [passage(generator, REPLY_CHARACTERS) for _ in range(251)], "latency": latency}
    async with stack(
        engine={"kind": "sim", "tokenizer": TOKENIZER, "max_length": 1 << 16, "args": args},
        runners={"count": RUNNERS, "slots": at_once // RUNNERS},
        sampling={"max_tokens": 512},
        training=None,
        workflow={name: f"{_WORKFLOWS}:{name}" for name in ("episode", "bare")},
        **settings,
    ) as run:
        load = _Load(run)
        while (
            sum(bool(p["detail"].get("served")) for p in (await run.status())["processes"] if p["role"] == "runner")
            < RUNNERS
        ):
            await load.episodes(RUNNERS * SAMPLES, 5)
        yield load


def _check_turns(experiences: list[rs.Experience], episodes: int, turns: int) -> None:
    """Raise unless each episode is one sequence with all its turns. After a full context, a turn costs nothing."""
    found = [len(_prompt_lengths(experience)) for experience in experiences]
    if found != [turns] * episodes:
        raise RuntimeError(f"{len(found)} sequences had {sum(found)} turns, not {episodes} of {turns} turns each")


def _prompt_lengths(experience: rs.Experience) -> list[int]:
    """Return the length of each turn's prompt."""
    starts = np.flatnonzero(np.diff(experience.action_mask.astype(np.int8), prepend=0) == 1)
    return [len(experience.prompt_ids) + int(start) for start in starts]


async def _against_bare(episodes: int, turns: int, repeats: int, latency: float, baselines: Sequence[str]) -> Figures:
    figures: Figures = defaultdict(list)
    async with _load(episodes, latency) as load:
        for _ in range(repeats):
            before, began = await load.used(), time.perf_counter()
            experiences = await load.episodes(episodes, turns)
            seconds, total = time.perf_counter() - began, episodes * turns
            found = {"turns_per_s": total / seconds} | await load.used_since(before, total)
            _check_turns(experiences, episodes, turns)
            lengths = list(map(_prompt_lengths, experiences))
            for name in baselines:
                before = await load.used()
                found[f"{name}_turns_per_s"] = total / await load.bare_seconds(lengths, text=name == "bare_text")
                found[f"ratio_to_{name}"] = found["turns_per_s"] / found[f"{name}_turns_per_s"]
                used = await load.used_since(before, total)
                found |= {f"{name}_{key}": used[key] for key in ("runner_cpu_us", "engine_cpu_us")}
            for name, value in found.items():
                figures[name].append(value)
    return figures


async def agent_load(episodes: int = 1024, turns: int = 50, repeats: int = 2) -> Figures:
    """Measure the turns a second from submission to the archive, and what a turn uses, if generation takes no time."""
    return await _against_bare(episodes, turns, repeats, 0, ["bare", "bare_text"])


async def agent_load_generating() -> Figures:
    """Measure the same if a reply takes 0.5 s, which is 140 tokens a second for each of the 1,024 episodes."""
    return await _against_bare(1024, 50, 1, 0.5, ["bare"])


async def turns_at_gpu_speed() -> Figures:
    """Measure what a turn uses if its reply takes as long as on a GPU."""
    return await _against_bare(1024, 20, 1, REPLY_TOKENS / GPU_TOKENS_PER_S, [])


async def turn_cost(at_once: int = 64, repeats: int = 2) -> Figures:
    """Measure the CPU for a turn in episodes of 20 turns and of 200, with as many at once and as many turns in all."""
    figures: Figures = defaultdict(list)
    async with _load(at_once) as load:
        for turns in [20, 200] * repeats:
            before, episodes = await load.used(), at_once * 200 // turns
            experiences = await load.episodes(episodes, turns)
            used = await load.used_since(before, at_once * 200)
            _check_turns(experiences, episodes, turns)
            for name in ("runner", "all"):
                figures[f"{name}_cpu_us_at_{turns}"].append(used[f"{name}_cpu_us"])
    for name in ("runner", "all"):
        figures[f"{name}_ratio"] = list(map(truediv, figures[f"{name}_cpu_us_at_200"], figures[f"{name}_cpu_us_at_20"]))
    return figures


async def _outside_episode(http: aiohttp.ClientSession, url: str, seed: int, turns: int) -> list[float]:
    """Play an episode through chat completions, and return the seconds from each request to its parsed answer."""

    async def post(address: str, body: object) -> Any:
        async with http.post(address, data=msgspec.json.encode(body), raise_for_status=True) as response:
            return msgspec.json.decode(await response.read())

    sample, generator = await post(f"{url}/samples", {"group": {"id": str(seed)}}), random.Random(seed)
    messages, seconds = [{"role": "user", "content": passage(generator, 2 * OBSERVATION_CHARACTERS)}], []
    for _ in range(turns):
        began = time.perf_counter()
        answer = await post(f"{sample['base_url']}/chat/completions", {"messages": messages})
        seconds.append(time.perf_counter() - began)
        observation = {"role": "user", "content": passage(generator, OBSERVATION_CHARACTERS)}
        messages += [answer["choices"][0]["message"], observation]
    await post(sample["reward_url"], {"reward": 1.0})
    return seconds


async def gateway_turn(turns: int = 200) -> Figures:
    """Measure the median latency of a lone episode's first 20 turns and its last 20, in a workflow and from outside.

    It also gives what an outside turn uses on average.
    """
    figures: Figures = defaultdict(list)
    async with _load(RUNNERS * SAMPLES, gateway={"port": 0}) as load, aiohttp.ClientSession() as http:
        url = next(p["detail"]["url"] for p in (await load.run.status())["processes"] if p["role"] == "gateway")
        for seed in range(REPEATS):
            experiences = await load.episodes(1, turns)
            inside, before = experiences[0].info["seconds"], await load.used()
            outside = await _outside_episode(http, url, seed, turns)
            _check_turns([*experiences, *(await load.read(1))[0].experiences], 2, turns)
            for name, value in (await load.used_since(before, turns)).items():
                figures[f"outside_{name}"].append(value)
            for name, part in ("early", slice(20)), ("late", slice(-20, None)):
                workflow, gateway = (1000 * statistics.median(seconds[part]) for seconds in (inside, outside))
                figures[f"workflow_ms_{name}"].append(workflow)
                figures[f"added_ms_{name}"].append(gateway - workflow)
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=agent_load.__doc__)
    for option in ("--episodes", "--turns", "--repeats"):
        parser.add_argument(option, type=positive, default=argparse.SUPPRESS)
    print(json.dumps(asyncio.run(agent_load(**vars(parser.parse_args())))))
