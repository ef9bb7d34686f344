"""The ways to write `reward`, and the wrong ones."""

import pytest

import rollstream as rs
from rollstream.episodes.grader import Graders
from rollstream.errors import InputError, PermanentError


async def test_a_task_picks_a_reward_and_its_arguments_beat_the_configs(make_config):
    near = {"use": "math", "args": {"tolerance": 1}}
    config = make_config(reward={"near": near, "sum": [near, {"use": "format", "weight": 0.25}], "slow": "code"})
    graders = Graders(rs.Config.model_validate_json(config.model_dump_json()))

    async def scored(**fields):
        task, experience = rs.Task(reference="4", **fields), rs.Experience(response_ids=[], logprobs=[], response="5")
        await graders.of(task).grade(experience, task)
        return experience.reward, experience.metrics

    assert await scored() == (1, {"unparsed": 0})
    assert await scored(reward_args={"tolerance": 0}) == (0, {"unparsed": 0})
    parts = {"unparsed": 0, "math": 1, "format": 1}
    assert await scored(reward="sum", reward_args={"format": {"pattern": "5"}}) == (1.25, parts)
    assert await scored(reward="slow", data={"tests": "assert f()"}) == (None, {})
    assert config.needs_scorers and not make_config(reward="math").needs_scorers
    with pytest.raises(PermanentError, match=r"must map 'sum'.* \(math, format\)"):
        await scored(reward="sum", reward_args={"tolerance": 0})
    with pytest.raises(PermanentError, match="lists no reward 'os:system'"):
        await scored(reward="os:system")


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("maths", "did you mean 'math'"),
        ({"use": "math", "wieght": 2}, "did you mean 'weight'"),
        ({"use": "math", "args": {"tolerence": 2}}, "did you mean 'tolerance'"),
        ({"use": "math", "where": "rq"}, "'inline', 'pipeline' or 'scorer'"),
        ({"where": "scorer", "args": {}}, "use: is missing"),
        (["math", "math"], "give each its own `name`"),
        ("judge", "lists none under `models`"),
        ({"use": "math", "args": {"tolerance": "loose"}}, "tolerance: Input should be a valid number"),
        ({"use": "math", "args": {"tolerance": -1}}, "tolerance: Input should be greater than or equal to 0"),
        ({"use": "format", "args": {"pattern": "("}}, "pattern: is not a regular expression"),
        ({"use": "length", "args": {"limit": 8, "free": 8}}, r"free \(8\) must be under limit \(8\)"),
        ({"use": "code", "args": {"seconds": 0}}, "seconds: Input should be greater than 0"),
        ({"use": "symbolic", "args": {"tolerance": 1}}, "unknown key 'tolerance'"),
        ("math:pi", "is not a function"),
        ("os:getcwd", r"must take \(response, task\)"),
    ],
)
def test_a_bad_reward_is_refused_before_the_run(make_config, reward, message):
    with pytest.raises(InputError, match=message):
        Graders(make_config(reward=reward), ("inline", "pipeline", "scorer"))


def test_a_task_sets_arguments_are_checked_with_the_config(make_config):
    config = make_config(reward="code", tasks={"path": "train.jsonl", "reward_args": {"secnods": 1}})
    with pytest.raises(InputError, match=r"task set 'train': .* did you mean 'seconds'"):
        Graders(config)


def test_the_arguments_of_a_users_function_are_checked(make_config, tmp_path):
    (tmp_path / "mine.py").write_text("def grade(response, task, bonus: int): return bonus")
    use = f"{tmp_path}/mine.py:grade"
    with pytest.raises(InputError, match="needs a number for its argument 'bonus', not 'high'"):
        Graders(make_config(reward={"use": use, "args": {"bonus": "high"}}))

    graders = Graders(make_config(reward=use))
    assert graders.of(rs.Task(reward_args={"bonus": 0.5})).parts[0].reference_reply(rs.Task(reference="4")) is None
    for arguments, message in [({}, "needs the argument 'bonus'"), ({"bonsu": 1}, "did you mean 'bonus'")]:
        with pytest.raises(PermanentError, match=message):
            graders.of(rs.Task(reward_args=arguments))


async def test_a_list_of_one_part_reports_it_as_a_metric(make_config):
    config = rs.Config.model_validate_json(make_config(reward=[{"use": "exact", "weight": 2}]).model_dump_json())
    task, experience = rs.Task(reference="4"), rs.Experience(response_ids=[], logprobs=[], response="4")
    await Graders(config).of(task).grade(experience, task)
    assert (experience.reward, experience.metrics) == (2, {"exact": 1})
