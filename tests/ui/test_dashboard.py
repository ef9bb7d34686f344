"""The dashboard's server, as the page and Prometheus call it."""

import json

import aiohttp
import msgspec
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rollstream import Experience, Group, Task
from rollstream.errors import InputError
from rollstream.rendering.tokenizer import ByteTokenizer
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.ui.index.search_terms import share_matching, terms_of
from rollstream.ui.rollouts import fits, group_detail, pieces
from rollstream.ui.server import serving
from rollstream.ui.view import View
from tests.support.rig import tasks
from tests.support.training import Trainer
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

    monkeypatch.setattr("rollstream.ui.tokenizers.load_tokenizer", refuse)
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
    assert (await get(f"{url}/api/groups?search=question"))["unreadable"] > 0


async def test_curves_are_the_steps_metrics_and_evals_are_the_runs(trained, dashboard):
    shape = {"use": "shape", "args": {"key": "response_tokens", "weight": -0.01}}
    started, metrics = await trained(pipeline={"operators": [shape]})
    names = {"reward_after_operators": "reward", "length": "response_tokens", "metrics/politeness": "politeness"}
    names |= {"reward": "raw_reward"} | {name: name for name in ("logprob", "staleness", "zero_variance_groups")}
    found = (await get(f"{await dashboard(started)}/api/curves", params=[("name", name) for name in names]))["own"]

    assert len(found["curves"]) == len(names) and len(metrics) == 6
    for curve in found["curves"]:
        wanted = {step: own[f"rollout/{names[curve['name']]}"] for step, own in metrics.items()}
        assert {point[0]: point[2] for point in curve["points"]} == pytest.approx(wanted), curve["name"]
    evaluations = json.loads(msgspec.json.encode(await started.run.evaluations()))
    assert len(evaluations) == 14
    assert all(shown.items() >= own.items() for shown, own in zip(found["evals"], evaluations, strict=True))


async def test_a_parent_is_read_from_its_archive_or_else_from_what_the_fork_has_of_it(parent_and_fork, dashboard):
    parent, child = parent_and_fork

    async def rewards(url):
        found = await get(f"{url}/api/curves?name=reward")
        curves = {run: found[run]["curves"] for run in ("own", "parent") if run in found}
        return {run: {point[0]: point[2] for curve in own for point in curve["points"]} for run, own in curves.items()}

    async def has_whole_parent():
        return (await rewards(url)).get("parent") == dict.fromkeys(range(2, 7), 0)

    url = await dashboard(child)
    await eventually(has_whole_parent)
    assert (await rewards(url))["own"] == {1: 0, 2: 0, 3: 1, 4: 1, 5: 1, 6: 1}

    for service in list(parent.services):
        await parent.kill_service(service)
    # This leaves the folder as a fresh start does.
    moved = parent.config.dir.rename(parent.config.dir.with_name("moved"))
    (earlier := parent.config.dir / "earlier").mkdir(parents=True)
    moved.rename(earlier / "1")
    (parent.config.dir / "config.json").write_text(json.dumps({"format": 1, "run_id": "another"}))
    url = await dashboard(child)
    await eventually(has_whole_parent)

    (earlier / "1").rename(moved)
    url = await dashboard(child)
    (note,) = (await overview_with(url, lambda overview: overview["notes"]))["notes"]
    assert "may end early" in note and {2} <= (await rewards(url))["parent"].keys() <= {2, 3, 4, 5}


async def test_a_parent_that_has_gone_back_to_before_the_fork_is_said_to_have(parent_and_fork, dashboard):
    parent, child = parent_and_fork
    url = await dashboard(child)
    await Trainer(parent.run).restore(None, replay=False)
    await parent.history.flush(timeout=60)
    (note,) = (await overview_with(url, lambda overview: overview["notes"]))["notes"]
    assert "has since gone back to step 0" in note


async def test_a_search_reads_a_part_for_each_request_and_finds_ids_prompts_and_replies(
    rig, dashboard, workflow, monkeypatch
):
    monkeypatch.setattr("rollstream.ui.index.search._CHUNK_GROUPS", 4)
    monkeypatch.setattr("rollstream.ui.index.search._SECONDS_FOR_FIRST_REQUEST", 0)
    started = await rig(workflow=workflow, engine={"args": {"replies": ["\\boxed{Ä}"]}}, sampling={"max_tokens": 20})
    await started.roll([Task(id="7", prompt="Straße nach 北京"), Task(id="17", prompt="?")], batch_id="train-1")
    await started.history.flush(timeout=60)
    await started.roll([*tasks(9), Task(id="asked", prompt="?", data={"then": "nach Hause"})], batch_id="train-12")
    url = await dashboard(started)

    async def found(search):
        while (page := await get(f"{url}/api/groups", params={"search": search}))["unsearched"]:
            pass
        return [row["task"] for row in page["rows"]]

    assert (await get(f"{url}/api/groups?search=unheard"))["unsearched"] == 8
    assert await found("7 train-1") == ["7", "17", "q7"] and len(await found("TRAIN-1")) == 12
    assert await found("北 STRASSE") == ["7"] and await found("nach") == ["asked", "7"]
    assert await found('"nach h"') == ["asked"] and await found("reply:nach") == await found("unheard") == []
    assert len(await found("reply:\\BOXED{ä}")) == 12 and await found("prompt:boxed") == []
    await get(f"{url}/api/groups?sort=chance", 400)
    await get(f"{url}/api/groups?min_step={10**30}", 400)


def test_a_search_counts_the_samples_that_have_all_its_words():
    def sample(number, *messages, response=""):
        return Experience(response_ids=[], logprobs=[], sample=number, response=response, messages=list(messages))

    task = Task(prompt="Sail?")
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "tide", "arguments": {}}}]}
    episode = sample(2, *task.messages, call, {"role": "tool", "content": [{"type": "text", "text": "Ebb"}]})
    samples = [sample(0, response="wait"), sample(1, response="Wait, no"), episode, sample(3, response="no")]
    group = Group(batch_id="b", task=task, experiences=samples)
    wanted = {"wait": 0.5, "wait no sail": 0.25, "sail": 1, "reply:tide prompt:ebb": 0.25, "reply:ebb": 0}
    assert {search: share_matching(terms_of(search), "", group) for search in wanted} == wanted


def test_a_search_finds_what_a_tool_was_called_with_and_not_the_keys_around_it():
    def found(arguments, search):
        call = {"id": "1", "type": "function", "function": {"name": "python", "arguments": arguments}}
        messages = [*task.messages, {"role": "assistant", "content": "", "tool_calls": [call]}]
        group = Group(
            batch_id="b", task=task, experiences=[Experience(response_ids=[], logprobs=[], messages=messages)]
        )
        return share_matching(terms_of(f"reply:{search}"), "", group)

    task, code = Task(prompt="?"), {"code": 'print("hi")'}
    assert found(code, 'print("hi")') and found(code, r"print(\"hi\")") and found(json.dumps(code), r"print(\"hi\")")
    assert found(code, "python") and not any(found(code, key) for key in ("function", "type", "name", "arguments"))


async def test_the_tokenizer_is_that_of_the_run_and_remote_code_is_not_the_runs_to_allow(rig, dashboard, monkeypatch):
    loaded = []
    monkeypatch.setattr("rollstream.ui.tokenizers.load_tokenizer", lambda *given: loaded.append(given))
    started = await rig()
    await started.roll(tasks(1))
    engine = {"kind": "auto", "model": "own/model", "args": {"revision": "abc", "trust_remote_code": True}}
    await Checkpoint(started.store.client, None, "config").save({"engine": engine})
    url = await dashboard(started)

    await get(f"{url}/api/outcomes/2")
    assert loaded == [("own/model", False, "abc")] and (await get(f"{url}/api/overview"))["model"] == "own/model"


def test_a_large_group_comes_in_pages_and_a_tokenizer_that_did_not_write_it_is_told():
    def experience(text):
        ids = ByteTokenizer().encode(text)
        return Experience(prompt_ids=[2], response_ids=ids, logprobs=np.zeros(len(ids)), response="an answer")

    group = Group(batch_id="b", task=Task(prompt="why?"), experiences=[experience("an answer" * 2000)] * 3)
    assert [len(group_detail(group, None, skip)["experiences"]) for skip in (None, 0, 2, 3)] == [3, 2, 1, 0]
    assert fits(ByteTokenizer(), group)
    assert not fits(ByteTokenizer(), msgspec.structs.replace(group, experiences=[experience("gibberish")]))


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
        assert await get(f"{url}/api/overview", 503) == {
            "error": "no run at redis://:***@127.0.0.1",
            "state": "unreachable",
        }
        with pytest.raises(InputError, match="pass another --host or --port"):
            await serving(view, "127.0.0.1", int(url.rpartition(":")[2])).__aenter__()
