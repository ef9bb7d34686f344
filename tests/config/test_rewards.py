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
        ("math:pi", "is not a function"),
        ("os:getcwd", r"must take \(response, task\)"),
    ],
)
def test_a_bad_reward_is_refused_before_the_run(make_config, reward, message):
    with pytest.raises(InputError, match=message):
        Graders(make_config(reward=reward), ("inline", "pipeline", "scorer"))
