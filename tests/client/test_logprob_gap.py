"""`rs.mismatch`, and the mask of on-policy tokens that it relies on."""

import numpy as np
import pytest

import rollstream as rs
from rollstream.client.collate import pack, pad
from rollstream.client.forward import logprob_gap
from rollstream.client.step import MicroBatch, Step
from rollstream.errors import InputError
from tests.support.rig import tasks

CURRENT, STALE = 3, 2


@pytest.fixture(autouse=True)
def _no_earlier_warnings(monkeypatch):
    monkeypatch.setattr(logprob_gap, "_warned_at", {})


def sampled(length=40, version=CURRENT, seed=0, **fields):
    logprobs = -np.random.default_rng(seed).exponential(1.0, length)
    ids, spans = np.arange(length), [(0, length, version)]
    return rs.Experience(
        **{"prompt_ids": [1, 2, 3], "response_ids": ids, "logprobs": logprobs, "spans": spans} | fields
    )


def batch_of(*experiences, packed=False):
    return pack(experiences, CURRENT) if packed else pad(experiences, 0, CURRENT)


def test_the_metrics_tell_stale_tokens_from_on_policy_ones(caplog):
    batch = batch_of(sampled(30), sampled(10, STALE))
    found = rs.mismatch(batch, batch["logprobs"] + np.array([[0.01], [-1]]))
    expected = {
        "tokens": 40,
        "abs_mean": 0.2575,
        "abs_max": 1,
        "kl": (30 * (np.exp(0.01) - 1.01) + 10 / np.e) / 40,
        "on_policy_tokens": 30,
        "on_policy_abs_mean": 0.01,
        "on_policy_abs_max": 0.01,
        "on_policy_kl": np.exp(0.01) - 1.01,
        "non_finite_tokens": 0,
        "warning": 0,
    }
    assert found == pytest.approx({f"mismatch/{name}": value for name, value in expected.items()})
    assert {type(value) for value in found.values()} == {float} and not caplog.text


@pytest.mark.parametrize("packed", [False, True])
def test_every_shape_gives_the_same_metrics_and_any_other_is_refused(packed):
    batch = batch_of(sampled(30), sampled(10, seed=1), packed=packed)
    whole = np.where(batch["action_mask"], batch["logprobs"] * 1.01, np.nan)
    expected = rs.mismatch(batch, whole)
    assert expected["mismatch/abs_mean"] > 0 and not expected["mismatch/warning"]
    for given in (whole[:, 1:], whole[batch["action_mask"]], *([whole[0], whole[0, 1:]] if packed else [])):
        assert rs.mismatch(batch, given) == expected
    for given in (whole[:, 2:], whole.T, whole[..., None], whole[0, 3:]):
        with pytest.raises(InputError, match=r"or \(40,\), for the action tokens"):
            rs.mismatch(batch, given)


@pytest.mark.slow
def test_micro_batches_of_tensors_give_the_metrics_of_their_step():
    group = rs.Group(batch_id="b", task=rs.Task(), experiences=[sampled(seed=seed) for seed in range(3)])
    step = Step(1, [group], print, _version=CURRENT)
    parts, whole = [part.to_torch() for part in step.micro_batches(90)], step.to_torch()
    found = rs.mismatch(parts, [part["logprobs"].bfloat16().requires_grad_() for part in parts])
    assert len(parts) == 2 and found["mismatch/on_policy_tokens"] == 120 and found["mismatch/abs_mean"] > 0
    assert found == pytest.approx(rs.mismatch(whole, whole["logprobs"].bfloat16()))
    with pytest.raises(InputError, match="as long a list"):
        rs.mismatch(parts, [parts[0]["logprobs"]])


@pytest.mark.parametrize(
    "batch", [pad([]), pack([]), MicroBatch([], False).to_numpy(), MicroBatch([], True).to_numpy()]
)
def test_a_batch_with_no_action_tokens_has_only_counts(batch):
    for given in (batch["logprobs"], batch["logprobs"][:, 1:], []):
        assert list(rs.mismatch(batch, given).values()) == [0, 0, 0, 0]


def test_a_gap_on_policy_is_logged_once_and_counted_every_time(caplog):
    batch = batch_of(sampled())
    assert [rs.mismatch(batch, batch["logprobs"] - 0.3)["mismatch/warning"] for _ in range(3)] == [1, 1, 1]
    assert len(caplog.records) == 1 and "40 on-policy tokens differ from the engine's by 0.300" in caplog.text
    for options in ({"on_policy": False}, {"tolerance": 0.5}):
        assert not rs.mismatch(batch, batch["logprobs"] - 0.3, **options)["mismatch/warning"]


def test_one_badly_rounded_token_is_no_warning_however_many_samples_repeat_it():
    for seeds, warning in (([0] * 200, 0), (range(200), 1)):
        batch = batch_of(*(sampled(1, seed=seed) for seed in seeds))
        assert rs.mismatch(batch, batch["logprobs"] - 0.2)["mismatch/warning"] == warning


@pytest.mark.parametrize(
    ("fields", "on_policy"),
    [
        ({"version": STALE}, 0),
        ({"spans": []}, 0),
        ({"sampling": rs.Sampling(top_p=0.9)}, 0),
        ({"sampling": rs.Sampling(top_k=5)}, 0),
        ({"sampling": rs.Sampling(min_p=0.1)}, 0),
        ({"sampling": rs.Sampling(temperature=0, repetition_penalty=1.2)}, 0),
        ({"sampling": rs.Sampling(temperature=0, top_k=5)}, 40),
        ({"sampling": rs.Sampling(temperature=0.7)}, 40),
        ({"arrays": {"constrained": np.arange(40) < 30}}, 10),
        ({"mask": np.arange(40) < 30}, 30),
    ],
)
def test_only_tokens_that_a_forward_pass_must_reproduce_are_judged(fields, on_policy):
    batch = batch_of(sampled(**fields))
    found = rs.mismatch(batch, batch["logprobs"] - 1)
    assert (found["mismatch/on_policy_tokens"], found["mismatch/warning"]) == (on_policy, bool(on_policy))
    assert rs.mismatch(batch, batch["logprobs"] - 1, on_policy=True)["mismatch/warning"]


def test_a_batch_without_its_mask_is_refused_unless_the_caller_decides():
    batch = {name: batch_of(sampled())[name] for name in ("logprobs", "action_mask")}
    with pytest.raises(InputError, match="pass on_policy=True or False"):
        rs.mismatch(batch, batch["logprobs"])
    assert rs.mismatch(batch, batch["logprobs"], on_policy=True)["mismatch/on_policy_tokens"] == 40


@pytest.mark.parametrize("version", [CURRENT, STALE])
@pytest.mark.parametrize(("by", "where"), [(-1, "early"), (1, "late")])
@pytest.mark.parametrize("flat", [False, True])
def test_logprobs_that_are_off_by_one_are_named_even_if_stale(version, by, where, flat, caplog):
    batch = batch_of(sampled(version=version), sampled(25, version, seed=1))
    given = np.roll(batch["logprobs"] - 0.1, by, axis=1)
    assert rs.mismatch(batch, given[batch["action_mask"]] if flat else given)["mismatch/warning"]
    assert len(caplog.records) == 1 and f"off by one: they are one position {where}" in caplog.text


def test_masked_zeros_beside_confident_stale_tokens_are_not_taken_for_a_shift():
    batch = batch_of(*(sampled(1, STALE, logprobs=[-0.001 * index]) for index in range(32)))
    assert not rs.mismatch(batch, np.where(batch["action_mask"], -1.0, 0))["mismatch/warning"]


@pytest.mark.parametrize(
    ("version", "value", "warning"),
    [(CURRENT, np.nan, 1), (STALE, np.nan, 1), (CURRENT, -np.inf, 1), (STALE, -np.inf, 0)],
)
def test_a_logprob_that_is_not_finite_is_counted_and_spoils_no_metric(version, value, warning, caplog):
    batch = batch_of(sampled(version=version))
    given = batch["logprobs"].copy()
    given[0, 10] = value
    found = rs.mismatch(batch, given)
    assert (found["mismatch/non_finite_tokens"], found["mismatch/abs_max"]) == (1, 0)
    assert found["mismatch/warning"] == warning == ("1 of 40 action tokens have no finite logprob" in caplog.text)


async def on_policy_steps(run, reader, count, sync_every=1):
    """Train for `count` steps, and return the numbers of those that have on-policy tokens."""
    numbers, steps = [], reader.steps(timeout=60)
    for _ in range(count):
        step = await anext(steps)
        numbers += [step.number] * bool(step.to_numpy()["on_policy"].any())
        if step.number % sync_every == 0:
            await run.publish_weights(None, step=step.number)
        await step.ack()
    return numbers


async def test_only_the_step_after_a_publication_is_on_policy(rig):
    run = (await rig(training={"groups_per_step": 1, "max_staleness": 0, "sync_every": 2})).run
    await run.submit(tasks(5))
    assert await on_policy_steps(run, run.reader(), 5, sync_every=2) == [1, 3, 5]


async def test_replayed_steps_are_not_on_policy(rig):
    run = (await rig(training={"groups_per_step": 1, "max_staleness": 0})).run
    await run.submit(tasks(3))
    reader = run.reader()
    assert await on_policy_steps(run, reader, 1) == [1]
    state = await reader.state_dict()
    assert await on_policy_steps(run, reader, 2) == [2, 3]
    await reader.load_state_dict(state)
    await run.publish_weights(None, step=1)
    assert await on_policy_steps(run, reader, 2) == []
    await run.submit(tasks(1))
    assert await on_policy_steps(run, reader, 1) == [4]


async def test_the_initial_model_is_not_on_policy_once_the_trainer_has_published_its_own_step_0(rig):
    run = (await rig(training={})).run
    await (await run.submit(tasks(1))).wait(60)
    await run.publish_weights(None, step=0)
    assert await on_policy_steps(run, run.reader(), 1) == []
