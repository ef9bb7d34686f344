"""The page, in a real browser, while its run goes on, stops, is forked, or is replaced."""

import asyncio
import re
import signal
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import expect

from rollstream import Task
from rollstream.cluster.address import read_address
from rollstream.config import load_config
from tests.support.browser import opened
from tests.support.command import in_background, write_config, write_jsonl
from tests.support.rig import tasks
from tests.support.training import Trainer, write_rows
from tests.support.waiting import eventually

pytestmark = pytest.mark.system

SELECTED = "getSelection().toString()"
RECORD_STATES = """() => {
    window.states = [];
    const state = document.getElementById("state");
    new MutationObserver(() => states.push(state.textContent)).observe(state, {childList: true});
}"""


@asynccontextmanager
async def command(*words, log):
    process = in_background(*words, log=log)
    try:
        yield process
    finally:
        process.send_signal(signal.SIGCONT)
        process.terminate()
        await asyncio.to_thread(process.wait)


@asynccontextmanager
async def ui_command(config):
    """Run `rollstream ui`, and yield its process and its URL."""
    log = config.with_suffix(".ui.log")
    async with command("ui", config, "--port", 0, log=log) as process:
        yield process, (await eventually(lambda: re.search(r"http://127\.0\.0\.1:\d+", log.read_text())))[0]


async def test_what_is_being_read_stays_while_the_run_goes_on(rig, dashboard, workflow):
    started = await rig(workflow=workflow, scheduler={"retries": 0})
    await started.roll([*tasks(2), Task(id="first", prompt="?", data={"fail": "no sandbox"})])
    await started.run.submit([Task(id="slow", prompt="?", data={"hang": True})])

    async def go_on(page):
        await started.roll([*tasks(1), Task(prompt="?", data={"fail": "another"})])
        dead = (await started.store.ledger()).outcomes["dead"]
        await expect(page.locator("#dead details")).to_have_count(dead)

    async with opened(await dashboard(started)) as page:
        await page.click("#dead summary")
        await expect(page.locator("#dead pre")).to_contain_text("no sandbox")
        await page.locator("a.row", has_text="q1").click()
        await page.locator(".answer summary").click()
        for part in ("#dead details[open] pre", ".conversation .text", "#waiting td >> nth=3"):
            await page.locator(part).select_text()
            selected = await page.evaluate(SELECTED)
            await go_on(page)
            assert await page.evaluate(SELECTED) == selected != ""
        await expect(page.locator("#waiting")).to_have_class(re.compile("held"))
        await expect(page.locator(".answer pre")).to_be_visible()
        await expect(page.locator("#dead details[open]")).to_contain_text("no sandbox")

        await page.locator("a.row").first.focus()
        rows = await page.locator("a.row").all_inner_texts()
        await go_on(page)
        await expect(page.locator("#newer")).to_be_visible()
        await expect(page.locator("a.row").first).to_be_focused()
        assert await page.locator("a.row").all_inner_texts() == rows
        await page.click("#newer")
        await expect(page.locator("a.row")).to_have_count(11)
        await expect(page.locator("#newer")).to_be_hidden()


async def test_a_dead_task_that_was_retried_and_delivered_is_not_dead(rig, dashboard, tmp_path):
    (tmp_path / "flaky.py").write_text(f"def reward(response, task):\n    return float(open('{tmp_path}/up').read())\n")
    started = await rig(reward="flaky.py:reward", scheduler={"retries": 0})
    await started.roll(tasks(1))
    async with opened(await dashboard(started)) as page:
        await expect(page.locator("a.row .pill")).to_have_text("dead")
        (tmp_path / "up").write_text("1")
        await started.store.batches.retry([1])
        await expect(page.locator("a.row .reward")).to_have_text(["1", "\u2013"])
        await expect(page.locator("a.row .pill")).to_have_text("retried")
        await expect(page.locator("#group .title .pill")).to_have_text("retried")
        await expect(page.locator("#dead")).to_be_hidden()
        await page.select_option("[name=outcome]", "dead")
        await expect(page.locator("#count")).to_have_text("0 groups")


async def test_an_open_group_is_marked_when_a_rewind_supersedes_it(rig, dashboard, tmp_path):
    rows = {"path": write_rows(tmp_path / "rows.jsonl", range(6)), "batch_size": 2}
    started = await rig(tasks=rows, training={"groups_per_step": 2, "max_staleness": 0})
    await (trainer := Trainer(started.run)).train()
    async with opened(await dashboard(started)) as page:
        title = page.locator("#group > .title")
        await expect(title).to_contain_text("step 3")
        await page.locator(".conversation .text").select_text()
        await Trainer(started.run).restore(trainer.states[1], replay=False)
        await expect(title.locator(".pill")).to_have_text(["superseded", "delivered"])
        assert await page.evaluate(SELECTED) != ""


@pytest.mark.parametrize("redis", ["embedded", "external"])
async def test_a_run_stops_hangs_and_is_replaced_and_the_page_says_so(tmp_path, ray_address, own_redis, redis):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"first {row}"} for row in range(500)])
    config = write_config(
        tmp_path,
        tasks=str(rows),
        ray=ray_address,
        redis=own_redis.url if redis == "external" else redis,
        engine={"kind": "sim", "args": {"latency": 1}},
        runners={"count": 1, "slots": 2},
    )
    async with ui_command(config) as (server, url), opened(url) as page:
        state, outdated = page.locator("#state"), page.locator("#outdated")
        async with command("run", config, log=tmp_path / "run.log") as run:
            await expect(page.locator(".prompt")).to_contain_text("first")
            await expect(state).to_have_text("running")
            await page.evaluate(RECORD_STATES)
            run.send_signal(signal.SIGINT)
            # The stop is held up, since it could otherwise fall between two of the page's requests.
            await eventually(lambda: read_address(load_config(config)).stopping)
            run.send_signal(signal.SIGSTOP)
            await expect(state).to_have_text("stopping")
            run.send_signal(signal.SIGCONT)
            await expect(state).to_have_text("stopped")
            assert await page.evaluate("states") == ["stopping", "stopped"]
            await expect(outdated).to_be_hidden()

        server.send_signal(signal.SIGSTOP)
        await expect(outdated).to_contain_text("Not live")
        await expect(page.locator("#sentence")).to_have_text("the dashboard's server does not answer")
        server.send_signal(signal.SIGCONT)
        await expect(outdated).to_be_hidden()
        await expect(page.locator("#replaced")).to_be_hidden()

        write_jsonl(rows, [{"prompt": "second"}])
        async with command("run", config, "--fresh", log=tmp_path / "run.log"):
            await expect(page.locator("#replaced")).to_be_visible()
            await expect(page.locator(".prompt")).to_contain_text("second")
            await expect(page.locator("#count b")).to_have_text("1 group")


async def test_a_run_that_was_started_with_another_model_is_shown_with_that_one(tmp_path, ray_address, tiny_model):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "what is 2+2?"}])
    config = write_config(tmp_path, tasks=str(rows), ray=ray_address, sampling={"max_tokens": 6})
    overrides = ("engine.kind=transformers", f"engine.model={tiny_model}")
    async with command("run", config, *overrides, log=tmp_path / "run.log") as run:
        assert await asyncio.to_thread(run.wait) == 0
    async with ui_command(config) as (_, url), opened(url) as page:
        await expect(page.locator("#model")).to_have_text(tiny_model.name)
        await expect(page.locator(".answer pre")).to_contain_text("<|im_start|>user\nwhat is 2+2?<|im_end|>")
