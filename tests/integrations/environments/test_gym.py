"""The `env` workflow on environments with Gym's API, through a whole rig."""

import itertools
import threading
from pathlib import Path

import pytest

from rollstream.config import load_config
from rollstream.errors import InputError
from rollstream.producers.sources.reader import read_tasks
from rollstream.store.recovery.config_changes import all_differences, public_copy
from rollstream.wire import Task
from tests.support.command import write_jsonl
from tests.support.crashes import recovery
from tests.support.rig import Rig
from tests.support.scripted import assert_exact, script, user_file
from tests.support.waiting import eventually

EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "environment" / "run.yaml"

# Each step returns the next of the results that the task's `reset` column lists.
LISTED = """
import threading, time
LOG = []

class Env:
    def __init__(self, name="env"):
        LOG.append(("make", threading.get_ident()))

    def reset(self, seed, steps=(), first="start"):
        self.steps = iter(steps)
        LOG.append(("reset", threading.get_ident(), seed))
        return first, {}

    def step(self, action):
        LOG.append(("step", threading.get_ident(), action))
        if (result := next(self.steps)) == "raise":
            raise OSError("the simulator broke")
        if result == "slow":
            time.sleep(0.6)
            return "late", 0, False, False, {}
        return tuple(result)

    def close(self):
        LOG.append(("close", threading.get_ident()))
"""


def listed(*episodes, **fields):
    return [Task(id=str(index), data={"reset": {"steps": steps}}, **fields) for index, steps in enumerate(episodes)]


def steps(*rewards, end=(True, False)):
    ends = [(False, False)] * (len(rewards) - 1) + [end]
    return [[f"seen {turn}", reward, *ends[turn], {}] for turn, reward in enumerate(rewards)]


def texts(experience):
    return [message["content"] for message in experience.messages]


def calls(user, name):
    return [entry[2:] for entry in user.LOG if entry[0] == name]


async def test_an_episode_is_one_exact_experience_and_the_environment_never_sees_a_thought(play, monkeypatch):
    served = script(monkeypatch, lambda _: "<think>hm</think>go")
    ((one,),) = await play(LISTED, listed(steps(0.25, 0, 1), prompt="Play."), {"sampling": {"max_tokens": 40}})
    assert texts(one)[::2] == ["Play.\n\nstart", "seen 0", "seen 1"] and calls(play.user, "step") == [("go",)] * 3
    assert (one.reward, one.finish_reason, one.metrics["turns"]) == (1.25, "stop", 3)
    assert one.info["env_rewards"] == [0.25, 0, 1] and calls(play.user, "reset") == [(one.info["env_seed"],)]
    assert_exact([one], served)
    (thread,) = {entry[1] for entry in play.user.LOG}
    assert thread != threading.get_ident() and play.user.LOG[-1][0] == "close"


async def test_async_environments_and_the_shapes_of_old_gym(play, monkeypatch):
    script(monkeypatch, lambda _: "go")
    source = """
        class Env:
            async def seed(self, seed):
                self.left = seed

            async def reset(self):
                return f"{self.left} left"

            async def step(self, action):
                self.left -= 2
                return "next", 1, self.left <= 0, {"TimeLimit.truncated": self.left < 0}
    """
    played = await play(source, [Task(id=str(seed), data={"seed": seed}) for seed in (4, 5)])
    assert [(texts(one)[0], one.reward, one.finish_reason) for (one,) in played] == [
        ("4 left", 2, "stop"),
        ("5 left", 3, "length"),
    ]


async def test_an_episode_that_is_cut_short_has_the_finish_reason_length(play, monkeypatch):
    script(monkeypatch, lambda _: "go")
    overflowing = [["x" * 500, 2, False, False, {}]]
    tasks = listed(steps(1, end=(False, True)), steps(1, end=(True, True)), steps(1, 1, 1, 1), overflowing, steps(1, 1))
    tasks[-1].workflow_args = {"max_turns": 1}
    played = await play(LISTED, tasks, {"engine": {"max_length": 400}}, max_turns=3)
    assert [(one.finish_reason, one.reward, one.metrics["turns"]) for (one,) in played] == [
        ("length", 1, 1),
        ("stop", 1, 1),
        ("length", 3, 3),
        ("length", 2, 1),
        ("length", 1, 1),
    ]


async def test_a_bad_reward_or_an_exception_is_never_a_reward_and_the_environment_is_closed(play):
    episodes = {
        "no reward for turn 1 of 2": steps(None, 1),
        "reward for turn 2 is nan": steps(1, float("nan")),
        "reward for turn 1 is '1'": steps("1"),
        "OSError: the simulator broke": ["raise"],
        "which is neither (observation": [["seen", 1, True]],
        "the observation has the fields board, secret": [[{"board": "", "secret": 1}, 0, False, {}]],
        "[observation, info.suffix]": [["seen", 0, False, {"suffix": "the board"}]],
    }
    for expected, reason in zip(episodes, await play(LISTED, listed(*episodes.values())), strict=True):
        assert expected in reason
    assert len(calls(play.user, "close")) == len(episodes)


async def test_an_environment_is_closed_after_a_timeout(play):
    (reason,) = await play(LISTED, listed(["slow"] * 99), {"scheduler": {"retries": 0, "timeout": 0.3}})
    assert "timed out" in reason and len(calls(play.user, "close")) == len(calls(play.user, "make"))


async def test_each_way_to_use_the_rewards(rig, tmp_path, monkeypatch):
    script(monkeypatch, lambda _: "7")
    user_file(tmp_path, LISTED)
    modes = ("sum", "last", "per_turn", "to_go", "config")
    environments = {mode: {"use": "user.py:Env", "rewards": mode, "missing_reward": 0.5} for mode in modes}
    started = await rig(workflow="env", environment=environments, reward="math")
    data = {"reset": {"steps": steps(1, None, 2)}}
    await started.roll([Task(id=one, reference="7", data=data, workflow_args={"environment": one}) for one in modes])
    groups = {group.task_id: group.experiences for group in await started.delivered()}
    assert {mode: [one.reward for one in groups[mode]] for mode in modes} == {
        "sum": [3.5],
        "last": [2],
        "per_turn": [1, 0.5, 2],
        "to_go": [3.5, 2.5, 2],
        "config": [1],
    }
    assert {experiences[-1].metrics["env_reward"] for experiences in groups.values()} == {3.5}


async def test_a_group_shares_its_seed_which_a_row_gives_or_its_identity(play):
    def seeds(played):
        return [{one.info["env_seed"] for one in experiences} for experiences in played]

    data = {"reset": {"steps": steps(1)}}
    tasks = [Task(id="given", n=4, data=data | {"seed": "12"}), Task(id="a", n=4, data=data)]
    tasks += [Task(id=f"row {row}", n=4, data=data, taskset="set", row=row) for row in (0, 1)]
    first, second = seeds(await play(LISTED, tasks)), seeds(await play.again(tasks))
    assert first[0] == {12} and [len(group) for group in first] == [1] * 4 and len(set.union(*first)) == 4
    assert [one == other for one, other in zip(first, second, strict=True)] == [True, False, True, True]


async def test_an_eval_set_with_a_training_sets_name_gets_other_seeds(play):
    task = Task(id="0", data={"reset": {"steps": steps(1)}}, taskset="set", row=0)
    await play(LISTED, [task])
    for _ in range(2):
        await (await play.rig.run.submit([task], kind="eval")).wait(120)
    trained, first, second = calls(play.user, "reset")
    assert trained != first == second


async def test_a_run_warns_once_if_the_samples_of_a_task_start_differently(play, caplog):
    source = LISTED + "class Unseeded(Env):\n    def reset(self, steps):\n"
    source += "        return super().reset(0, steps, str(time.time_ns()))\n"
    config = {"environment": {"seeded": "user.py:Env", "unseeded": "user.py:Unseeded"}}
    await play(source, listed(steps(1), n=4), config)
    assert "different starts" not in caplog.text
    await play.again(listed(steps(1), n=4, workflow_args={"environment": "unseeded"}))
    assert caplog.text.count("'user.py:Unseeded' gave two samples of one task different starts") == 1


async def test_an_invalid_action_neither_replaces_a_running_score_nor_goes_unpunished(play, monkeypatch):
    def reply(prompt):
        return prompt.partition("<<")[2].split()[prompt.count("seen") + prompt.count("Error")]

    script(monkeypatch, reply)
    data = {"reset": {"steps": steps(-5, -7, -9)}}
    tasks = [Task(id=one, prompt=f"<<{one} ", data=data) for one in ("1 1 x", "x 1 1", "x x x")]
    settings = {"action": "builtins:int", "rewards": "last", "invalid_action_reward": -0.5, "max_turns": 3}
    assert [one.reward for (one,) in await play(LISTED, tasks, **settings)] == [-7.5, -7.5, -1.5]


def test_a_fork_reports_an_added_environment_or_argument_of_reset(make_config):
    one = {"use": "a:b", "reset": {"level": 1}}
    before = public_copy(make_config(workflow="env", environment={"one": one}))
    now = make_config(workflow="env", environment={"one": one | {"reset": {"level": 1, "size": 2}}, "two": one})
    assert [change.split()[0] for change in all_differences(before, now)] == [
        "environment.one.reset.size",
        "environment.two",
    ]


async def test_functions_translate_and_an_invalid_action_is_told_to_the_model(play, monkeypatch):
    script(monkeypatch, lambda prompt: "7" if "Error" in prompt else "up")
    source = LISTED + "def shout(observation):\n    return observation.upper()\n"
    settings = {"action": "builtins:int", "observation": "user.py:shout"}
    environments = {"lenient": {"invalid_action_reward": -0.5}, "strict": {}}
    config = {"environment": {name: {"use": "user.py:Env"} | settings | own for name, own in environments.items()}}
    tasks = listed(steps(2), steps(2))
    tasks[1].workflow_args = {"environment": "strict"}
    (one,), reason = await play(source, tasks, config)
    assert texts(one) == ["START", "up", "Error: invalid literal for int() with base 10: 'up'", "7"]
    assert (one.reward, one.metrics["invalid_actions"], calls(play.user, "step")) == (1.5, 1, [(7,)])
    assert "'up' is no valid action" in reason and "invalid_action_reward" in reason


@pytest.mark.slow
async def test_images_are_observations(play, tmp_path):
    from tests.support.vision import tiny_llava

    source = """
        import numpy as np

        class Env:
            def reset(self, seed):
                self.screen = np.zeros((8, 8, 3), np.uint8)
                return {"screen": self.screen, "lives": np.arange(2), "secret": "x"}, {"tip": "Go."}

            def step(self, action):
                self.screen += 9
                return {"screen": self.screen, "lives": None}, 1, self.screen.max() > 9, False, {"tip": "On."}
    """
    engine = {"kind": "transformers", "model": str(tiny_llava(tmp_path / "llava"))}
    ((one,),) = await play(source, config={"engine": engine}, observation=["screen", "lives", "info.tip"])
    assert [image.to_pil().getpixel((0, 0)) for image in one.media] == [(0, 0, 0), (9, 9, 9)]
    assert [text["text"] for _, text in texts(one)[::2]] == ["[0,1]\nGo.", "On."]


async def test_a_runner_killed_in_mid_episode_steps_a_new_environment_and_generates_nothing_twice(
    crashing, monkeypatch
):
    source = """
        import random

        class Env:
            def reset(self, seed):
                self.turn = 0
                return f"dice {random.random()}"

            async def step(self, action):
                self.turn += 1
                LOG.append(action)
                if self.turn == 6:
                    await crash_point()
                return f"{action} and {random.random()}", 1, self.turn == 8, False, {}
    """
    numbers = itertools.count()
    served = script(monkeypatch, lambda _: f"{next(numbers):03}")
    run = await crashing(source, workflow="env", environment="user.py:Env")
    experiences = await run.through_a_crash([Task(id="0", n=2)], held=2)
    assert [one.reward for one in experiences] == [8, 8] and len(served) == 2 * 8 and len(run.user.LOG) == 2 * (6 + 8)
    assert recovery(experiences) == {"tokens_resumed": 2 * 6 * 4}
    assert_exact(experiences, served)


def test_tasks_that_are_only_seeds(tmp_path):
    assert [(task.id, task.data, task.messages) for task in read_tasks("seeds:2")] == [
        ("0", {"seed": 0}, []),
        ("1", {"seed": 1}, []),
    ]
    assert [(task.data["seed"], len(task.messages)) for task in read_tasks("seeds:8-9", system="Hi")] == [
        (8, 1),
        (9, 1),
    ]
    with pytest.raises(InputError, match="seeds:COUNT"):
        list(read_tasks("seeds:many"))


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"workflow": "env"}, "go together"),
        ({"environment": "a:b"}, "go together"),
        ({"workflow": "env", "environment": "a:b", "reward": "math"}, "rewards: config"),
        ({"workflow": "env", "environment": {"use": "a:b", "rewards": "config"}}, "needs a `reward`"),
        ({"workflow": "env", "environment": {"use": "a:b", "max_turn": 2}}, "did you mean 'max_turns'"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(make_config, settings, error):
    with pytest.raises(InputError, match=error):
        make_config(**settings)


async def test_check_finds_what_would_kill_the_tasks(problems, tmp_path, monkeypatch):
    user_file(tmp_path, LISTED + "class Unseeded(Env):\n    reset = lambda self: str(time.time_ns())\n")
    env = {"use": "user.py:Env"}
    assert await problems(env) == []
    for environment, expected in [
        ("user.py:Evn", "error: environment 'user.py:Evn': user.py has no 'Evn'; did you mean 'Env'"),
        ("builtins:object", "has no method `reset`"),
        (env | {"args": {"nam": 1}}, "does not fit its `args`: got an unexpected keyword argument 'nam'"),
        (env | {"reset": {"level": 1}}, "reset does not fit its arguments: got an unexpected keyword argument 'level'"),
        (env | {"reset": {"first": {"board": ""}}, "observation": "bord"}, "did you mean 'board'"),
        (env | {"rewards": "per_turn"}, "warning: with `rewards: per_turn`"),
        ("user.py:Unseeded", "warning: environment 'user.py:Unseeded' starts differently"),
    ]:
        (found,) = await problems(environment)
        assert expected in found

    rows = [{"seed": 1, "level": 2}, {"seed": "x"}, {"workflow_args": {"environment": "os:system"}}]
    tasks = {"path": str(write_jsonl(tmp_path / "rows.jsonl", rows)), "columns": {"prompt": False}}
    found = " ".join(await problems(env, tasks=tasks))
    assert "`seed` must be a whole number" in found and "lists no environment 'os:system'" in found
    assert "is not given the columns 'level'" in found
    (found,) = await problems(env, tools=["textwrap:dedent"])
    assert "the `env` workflow runs none" in found
    (found,) = await problems(env, eval={"tasks": "seeds:2-5"})
    assert "1 of 4 tasks are also trained on" in found

    monkeypatch.setattr("rollstream.integrations.environments.environment.find_spec", lambda _: None)
    for extra in ("openenv", "textarena"):
        (found,) = await problems(extra)
        assert f"pip install 'rollstream[{extra}]'" in found


async def test_the_example(make_config, monkeypatch):
    def bisect(prompt):
        low, high = 1, 10
        for hint in prompt.split("It is ")[1:]:
            number = int(hint.split("than ")[1].split(".")[0])
            low, high = (number + 1, high) if hint.startswith("higher") else (low, number - 1)
        return str((low + high) // 2)

    served, own = script(monkeypatch, bisect), make_config()
    overrides = ["engine.kind=sim", f"redis={own.redis}", f"dir={own.dir}", f"name={own.name}"]
    started = await Rig(load_config(EXAMPLE, overrides)).start()
    try:

        async def both():
            return len(groups := await started.delivered()) == 2 and groups

        groups = sorted(await eventually(both), key=lambda group: group.task_id)
    finally:
        await started.stop()
    played = [one for group in groups for one in group.experiences]
    assert [(one.response, round(one.reward, 3)) for one in played] == [("7", 0.7)] * 2 + [("3", 0.8)] * 2
    assert_exact(played, served)
