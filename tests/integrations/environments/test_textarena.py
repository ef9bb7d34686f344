"""Real TextArena games, none of which downloads anything."""

import random

import pytest

from rollstream.wire import Task
from tests.support.scripted import assert_exact, script

pytestmark = pytest.mark.system  # Importing TextArena takes seconds.


def game(name, **args):
    return {"use": "textarena", "args": {"env_id": name, **args}}


async def test_a_game_shows_each_message_once_and_its_reward_comes_from_close(play, monkeypatch):
    def count_up(prompt):
        return str(prompt.count("The target number is") + 1)  # TextArena's action wrapper adds the brackets.

    served = script(monkeypatch, count_up)
    tasks = [Task(id=str(seed), n=2, data={"seed": seed}) for seed in range(4)]
    played = await play(tasks=tasks, **game("GuessTheNumber-v0", max_number=6))
    for seed, group in enumerate(played):
        secret = random.Random(seed).randint(1, 6)
        for one in group:
            seen = [message["content"] for message in one.messages[::2]]
            assert "between 1 and 6" in seen[0] and seen[1:] == ["The target number is higher."] * (secret - 1)
            assert (one.reward, one.finish_reason) == (1, "stop")
    assert_exact([one for group in played for one in group], served)


async def test_interleaved_games_that_draw_in_every_step_equal_textarenas_own_loop(play, monkeypatch):
    import textarena

    def alone(seed):
        env, said, done = textarena.make("Blackjack-v0-raw"), [], False
        env.reset(num_players=1, seed=seed)
        while not done:
            said.append("\n".join(text for sender, text, _ in env.get_observation()[1] if sender == textarena.GAME_ID))
            done, _ = env.step("[hit]")
        return said, env.close()[0][0]

    script(monkeypatch, lambda _: "[hit]")
    played = await play(tasks=[Task(id=str(seed), data={"seed": seed}) for seed in range(16)], **game("Blackjack-v0"))
    seen = [([message["content"] for message in one.messages[::2]], one.reward) for (one,) in played]
    assert seen == [alone(seed) for seed in range(16)]
    random.seed()


async def test_a_game_that_echoes_the_action_with_its_arguments_out_of_order(play, monkeypatch):
    script(monkeypatch, lambda prompt: "[0 1 +]" if "invalid move" in prompt else "[nonsense]")
    ((one,),) = await play(**game("Countdown-v0"), max_turns=2, missing_reward=0)
    assert one.messages[2]["content"].startswith("You attempted an invalid move") and one.metrics["turns"] == 2


async def test_a_game_that_is_cut_short_has_no_reward_unless_the_config_gives_one(play, monkeypatch):
    script(monkeypatch, lambda _: "[red]")
    cut = game("Bandit-v0") | {"max_turns": 2}
    config = {"environment": {"strict": cut, "lenient": cut | {"missing_reward": -1}}}
    tasks = [Task(id=name, workflow_args={"environment": name}) for name in config["environment"]]
    reason, (one,) = await play(tasks=tasks, config=config)
    assert "no reward for turn 2 of 2" in reason and (one.reward, one.finish_reason) == (-1, "length")


async def test_check_refuses_a_wrong_name_a_wrong_argument_and_several_players(problems):
    assert await problems(game("GuessTheNumber-v0")) == []
    for environment, expected in [
        (game("GuessTheNumbr-v0"), "did you mean 'GuessTheNumber-v0'"),
        (game("GuessTheNumber-v0", maximum=3), "unexpected keyword argument 'maximum'"),
        (game("TicTacToe-v0"), "is for several players"),
        (game("PublicGoodsGame-v0"), "is for several players"),
        ("textarena", "missing a required argument: 'env_id'"),
    ]:
        (found,) = await problems(environment)
        assert found.startswith("error") and expected in found
