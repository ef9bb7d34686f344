"""Advantages where a sample has several players."""

import pytest

from rollstream.errors import PermanentError
from rollstream.pipeline.operators import players, shape, zero_variance
from rollstream.pipeline.operators.advantages import dr_grpo, grpo, rloo
from rollstream.wire import Experience, Group, Task
from tests.support.rig import tasks

GAME = """
async def play(task, ctx):
    first, second = ctx.chat(task.messages), ctx.chat(task.messages)
    for chat in (first, second, first):
        await chat.generate()
        chat.add("user", "Your move.")
    won = -1 if ctx.sample else 1
    roles = [{"role": role} if task.data["named"] else {} for role in "xo"]
    return first.experiences(won, per_turn=True, info=roles[0]) + second.experiences(-won, info=roles[1])

async def solve(task, ctx):
    chat = ctx.chat(task.messages)
    await chat.generate()
    chat.add("user", "Again.")
    await chat.generate()
    return chat.experiences([1, -1])
"""


def games(*samples, named=True):
    """Each sample is a list of (role, reward)."""
    experiences = [
        Experience(
            prompt_ids=[1],
            response_ids=[2] * (1 + index),
            logprobs=[0] * (1 + index),
            reward=reward,
            sample=index,
            turn=turn,
            info={"role": role} if named else {},
        )
        for index, sample in enumerate(samples)
        for turn, (role, reward) in enumerate(sample)
    ]
    return Group(batch_id="b", task=Task(n=len(samples)), experiences=experiences)


def advantages(group):
    return [experience.advantage for experience in group.experiences]


X_WINS, O_WINS = [("x", 1), ("o", -1)], [("x", -1), ("o", 1)]


@pytest.mark.parametrize("estimator", [grpo, dr_grpo, rloo])
@pytest.mark.parametrize(("named", "per_role"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("samples", [[X_WINS], [X_WINS, O_WINS, O_WINS]])
def test_two_players_in_one_sample_get_opposite_advantages(estimator, named, per_role, samples):
    group = estimator(zero_variance(games(*samples, named=named)), per_role=per_role)
    assert advantages(group)[::2] == pytest.approx([-value for value in advantages(group)[1::2]])
    assert all(experience.advantage * experience.reward > 0.5 for experience in group.experiences)


def test_each_role_has_its_own_baseline_in_which_a_long_episode_counts_once():
    long = [("x", 4), ("o", 1), ("x", 4), ("x", 4)]
    assert advantages(dr_grpo(games(long, [("o", 0), ("x", 2)]), per_role=True)) == [1, 0.5, 1, 1, -0.5, -1]
    by_turn = games([("x", 1), ("o", 5), ("x", 2)], [("o", 1), ("x", 3), ("x", 8)])
    assert advantages(dr_grpo(by_turn, per_role=True, per_turn=True)) == [-1, 2, -3, -2, 1, 3]
    assert zero_variance(games(X_WINS, X_WINS), per_role=True) is None
    assert zero_variance(games(X_WINS, O_WINS), per_role=True)
    with pytest.raises(PermanentError, match=r"info\['role'\], and turn 0 of sample 0 has none"):
        grpo(games(X_WINS, named=False), per_role=True)


def test_a_length_penalty_does_not_hide_that_the_players_are_opposed():
    group = dr_grpo(shape(games(X_WINS, X_WINS, named=False), key="response_tokens", weight=-0.1))
    assert advantages(group) == pytest.approx([1.05, -0.95, 0.95, -1.05])


def test_conversations_that_may_be_partners_share_an_advantage_and_a_tie_is_warned_of(caplog):
    players._warn_once.cache_clear()
    assert advantages(dr_grpo(games([("x", 1), ("o", 0)], [("x", 0), ("o", 0)]))) == [0.25, 0.25, -0.25, -0.25]
    assert not caplog.text
    assert advantages(dr_grpo(games([("x", 1), ("o", 0)], [("x", 0), ("o", 1)], named=False))) == [0] * 4
    assert "`per_role: true`" in caplog.text


async def test_real_chats_are_told_from_the_turns_of_one(rig, tmp_path):
    (tmp_path / "game.py").write_text(GAME)
    started = await rig(workflow={"play": "game.py:play", "solve": "game.py:solve"}, pipeline={"advantage": "dr_grpo"})
    for fields in ({"data": {"named": True}}, {"data": {"named": False}}, {"workflow": "solve"}):
        await started.roll(tasks(1, n=2, **fields))
    named, unnamed, turns = map(advantages, await started.delivered())
    assert named == unnamed == [1, 1, -1, -1, -1, 1]
    assert turns == [0] * 4
