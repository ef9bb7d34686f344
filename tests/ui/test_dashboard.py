"""The dashboard's server, as the page and Prometheus call it."""

import aiohttp
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rollstream import Task
from rollstream.errors import InputError
from rollstream.rendering.tokenizer import ByteTokenizer
from rollstream.ui.rollouts import pieces
from rollstream.ui.server import serving
from rollstream.ui.view import View
from tests.support.rig import tasks
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def fast_polling(monkeypatch):
    monkeypatch.setattr("rollstream.ui.view._POLL_INTERVAL", 0.01)


async def get(url, expect=200, method="GET", **options):
    async with aiohttp.request(method, url, **options) as response:
        assert response.status == expect, await response.text()
        return await (response.json() if response.content_type == "application/json" else response.text())


async def overview_with(url, condition):
    async def holds():
        overview = await get(f"{url}/api/overview")
        return condition(overview) and overview

    return await eventually(holds)


async def test_a_group_is_given_token_by_token_also_from_the_archive(rig, dashboard, workflow):
    started = await rig(workflow=workflow, engine={"args": {"replies": ["é4"]}})
    await started.roll([Task(id="q", prompt="2+2?", n=2, data={"then": "Sure?"})])
    await started.history.flush(timeout=60)
    url = await dashboard(started)

    (row,) = (await get(f"{url}/api/outcomes"))["rows"]
    group, (delivered,) = await get(f"{url}/api/outcomes/{row['position']}"), await started.delivered()
    assert (row["task"], row["reward"]) == ("q", 0.5)
    for shown, experience in zip(group["experiences"], delivered.experiences, strict=True):
        assert "".join(shown["pieces"]) == "é4\x03\n\x02user\nSure?\x03\n\x02assistant\né4\x03"
        assert "".join(np.array(shown["pieces"])[shown["mask"]]) == "é4\x03é4\x03"
        assert shown["logprobs"] == experience.logprobs.tolist()
        assert (shown["ids"], shown["versions"]) == (experience.response_ids.tolist(), experience.versions.tolist())


def test_a_character_split_over_tokens_is_shown_once_and_bad_bytes_lose_no_token():
    tokens = np.array([*b"p", *"a😀".encode(), *b"\xff" * 9, *b"z\xf0"], np.int32)
    texts = pieces(ByteTokenizer(), tokens, 1)
    assert texts[:5] == ["a", "", "", "", "😀"] and len(texts) == len(tokens) - 1
    assert "".join(texts) == ByteTokenizer().decode(tokens[1:])


async def test_ids_are_shown_where_the_tokenizer_cannot_be_had(rig, dashboard, monkeypatch):
    def refuse(*_):
        raise ImportError("No module named 'transformers'")

    monkeypatch.setattr("rollstream.ui.view.load_tokenizer", refuse)
    started = await rig()
    await started.roll(tasks(1))
    group = await get(f"{await dashboard(started)}/api/outcomes/2")
    assert "No module named 'transformers'" in group["note"]
    assert group["experiences"][0]["pieces"] is None and len(group["experiences"][0]["ids"]) == 8


async def test_paging_back_finds_each_outcome_once(rig, dashboard):
    started = await rig()
    await started.roll(tasks(300))
    url, found, before = await dashboard(started), [], ""
    while before is not None:
        page = await get(f"{url}/api/outcomes?before={before}")
        found, before = found + [row["task"] for row in page["rows"]], page["older"]

    assert sorted(found) == sorted(task.id for task in tasks(300))
    assert [row["task"] for row in (await get(f"{url}/api/outcomes?text=q299"))["rows"]] == ["q299"]
    assert await get(f"{url}/api/outcomes?outcome=dead") == {"rows": [], "older": None}
    await get(f"{url}/api/outcomes?before=-1", 400)
    await get(f"{url}/api/outcomes/99999", 404)


async def test_a_dead_task_is_listed_with_its_traceback_until_it_is_retried(rig, dashboard, workflow):
    started = await rig(workflow=workflow, scheduler={"retries": 0})
    await started.roll([Task(id="bad", prompt="?", data={"fail": "no sandbox"})])
    url = await dashboard(started)

    (dead,) = (await overview_with(url, lambda overview: overview["dead"]))["dead"]
    assert "obedient.py" in (await get(f"{url}/api/outcomes/{dead['position']}"))["traceback"]
    await started.kill_service("scheduler")
    await started.store.batches.retry([1])
    await overview_with(url, lambda overview: not overview["dead"])


async def test_without_the_runs_folder_the_charts_say_what_they_lack(rig, dashboard, monkeypatch, tmp_path):
    monkeypatch.setattr("rollstream.store.log.streams.JOURNAL_TAIL", 300)
    started = await rig()
    await started.roll(tasks(500))
    await started.history.flush(timeout=60)
    url = await dashboard(started, started.config.model_copy(update={"dir": tmp_path / "elsewhere"}))

    overview = await overview_with(url, lambda overview: overview["points"])
    assert "lack the start of the run" in overview["gap"]
    assert "run this where the run's folder can be seen" in (await get(f"{url}/api/outcomes/2", 503))["error"]
    assert (await get(f"{url}/api/outcomes"))["rows"]


async def test_prometheus_gets_the_ledger(rig, dashboard, workflow):
    started = await rig(workflow=workflow, scheduler={"retries": 0}, training={"groups_per_step": 2})
    await started.roll([*tasks(5, n=2), Task(prompt="?", data={"fail": "no"})])
    families = text_string_to_metric_families(await get(f"{await dashboard(started)}/metrics"))
    samples = [sample for family in families for sample in family.samples]

    assert {sample.labels.pop("run") for sample in samples} == {started.config.name}
    values = {(s.name.removeprefix("rollstream_"), *s.labels.values()): s.value for s in samples}
    assert values.items() >= {
        (("tasks_submitted_total",), 6),
        (("tasks_finished_total", "delivered"), 5),
        (("tasks_dead",), 1),
        (("response_tokens_total", "delivered"), 80),
        (("reward_mean",), 0.5),
        (("steps_ready_total",), 2),
        (("state", "idle"), 1),
        (("state", "running"), 0),
    }


async def test_it_answers_only_under_its_own_names_and_only_reads(rig, dashboard):
    url = await dashboard(await rig(), allowed_hosts=["Dashboard"])
    for host in ("localhost:9", "127.0.0.1", "[::1]:8750", "dashboard:8750"):
        await get(f"{url}/api/overview", headers={"Host": host})
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example:80"):
        for path in ("", "api/overview", "metrics"):
            await get(f"{url}/{path}", 403, headers={"Host": host})
    await get(f"{url}/health", headers={"Host": "other.example"})
    await get(f"{url}/api/overview", 405, "POST")
    await get(f"{url}/..%2Fserver.py", 404)


async def test_before_there_is_a_run_it_is_healthy_and_says_why_there_is_nothing(make_config):
    view = View(make_config())
    view.set_unavailable(InputError("no run at redis://:secret@127.0.0.1"))
    async with serving(view, "127.0.0.1", 0) as url:
        await get(f"{url}/health")
        assert await get(f"{url}/api/overview", 503) == {"error": "no run at redis://:***@127.0.0.1"}
        with pytest.raises(InputError, match="pass another --host or --port"):
            await serving(view, "127.0.0.1", int(url.rpartition(":")[2])).__aenter__()
