"""The page, in a real browser."""

import pytest

from rollstream import Task
from tests.support.browser import browser_page
from tests.support.rig import tasks

pytestmark = pytest.mark.system

MARKUP = "<script>window.ran=1</script><img src=x onerror='window.ran=1'>"


async def test_the_page_shows_a_live_run_and_all_foreign_text_as_text(rig, dashboard, workflow):
    started = await rig(
        workflow=workflow,
        engine={"args": {"replies": [f"{MARKUP}\x1b[2J\u202e"]}},
        sampling={"max_tokens": 200},
        scheduler={"retries": 0},
        training={"groups_per_step": 2},
    )
    await started.roll([*tasks(6, n=2), Task(id=f"dead{MARKUP}", prompt="?", data={"fail": MARKUP})], batch_id=MARKUP)
    await started.roll([Task(id="last", prompt=MARKUP, reference=MARKUP, n=3, data={"then": "Sure?"})])
    await started.run.submit([Task(id=f"slow{MARKUP}", prompt="?", data={"hang": True, "phase": MARKUP})])
    url = await dashboard(started)

    # The content security policy is bypassed, so that the page's own escaping is what is tested.
    async with browser_page(bypass_csp=True) as page:
        problems, fetched = [], []
        page.on("pageerror", problems.append)
        page.on("request", lambda request: fetched.append(request.url))
        await page.goto(url)

        answers = page.locator(".answer")
        await answers.nth(2).wait_for()
        boxes = [await answers.nth(index).bounding_box() for index in (0, 1)]
        assert boxes[0]["y"] == boxes[1]["y"] and boxes[0]["x"] < boxes[1]["x"]
        assert (await answers.first.locator(".tokens").inner_text()).startswith(MARKUP + r"\x1b[2J\u202e")
        assert "Sure?" in "".join(await answers.first.locator(".masked").all_text_contents())

        first = (await started.delivered())[-1].experiences[0]
        await answers.first.locator(".tokens span").first.hover()
        readout = await page.inner_text(".readout")
        assert readout.startswith(f"id {ord('<')} · logprob {first.logprobs[0]:.3g}") and readout.endswith("version 0")
        await page.select_option(".key select", "version")
        assert await answers.first.locator(".version0").count() == first.action_mask.sum()

        await page.locator(".chart polyline").nth(3).wait_for(state="attached")
        await page.locator("#sentence", has_text=f"slow{MARKUP}").wait_for()
        await page.locator("#processes .attempt", has_text=f"phase {MARKUP}").wait_for()
        await page.click("#dead summary")
        await page.locator("#dead pre", has_text=f"ValueError: {MARKUP}").wait_for()
        await page.fill("#text", "q3")
        await page.locator("a.row", has_text="q4").wait_for(state="detached")
        await page.locator("a.row", has_text="q3").click()
        await page.locator("#group h2", has_text=f"Task q3 of batch {MARKUP}").wait_for()

        assert await page.evaluate("window.ran") is None and await page.locator("body script, img").count() == 0
        assert problems == [] and all(address.startswith(url) for address in fetched)

        # The page must also work with the policy in force.
        strict = await page.context.browser.new_page()
        strict.on("console", lambda message: message.type == "error" and problems.append(message.text))
        await strict.goto(url)
        await strict.locator(".answer").nth(2).wait_for()
        assert problems == []
