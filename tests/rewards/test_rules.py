"""What the built-in rewards require of a task, and how the service runs them."""

import inspect
import subprocess
import sys

import pytest

import rollstream as rs
from rollstream.episodes.grader import BUILT_IN, Graders
from rollstream.errors import InputError, PermanentError
from rollstream.pipeline.scoring.scorer import run_scorer
from rollstream.rewards.rules import RULES

PROGRAM = "def double(x): return 2 * x"


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name in rs.rewards.__all__])
def test_the_rules_have_the_arguments_and_defaults_of_their_function(name):
    parameters = inspect.signature(getattr(rs.rewards, name)).parameters.values()
    assert vars(RULES[name]()) == {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


@pytest.mark.parametrize(
    ("reward", "fields", "message"),
    [
        ("math", {"reference": r"3\sqrt{13}"}, "`symbolic`"),
        ("math", {"reference": "4", "reward_args": {"tolerance": "loose"}}, "tolerance"),
        ("exact", {}, "no reference"),
        ("symbolic", {}, "no reference"),
        ("code", {"data": {"tests": "double(2)"}}, "checks nothing"),
        ({"use": "length", "args": {"free": 8}}, {"sampling": {"max_tokens": 8}}, "under max_tokens"),
    ],
)
def test_a_task_that_cannot_be_graded_is_refused(make_config, reward, fields, message):
    with pytest.raises(PermanentError, match=message):
        Graders(make_config(reward=reward)).of(rs.Task(**fields))


def test_a_users_workflow_may_set_the_reward_so_its_task_is_not_refused(make_config):
    graders = Graders(make_config(reward="math", workflow={"plain": "chat", "game": "game.py:play"}))
    assert graders.of(rs.Task(workflow="game")) is graders.named["math"]


@pytest.mark.parametrize(
    ("args", "message"), [({"model": "jugde"}, "did you mean 'judge'"), ({"prompt": "Grade it."}, "no {response}")]
)
def test_a_judge_that_cannot_run_is_refused(make_config, args, message):
    with pytest.raises(InputError, match=message):
        Graders(make_config(reward={"use": "judge", "args": args}, models={"judge": {"kind": "sim"}}))


def test_checking_a_symbolic_task_does_not_import_sympy():
    script = """import sys, rollstream as rs
from rollstream.episodes.grader import Graders
Graders(rs.Config(engine={"kind": "sim"}, reward="symbolic")).of(rs.Task(reference="x^2"))
sys.exit("sympy" in sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)


async def test_nothing_is_generated_for_a_refused_task(rig):
    started = await rig(reward="math")
    status = await started.roll([rs.Task(prompt="?", reference=r"3\sqrt{13}")])

    (dead,) = await started.store.batches.dead()
    assert "`symbolic`" in dead.reason and not dead.reason.startswith("reward 'math' failed") and not status.metrics


@pytest.mark.parametrize(
    ("reward", "fields"),
    [
        ("math", {"reference": r"\$1{,}000"}),
        ("math", {"reference": "9 * 2 = 18\n#### 18"}),
        ("math", {"reference": "5 miles per hour"}),
        ("math", {"reference": "<think>8?</think>18"}),
        ("math", {"reference": '["four", "4"]'}),
        ("exact", {"reference": '["NYC", "New York"]'}),
        ("code", {"data": {"test_list": ["assert double(2) == 4"], "code": PROGRAM}}),
        ("code", {"data": {"tests": "assert double(2) == 4"}, "reference": f"So:\n```python\n{PROGRAM}\n```"}),
        (
            "code",
            {
                "prompt": "def double(x):\n",
                "data": {"test": "def check(f): assert f(2) == 4", "canonical_solution": "    return 2 * x\n"},
            },
        ),
        *(
            pytest.param("symbolic", {"reference": reference}, marks=pytest.mark.slow)
            for reference in (r"3\sqrt{13}", "[2, 5]", r"$x^2$", r"\text{the empty set}", r"\sin x + \cos x + 1")
        ),
    ],
)
async def test_the_reference_reply_earns_the_full_reward(make_config, reward, fields):
    task = rs.Task(**fields)
    (part,) = Graders(make_config(reward=reward)).of(task).parts
    experience = rs.Experience(response_ids=[], logprobs=[], response=part.reference_reply(task))
    assert await part.score(experience, task) == 1


@pytest.mark.parametrize("reward", ["format", "length", "code"])
def test_there_is_no_reference_reply_where_a_reference_is_no_solution(make_config, reward):
    task = rs.Task(reference="4", data={"tests": "assert double(2) == 4"})
    assert Graders(make_config(reward=reward)).of(task).parts[0].reference_reply(task) is None


def untagged_thoughts(task, ctx):
    """Return an answer after a thought, and one in a thought that never ends. Neither text has tags."""
    answer, tokens = task.data["answer"], {"prompt_ids": [1], "response_ids": [1], "logprobs": [0]}
    return [
        rs.Experience(**tokens, response=f"5 or {answer}", reasoning="5", parsed_content=answer),
        rs.Experience(**tokens, response=answer, reasoning=answer, parsed_content=""),
    ]


@pytest.mark.parametrize(
    ("reward", "answer"),
    [
        ("math", "4"),
        ({"use": "exact", "where": "pipeline"}, "4"),
        ("format", "4"),
        ("judge", "4"),
        ("code", PROGRAM),
    ],
)
async def test_a_built_in_reads_the_content_wherever_it_runs(rig, tmp_path, reward, answer):
    (tmp_path / "flow.py").write_text(f"import rollstream as rs\n{inspect.getsource(untagged_thoughts)}")
    judge = {"kind": "sim", "args": {"replies": ["Score: 10"]}}
    started = await rig(reward=reward, workflow=f"{tmp_path}/flow.py:untagged_thoughts", models={"judge": judge})
    if started.config.needs_scorers:
        await started.start_service("scorer", run_scorer)
    await started.roll([rs.Task(prompt="?", reference="4", data={"answer": answer, "tests": "assert double(2) == 4"})])

    (group,) = await started.delivered()
    assert [experience.reward for experience in group.experiences] == [1, 0]
