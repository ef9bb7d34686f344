"""The page, in a real browser: what it shows of a run, and how a researcher finds a group."""

import json
import re

import pytest
from playwright.async_api import expect

from rollstream import Task
from tests.support.browser import browser_page, opened
from tests.support.rig import tasks
from tests.support.scripted import CALL, script, user_file
from tests.support.training import Trainer, write_rows
from tests.support.waiting import eventually

pytestmark = pytest.mark.system

MARKUP = "<script>window.ran=1</script><img src=x onerror='window.ran=1'>"
GIVEN_REWARDS = """
    import asyncio

    async def solve(task, ctx):
        if "hang" in task.data:
            await asyncio.Future()
        chat = ctx.chat(task.messages)
        await chat.generate()
        return chat.experience(reward=task.data["rewards"][ctx.sample])

    def penalize(group):
        for experience in group.experiences:
            experience.reward -= 0.5
        return group
"""


def rewarded(name, *rewards, prompt="?"):
    return Task(id=name, prompt=prompt, n=len(rewards), data={"rewards": rewards})


async def box_of(locator):
    """Scroll an element into view and return its box. The page may redraw it at any time, and it is then found anew."""
    script = "e => e.isConnected && (e.scrollIntoViewIfNeeded(), e.getBoundingClientRect().toJSON())"
    return await eventually(lambda: locator.evaluate(script))


async def place_of(page, chart, index, line=".line"):
    """Return the page's coordinates of one point of a chart's first line."""
    box = await box_of(page.locator(f'[data-chart="{chart}"] {line}').last.locator("circle").nth(index))
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def legend(page, chart):
    return page.locator(f'[data-chart="{chart}"] .legend')


async def test_the_page_shows_a_live_run_and_all_foreign_text_as_text(rig, dashboard, workflow):
    started = await rig(
        workflow=workflow,
        engine={"args": {"replies": [f"{MARKUP}\x1b[2J\u202e"]}},
        sampling={"max_tokens": 200},
        scheduler={"retries": 0},
        training={"groups_per_step": 2},
    )
    await started.roll([*tasks(6, n=2), Task(id=f"dead{MARKUP}", prompt="?", data={"fail": MARKUP})], batch_id=MARKUP)
    last = Task(id="last", prompt=MARKUP, reference=MARKUP, n=3, taskset=MARKUP, data={"then": "Sure?"})
    await started.roll([last])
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
        for view in (".tokens", ".conversation .text"):
            assert (await answers.first.locator(view).first.inner_text()).startswith(MARKUP + r"\x1b[2J\u202e")
        assert "Sure?" in await answers.first.locator(".given").inner_text()

        first = (await started.delivered())[-1].experiences[0]
        await answers.first.locator(".tokens span").first.hover()
        readout = await page.inner_text(".readout")
        assert readout.startswith(f"id {ord('<')} · logprob {first.logprobs[0]:.3g}") and readout.endswith("version 0")
        await page.select_option("[name=colour]", "version")
        assert await answers.first.locator(".version0").count() == first.action_mask.sum()

        await page.locator(".chart polyline").nth(3).wait_for(state="attached")
        await page.locator("#sentence", has_text=f"slow{MARKUP}").wait_for()
        await page.locator("#processes .attempt", has_text=f"phase {MARKUP}").wait_for()
        await page.click("#dead summary")
        await page.locator("#dead pre", has_text=f"ValueError: {MARKUP}").wait_for()
        await page.fill("[name=search]", "q3")
        await page.locator("#group h2", has_text=f"Task q3 of batch {MARKUP}").wait_for()

        assert await page.evaluate("window.ran") is None and await page.locator("body script, img").count() == 0
        assert problems == [] and all(address.startswith(url) for address in fetched)

    async with opened(f"{url}/#2") as page:  # This is a link as release 0.1 wrote them.
        await expect(page.locator("#group h2")).to_contain_text(f"of batch {MARKUP}")


async def test_evals_are_shown_by_set_and_step_as_eval_past_has_them(trained, dashboard):
    started, _ = await trained()
    evaluations = await started.run.evaluations()
    async with opened(await dashboard(started)) as page:
        for name, shown in (("mean", "mean@10"), ("pass@2", "pass@2")):
            await page.select_option('[data-chart="evals"] select', name)
            for one in (one for one in evaluations if one.name == "rising"):
                await page.mouse.move(*await place_of(page, "evals", one.step))
                score = str(one.scores[shown]).replace("+/-", "±")
                await expect(legend(page, "evals")).to_contain_text(f"step {one.step}")
                await expect(legend(page, "evals")).to_contain_text(f"rising {score}")
                await expect(page.locator("#evals tr", has_text=f"rising{one.step}")).to_contain_text(score)
        await page.select_option('[data-chart="evals"] select', "mean")
        await expect(legend(page, "evals")).to_contain_text("rising 0.200 ± 0.100")
        await expect(legend(page, "evals")).to_contain_text("flat 0.500 ± 0.000")
        await expect(page.locator('[data-chart="evals"] .error')).to_have_count(7)

        await page.mouse.click(*await place_of(page, "evals", 2))
        await expect(page.locator("#count")).to_have_text("2 groups · mean reward 0.3")
        await expect(page.locator("#group h2")).to_contain_text("set rising · step 2")


async def test_a_step_leads_to_its_groups_and_a_group_to_its_task_in_other_epochs(trained, dashboard):
    started, metrics = await trained()
    async with opened(await dashboard(started)) as page:
        await page.mouse.click(*await place_of(page, "metrics/politeness", 3))
        await expect(page.locator("a.row .step")).to_have_text(["4"] * 4)
        await expect(page.locator("a.row .measure")).to_have_text(["6"] * 4)
        await expect(page.locator("#count")).to_contain_text(f"mean reward {metrics[4]['rollout/reward']:.3g}")
        await expect(page.locator("#comparison")).to_contain_text("from steps 1\u20133 to step 4")
        await expect(page.locator(".change", has_text="politeness")).to_contain_text("2 ↗ 6")

        await page.select_option("[name=taskset]", "hard")
        await expect(page.locator("#group h2")).to_contain_text("set hard · epoch 2 · step 4")
        await expect(page.locator(".visit")).to_have_text([re.compile(f"epoch {n}, step") for n in (1, 2, 3)])
        prompt = await page.inner_text(".prompt")
        await page.locator(".visit").last.click()
        await expect(page.locator("#group h2")).to_contain_text("epoch 3")
        assert await page.inner_text(".prompt") == prompt
        await page.go_back()
        await page.reload()
        await expect(page.locator("#group h2")).to_contain_text("set hard · epoch 2 · step 4")

        await page.click("#clear")
        await page.mouse.move(*await place_of(page, "reward", 1))
        await page.mouse.down()
        await page.mouse.move(*await place_of(page, "reward", 3))
        await page.mouse.up()
        await expect(page.locator("#count b")).to_have_text("12 groups")
        await page.click("text=Zoom to steps 2\u20134")
        await expect(page.locator('[data-chart="reward"] circle')).to_have_count(3)
        await page.check("#split input")
        await expect(legend(page, "reward")).to_contain_text(re.compile(r"easy 1\.2\d.*hard 0\.305"))
        await page.select_option("#add-chart", "reward:min")
        await expect(legend(page, "reward:min")).to_contain_text("hard 0.3")
        await page.click("text=By time")
        await expect(legend(page, "throughput")).to_contain_text(re.compile(r"^[\d.]+ s"))


async def test_a_fork_is_drawn_over_its_parent_and_lists_only_its_own_groups(parent_and_fork, dashboard):
    parent, child = parent_and_fork
    async with opened(await dashboard(child)) as page:
        name, chart = parent.config.name, page.locator('[data-chart="reward"]')
        await expect(page.locator("#name")).to_contain_text(f"fork of {name} at step 2")
        await expect(chart.locator(".line.parent circle")).to_have_count(5)
        await expect(chart.locator(".mark")).to_have_text("fork")
        x, _ = await place_of(page, "reward", 1)
        assert (await box_of(chart.locator(".mark line")))["x"] == pytest.approx(x, abs=1)

        await page.mouse.click(*await place_of(page, "reward", 2))
        await expect(legend(page, "reward")).to_have_text(f"step 3this fork 1{name} 0")
        await expect(legend(page, "evals")).to_contain_text("step 3held 1.000 ± 0.000")
        await expect(legend(page, "evals").locator(".parent")).to_have_text("0.000 ± 0.000")
        await expect(page.locator("a.row .reward")).to_have_text(["1", "1"])


async def test_what_a_rewind_has_superseded_is_listed_only_on_request(rig, dashboard, tmp_path):
    rows = {"path": write_rows(tmp_path / "rows.jsonl", range(6)), "batch_size": 2}
    started = await rig(tasks=rows, training={"groups_per_step": 2, "max_staleness": 0})
    await (trainer := Trainer(started.run)).train()
    await (await Trainer(started.run).restore(trainer.states[1], replay=False)).train()
    async with opened(await dashboard(started)) as page:
        await expect(page.locator("a.row .step")).to_have_text([*"332211"])
        await expect(page.locator('[data-chart="length"] .mark')).to_have_text("rewind")
        await page.check("[name=superseded]")
        await expect(page.locator("a.row .step")).to_have_text([*"3322"])
        await expect(page.locator("#group .title").first).to_contain_text("superseded")


async def test_the_worst_of_2000_tasks_is_one_click_away_and_any_task_is_found(rig, dashboard, tmp_path):
    user_file(tmp_path, GIVEN_REWARDS)
    started = await rig(workflow="user.py:solve", runners={"slots": 64})
    for part in range(20):
        batch = [rewarded(str(row), (part * 100 + row - 1234) % 2000 / 2000) for row in range(100)]
        batch[50] = rewarded("50", 0.99, prompt=f"Count the Ferries of part {part}.")
        await started.roll(batch, batch_id=f"train-{part}")
    async with opened(await dashboard(started)) as page:
        title = page.locator("#group h2")
        await page.click("#columns [value=reward]")
        await expect(title).to_contain_text("Task 34 of batch train-12")
        await page.click("#next")
        await expect(page.locator("#pages span")).to_have_text("51\u2013100")
        await page.fill("[name=max_reward]", "0.001")
        await expect(page.locator("a.row .reward")).to_have_text(["0", "0.0005", "0.001"])
        await page.click("#clear")
        await page.click("#columns [value=position]")

        await page.fill("[name=search]", "7 train-1")
        await expect(title).to_contain_text("Task 7 of batch train-1 ")
        await page.fill("[name=search]", "TRAIN-1")
        await expect(page.locator("#count b")).to_have_text("1,100 groups")
        await expect(page.locator("a.row .quiet").first).to_have_text("train-1")
        await page.fill("[name=search]", 'ferries "part 3."')
        await expect(title).to_contain_text("Task 50 of batch train-3")
        await expect(page.locator("#count")).to_have_text("1 group · mean reward 0.99")
        await expect(page.locator('[data-chart="matches"] polyline')).to_be_attached()


@pytest.mark.parametrize("operator", ["shape", "own"])
async def test_both_rewards_are_labelled_where_an_operator_changes_them(rig, dashboard, tmp_path, operator):
    user_file(tmp_path, GIVEN_REWARDS)
    shape = {"use": "shape", "args": {"key": "response_tokens", "weight": -1 / 16}}
    operators = [shape if operator == "shape" else "user.py:penalize"]
    started = await rig(workflow="user.py:solve", pipeline={"operators": operators})
    await started.roll([rewarded("q", 1, 0, 0, 0)])
    async with opened(await dashboard(started)) as page:
        await expect(page.locator("#columns")).to_contain_text("Reward before operatorsReward after operators")
        await expect(page.locator("a.row :is(.reward, .reward_after)")).to_have_text(["0.25", "-0.25"])
        await expect(page.locator("#group h2")).to_contain_text("0.25 before operators, -0.25 after")
        await expect(legend(page, "reward")).to_contain_text("before operators 0.25after operators -0.25")
        pills = ["reward 1 before operators"] * (operator == "shape") + ["reward 0.5 after operators"]
        await expect(page.locator(".answer").first.locator(".pill")).to_have_text(pills)

        await page.set_viewport_size({"width": 360, "height": 700})
        lines = "one => { const all = new Range(); all.selectNodeContents(one); return all.getClientRects().length; }"
        assert await page.locator("#columns [value=reward_after]").evaluate(lines) <= 3


async def test_the_three_rewards_of_one_task_set_are_drawn_differently(rig, dashboard, tmp_path):
    user_file(tmp_path, GIVEN_REWARDS)
    started = await rig(workflow="user.py:solve", pipeline={"operators": ["zero_variance", "user.py:penalize"]})
    await started.roll([rewarded("mixed", 1, 0), rewarded("solved", 1, 1)])
    async with opened(f"{await dashboard(started)}/#split=true&axis=step") as page:
        lines = page.locator('[data-chart="reward"] polyline')
        await expect(lines).to_have_count(3)
        assert len(set(await lines.evaluate_all("all => all.map(one => getComputedStyle(one).strokeDasharray)"))) == 3


@pytest.mark.parametrize("lacking", ["nothing", "tokenizer", "text"])
async def test_a_masked_episode_reads_as_a_conversation(rig, dashboard, monkeypatch, tmp_path, lacking):
    def refuse(*_):
        raise ImportError("No module named 'transformers'")

    if lacking == "tokenizer":
        monkeypatch.setattr("rollstream.ui.tokenizers.load_tokenizer", refuse)
    script(monkeypatch, lambda prompt: "So " * 99 if "<tool_response>" in prompt else f"<think>Add.</think>{CALL}")
    user_file(tmp_path, 'def add(a: int, b: int) -> int:\n    """Add."""\n    return a + b\n')
    started = await rig(
        workflow="tools",
        tools=["user.py:add"],
        reward="math",
        sampling={"max_tokens": 120},
        pipeline={"operators": ["mask_truncated"], "keep_text": lacking != "text"},
    )
    await started.roll([Task(prompt="2+3?", reference="5")])
    (group,) = await started.delivered()
    assert not group.experiences[0].action_mask.any()

    async with opened(await dashboard(started)) as page:
        roles = ["assistant", "context" if lacking == "text" else "tool", "assistant"]
        for view in (".conversation", ".token-view"):
            await expect(page.locator(f"{view} .role")).to_have_text(roles)
        left, right = [await page.locator(view).bounding_box() for view in (".conversation", ".token-view")]
        assert left["x"] + left["width"] <= right["x"] and abs(left["y"] - right["y"]) < 5
        assert await page.locator(".tokens .masked").count() == (group.experiences[0].versions >= 0).sum()
        assert await page.locator(".given .masked").count() == 0
        await expect(page.locator(".conversation .message").last).to_contain_text("So So")
        if lacking != "text":
            await expect(page.locator(".reasoning .text")).to_have_text("Add.")
            await expect(page.locator(".call")).to_contain_text(f"calls add {json.dumps({'a': 2, 'b': 3})}")
            await expect(page.locator(".conversation .message").nth(1).locator(".text")).to_have_text("5")


@pytest.mark.parametrize("width", [360, 1360])
async def test_close_rewards_and_long_ids_are_readable_at_any_width(rig, dashboard, tmp_path, width):
    name = "django__django-11099/" + "0123456789abcdef" * 5
    user_file(tmp_path, GIVEN_REWARDS)
    started = await rig(workflow="user.py:solve", scheduler={"retries": 0})
    await started.roll([Task(id=f"dead{name}", prompt="?")], batch_id=f"first{name}")
    await started.roll([rewarded(f"{name}a", 100.25)], batch_id=f"second{name}")
    await started.roll([rewarded(f"{name}b", 100.2996, 100.3004, prompt="x" * 300)], batch_id=name)
    await started.run.submit([Task(id=f"waiting{name}", prompt="?", data={"hang": True})], batch_id=f"last{name}")

    async with opened(await dashboard(started), viewport={"width": width, "height": 700}) as page:
        await expect(page.locator("a.row .reward")).to_have_text(["100.3", "100.25", "\u2013"])
        await expect(page.locator(".answer .pill")).to_have_text(["reward 100.2996", "reward 100.3004"])
        await expect(page.locator("#waiting")).to_contain_text(f"waiting{name}")
        await expect(page.locator(".chart svg").first).to_be_visible()
        overflowing = (
            "all => all.filter(one => one.scrollWidth > one.clientWidth + 1).map(one => one.id || one.className)"
        )
        boxes = page.locator("html, .card, #rows, a.row, a.row > *, #group, .views > *, #dead summary")
        assert await boxes.evaluate_all(overflowing) == []
