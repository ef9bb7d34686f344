"""Times the dashboard in Chromium on a stopped run of 100,000 groups: python -m benchmarks.dashboard FOLDER.

The run is generated in FOLDER, unless an earlier call has left it there.
"""

import asyncio
import re
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import aiohttp
import psutil
from playwright.async_api import Page, expect

import rollstream as rs
from benchmarks.harness import REPEATS, peak_bytes
from tests.support.browser import opened
from tests.support.command import COMMAND, write_config, write_jsonl

ROWS, EPOCHS = 10_000, 10
_REWARD = "def letters(response, task):\n    return {'a': response.count('a') / 20, 'b': response.count('b') / 20}\n"


async def _generate(folder: Path) -> None:
    rows = [{"prompt": f"Question {row}. {'Think it over. ' * 8}"} for row in range(ROWS)]
    (folder / "reward.py").write_text(_REWARD)
    config = write_config(
        folder,
        tasks={"path": str(write_jsonl(folder / "rows.jsonl", rows)), "n": 4, "epochs": EPOCHS, "batch_size": 250},
        sampling={"max_tokens": 256},
        reward="reward.py:letters",
        runners={"count": 1, "slots": 1024},
        training={"groups_per_step": 50, "max_staleness": None},
    )
    async with rs.start_async(config) as run:
        reader = run.reader()
        async for step in reader.steps():
            await step.ack()
        await reader.state_dict()
    (folder / "generated").touch()


async def _time_indexing(url: str, server: psutil.Process) -> None:
    """Print when the index has each quarter of the journal, counted from the command's start, and the memory then."""
    quarters = 0
    async with aiohttp.ClientSession() as session:
        while quarters < 4:
            await asyncio.sleep(0.5)
            async with session.get(f"{url}/api/overview") as response:
                found = await response.json()
            if response.ok and (reached := 4 * found["indexed"] // found["status"]["position"]) > quarters:
                quarters, resident = reached, server.memory_info().rss / 2**20
                print(f"{quarters}/4 indexed: {time.time() - server.create_time():.1f} s, {resident:.0f} MiB")


async def _time_page(page: Page) -> None:
    async def timed(name: str, action: Callable[[int], Awaitable[object]], route: str) -> None:
        seconds = []
        for repeat in range(REPEATS):
            await page.wait_for_load_state("networkidle")
            began = time.monotonic()
            async with page.expect_response(re.compile(route)) as response:
                await action(repeat)
            await (await response.value).finished()
            await page.evaluate("new Promise(drawn => requestAnimationFrame(() => setTimeout(drawn)))")
            seconds.append(time.monotonic() - began)
        print(f"{name}: {statistics.median(seconds):.2f} s")

    async def search(words: str) -> None:
        await page.fill("[name=search]", words)
        await expect(page.locator("#count")).to_have_text(re.compile(rf"^{EPOCHS} groups · mean reward [\d.]+$"))

    chart, group = page.locator('[data-chart="reward"] svg'), r"api/outcomes/\d"
    await timed("load the page, up to the first group", lambda _: page.reload(), group)
    await timed("sort by reward, up to the first group", lambda _: page.click("#columns [value=reward]"), group)
    await timed("open a group", lambda n: page.locator("a.row").nth(n + 1).click(), group)
    await timed("redraw all charts", lambda _: page.click("#axis [aria-pressed=false]"), "api/curves")
    await page.click("#axis [value=step]")
    await expect(chart.locator("text", has_text="1,000")).to_be_attached()
    await timed(
        "click a step, up to its first group", lambda n: chart.click(position={"x": 99 + 40 * n, "y": 50}), group
    )
    await page.click("#clear")
    began = time.monotonic()
    await search('"question 17."')
    print(f"search all text: {time.monotonic() - began:.1f} s")


async def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "generated").exists():
        await _generate(folder)
    command = [*COMMAND, "ui", str(folder / "run.yaml"), "--port", "0"]
    server = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        assert server.stdout
        url = (await server.stdout.readline()).decode().split()[-1]
        await _time_indexing(url, process := psutil.Process(server.pid))
        async with opened(url) as page:
            await page.locator(".answer").first.wait_for()
            await _time_page(page)
        print(f"in all: {sum(process.cpu_times()[:2]):.0f} s of CPU, at most {peak_bytes(server.pid) / 2**20:.0f} MiB")
    finally:
        server.terminate()
        await server.wait()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]).resolve()))
