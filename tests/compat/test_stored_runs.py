"""The runs that each release stored open, resume and export whole. `scenarios/play.py` says what state each is in."""

import msgspec
import pytest

import rollstream as rs
from tests.compat import cli, web
from tests.compat.background import background
from tests.compat.stored import RELEASES, as_json, copy_run, expected, redis_with, reports, without_additions
from tests.support.command import rollstream
from tests.support.waiting import until

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
each_run = pytest.mark.parametrize("name", ["finished", "training", "gateway", "dead"])
with_and_without_redis = pytest.mark.parametrize("with_redis", [True, False], ids=["with Redis", "folder alone"])

NEW = "9"
"""The reply of a resumed run. The release never gave it, so it marks what was generated again."""


@pytest.fixture
def overrides(ray_address):
    return [f"ray={ray_address}", f"engine.args.replies=['{NEW}']"]


def assert_same(new, old):
    assert without_additions(new, old) == old


def assert_ledger(status, **outcomes):
    assert (status["submitted"], status["pending"]) == (sum(outcomes.values()), 0)
    assert {outcome: count for outcome, count in status["outcomes"].items() if count} == outcomes


def stored_rows(source, with_redis):
    return expected(source, "export.jsonl")[: None if with_redis else expected(source, "without_redis.json")["rows"]]


def later_rows(config, stored):
    """The rows of the export after the stored ones, which must be unchanged."""
    rows = cli.exported(config)
    assert_same(rows[: len(stored)], stored)
    return rows[len(stored) :]


def newly_generated(rows):
    return sorted((row["task_id"], row["sample"], row["response"] == NEW) for row in rows)


@each_run
def test_a_run_opens_as_its_release_saw_it(release, name, tmp_path):
    for file, found in reports(copy_run(release / name, tmp_path)).items():
        assert_same(found, expected(release / name, file))


@each_run
def test_a_run_opens_from_its_folder_alone(release, name, tmp_path):
    config = copy_run(release / name, tmp_path, with_redis=False)
    assert_same(cli.status(config), expected(release / name, "without_redis.json")["status"])
    assert later_rows(config, stored_rows(release / name, with_redis=False)) == []


@pytest.mark.slow
def test_a_finished_run_keeps_its_results_and_can_be_made_longer(release, overrides, tmp_path):
    source = release / "finished"
    config = copy_run(source, tmp_path)
    rollstream("run", config, *overrides, "stages.1.tasks.epochs=2")

    assert_ledger(cli.status(config), delivered=10, evaluated=2)
    rows = later_rows(config, expected(source, "export.jsonl"))
    assert sorted((row["batch_id"], row["sample"], row["response"]) for row in rows) == [
        (batch, sample, NEW) for batch in ("train-6", "train-7", "train-8", "train-9") for sample in (0, 1)
    ]
    assert_same(cli.json_lines("eval", config, "--past"), expected(source, "evals.jsonl"))
    (raw,) = source.glob("data/raw/*.jsonl")
    assert (tmp_path / raw.relative_to(source)).read_bytes().startswith(raw.read_bytes())


@pytest.mark.slow
@with_and_without_redis
def test_a_trainer_gets_exactly_the_steps_that_its_checkpoint_has_not_seen(release, with_redis, overrides, tmp_path):
    source = release / "training"
    config = copy_run(source, tmp_path, with_redis=with_redis)
    with rs.start(config, overrides=overrides) as run:
        reader, steps, versions = run.reader(), {}, []
        # With no state loaded, it goes on after the last acknowledgement, or in a restored run the last saved state.
        assert next(reader.steps(timeout=120)).number == (4 if with_redis else 3)
        # No publication comes first, so the engine serves only if it has loaded the stored weights.
        until(lambda: run.status()["sealed"] == 6)
        reader.load_state_dict(expected(source, "reader_state.json"))
        for step in reader.steps(timeout=120):
            steps[step.number] = as_json(step.groups)
            versions.append(run.publish_weights(None, step=step.number, timeout=120).version)
            step.ack()
        assert_ledger(run.status(), delivered=16)

    assert list(steps) == versions == [3, 4, 5, 6, 7, 8]
    last_stored = 5 if with_redis else 4
    assert_same([steps[number] for number in range(3, last_stored + 1)], expected(source, "steps.jsonl")[2:last_stored])
    assert sorted(group["task"]["id"] for groups in steps.values() for group in groups) == sorted(
        f"t{row}" for row in range(4, 16)
    )
    assert {span[2] for group in steps[6] for one in group["experiences"] for span in one["spans"]} - {1} == {2}

    rows = later_rows(config, stored_rows(source, with_redis))
    committed = ("t10", 0) if with_redis else None
    samples = sorted((f"t{row}", sample) for row in range(2 * last_stored, 16) for sample in (0, 1))
    assert newly_generated(rows) == [(*sample, sample != committed) for sample in samples]


@pytest.mark.slow
def test_a_run_can_be_forked_at_its_trainers_checkpoint(release, overrides, tmp_path):
    source, child = release / "training", tmp_path / "child.yaml"
    state = expected(source, "reader_state.json")
    rollstream("fork", copy_run(source, tmp_path), child, "--step", state["step"], "tasks.n=3", *overrides)
    with rs.start(child) as run:
        (reader := run.reader()).load_state_dict(state)
        groups = []
        for step in reader.steps(timeout=120):
            groups += step.groups
            run.publish_weights(None, step=step.number, timeout=120)
            step.ack()
        assert_ledger(run.status(), delivered=16)
    assert sorted(group.task_id for group in groups) == sorted(f"t{row}" for row in range(4, 16))
    assert {(one.response, len(group.experiences)) for group in groups for one in group.experiences} == {(NEW, 3)}


@pytest.mark.slow
def test_an_open_gateway_sample_goes_on_from_its_recorded_turn(release, overrides, tmp_path):
    source = release / "gateway"
    config, agent = copy_run(source, tmp_path), expected(source, "agent.json")
    sample, reply = agent["sample"], agent["answer"]["choices"][0]["message"]
    messages = [*agent["request"]["messages"], reply, {"role": "user", "content": "Sure?"}]
    with rs.start(config, overrides=overrides) as run:
        # The port differs only where another process has the stored one.
        url = until(lambda: web.gateway_url(run.status()))
        base_url, reward_url = (sample[key].replace(agent["url"], url) for key in ("base_url", "reward_url"))
        web.post(f"{base_url}/chat/completions", agent["request"] | {"messages": messages})
        web.post(reward_url, {"reward": 0.75})
        run.batch(sample["batch_id"]).wait(120)
        assert_ledger(run.status(), delivered=2)

    rows = {row["reward"]: row for row in later_rows(config, expected(source, "export.jsonl"))}
    assert sorted(rows) == [0.25, 0.75]
    assert rows[0.25]["response"] != NEW
    row = rows[0.75]
    # Had the recorded turn been lost, its reply would be masked as part of the prompt. A sim token is a byte.
    sampled = [token for token, on in zip(row["tokens"][row["prompt_length"] :], row["action_mask"], strict=True) if on]
    end_of_turn = sampled[-1]
    assert sampled == [*reply["content"].encode(), end_of_turn, *NEW.encode(), end_of_turn]
    assert row["sample"] == sample["sample"]


@with_and_without_redis
def test_dead_tasks_can_be_shown_and_queued_again(release, with_redis, tmp_path):
    config = copy_run(release / "dead", tmp_path, with_redis=with_redis)
    for task, prompt, cause in (("t1", "1+3?", "workflow"), ("t2", "2+2?", "reward")):
        shown = cli.output("dead", "show", config, task)
        assert prompt in shown and f'raise ValueError("the {cause} is broken")' in shown
    cli.output("dead", "retry", config)
    status = cli.status(config)
    # The third is t3, which a restored run has yet to be fed again.
    assert (status["outcomes"]["dead"], status["pending"]) == (0, 3 if with_redis else 2)


@pytest.mark.slow
def test_retried_tasks_are_delivered_and_only_one_that_had_no_samples_is_generated(release, overrides, tmp_path):
    config = copy_run(release / "dead", tmp_path)
    cli.output("dead", "retry", config)
    rollstream("run", config, *overrides)

    assert_ledger(cli.status(config), delivered=5)
    rows = later_rows(config, expected(release / "dead", "export.jsonl"))
    assert newly_generated(rows) == [(task, sample, task == "t1") for task in ("t1", "t2", "t3") for sample in (0, 1)]
    assert [row["reward"] for row in rows] == [0.5 + (row["response"] == "4") for row in rows]


@pytest.mark.slow
def test_a_scorer_answers_a_queued_job(release, tmp_path):
    config = copy_run(release / "dead", tmp_path)
    with redis_with(tmp_path / "data/redis") as server, server.client() as client:
        (job,) = (job.decode() for job in client.lrange("rq:queue:rollstream-dead", 0, -1))
        # The stream for the answer expired with the pipeline worker that asked. This stands for one that is alive.
        inbox = f"rs:{{dead}}:scores:{job.partition('-')[0]}"
        client.delete(inbox)
        client.xadd(inbox, {"report": msgspec.msgpack.encode({})})

        def answers():
            said = [msgspec.msgpack.decode(fields[b"report"]) for _, fields in client.xrange(inbox)]
            return [report for report in said if "value" in report or "error" in report]

        with background("scorer", config, f"redis={server.url}", log=tmp_path / "log") as scorer:
            (answer,) = scorer.until(answers)
    assert (answer["job"], answer.get("error")) == (job, None)
    assert answer["value"] in (0.5, 1.5)
