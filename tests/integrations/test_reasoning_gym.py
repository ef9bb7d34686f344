"""reasoning-gym's real datasets, as task sources and as rewards."""

import json
from decimal import Decimal
from fractions import Fraction

import numpy as np
import psutil
import pytest

import rollstream as rs
from rollstream.check.full import check
from rollstream.config import load_config
from rollstream.episodes.grader import Graders
from rollstream.errors import InputError, PermanentError
from rollstream.integrations.reasoning_gym import generator, source
from rollstream.integrations.reasoning_gym.entries import decode_entry, encode_entry
from rollstream.producers import submit
from rollstream.producers.sources.reader import TaskReader
from rollstream.producers.sources.record import SourceRow
from rollstream.wire import decode_task, encode_task
from tests.support.command import read_jsonl, rollstream
from tests.support.scripted import script
from tests.support.toy import EXAMPLES
from tests.support.training import Trainer, forked

pytestmark = pytest.mark.slow

SUMS = "reasoning_gym:chain_sum"
ONE_DIGIT = {"max_terms": 2, "max_digits": 1}
"""Arguments under which `chain_sum` has only 200 questions."""
INLINE = {"use": "reasoning_gym", "where": "inline"}


@pytest.fixture
def in_process(monkeypatch):
    """Generate in this process, since each new one takes seconds to import reasoning-gym."""

    def records(settings):
        for number, row in enumerate(generator.rows(settings), 1):
            yield SourceRow(number, json.loads(json.dumps(row)))

    monkeypatch.setattr(source, "records", records)


def read(name, **options):
    """Return a dataset's tasks as a scorer gets them."""
    return [decode_task(encode_task(task)) for task in rs.read_tasks(f"reasoning_gym:{name}", **options)]


def questions(tasks):
    return [task.messages[-1]["content"] for task in tasks]


def score(response, task, *experience, **args):
    from rollstream.integrations.reasoning_gym.reward import reasoning_gym

    return reasoning_gym(response, task, *experience, **args)


def test_an_entry_keeps_its_types():
    entry = {
        "values": [(1, (2.5, None)), {3}, Fraction(1, 3), Decimal("0.10"), 1j, 10**40, float("inf"), True],
        "keys": {1: "a", (0, 1): {"tuple": [1]}},
        "numpy": [np.int64(3), np.eye(2, dtype=np.float32)],
    }
    assert repr(decode_entry(encode_entry(entry))) == repr(entry)
    with pytest.raises(TypeError, match=r"builtins\.range"):
        encode_entry({"values": range(3)})


def test_the_tasks_are_the_same_under_any_hash_seed_and_no_process_is_left(monkeypatch):
    before, found = psutil.Process().children(), []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        found.append(read("ransom_note", limit=20))
    assert questions(found[0]) == questions(found[1]) and len(found[0]) == 20
    assert set(psutil.Process().children()) <= set(before)


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    (tmp_path / "reasoning_gym.py").write_text("raise ModuleNotFoundError(\"No module named 'reasoning_gym'\")")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(InputError, match=r"reasoning_gym:gcd: .*pip install 'rollstream\[reasoning-gym\]'"):
        read("gcd")


def test_a_generator_that_dies_is_not_the_end_of_the_set(monkeypatch, tmp_path):
    (tmp_path / "reasoning_gym.py").write_text("import os, signal\nos.kill(os.getpid(), signal.SIGKILL)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(InputError, match="ended with status -9"):
        read("gcd")


@pytest.mark.usefixtures("in_process")
class TestInProcess:
    def test_the_tasks_and_the_system_prompt_are_reasoning_gyms_own(self):
        tasks = read("gcd", split="all", args={"seed": 42})
        from reasoning_gym import create_dataset
        from reasoning_gym.utils import SYSTEM_PROMPTS

        direct = create_dataset("gcd", seed=42)
        assert len(tasks) == 500 and tasks[0].messages[0] == {"role": "system", "content": SYSTEM_PROMPTS["default"]}
        assert [(task.id, task.messages[1]["content"], task.reference) for task in tasks[:50]] == [
            (str(42 + index), direct[index]["question"], direct[index]["answer"]) for index in range(50)
        ]
        assert read("gcd", limit=1, system="Be brief.")[0].messages[0]["content"] == "Be brief."
        assert len(read("gcd", limit=1, system="")[0].messages) == 1

    @pytest.mark.parametrize("name", ["acre", "list_functions"])
    def test_a_higher_limit_only_adds_tasks(self, name):
        # The first dataset's entries depend on its size, and the second's on the global `random`.
        assert questions(read(name, limit=60)) == questions(read(name, limit=90))[:60]

    def test_no_task_holds_the_date_on_which_it_was_generated(self):
        tasks = read("time_intervals", limit=5, args={"task_types": ["time"]})
        assert all("start_time" not in task.data["reasoning_gym"]["entry"] for task in tasks)
        assert all(score(task.reference, task, tag=None) == 1 for task in tasks)

    def test_an_eval_shares_no_question_with_training_even_among_200(self, make_config):
        sets = [{"path": SUMS, "args": ONE_DIGIT | {"seed": seed}} for seed in (0, 1)]
        config = make_config(tasks=sets[0], eval={"tasks": sets[1]})
        train, test = (questions(rs.read_tasks(one)) for one in config.sources)
        assert len(train) + len(test) == len({*train, *test}) > 190 and 25 < len(test) < 55

    async def test_check_finds_shared_questions(self, make_config):
        async def problems(**evaluated):
            tasks = {"path": SUMS, "limit": 20}
            config = make_config(tasks=tasks, eval={"tasks": tasks | evaluated}, reward=INLINE)
            return {finding.kind for finding in await check(config) if finding.is_problem}

        assert await problems() == set()
        assert await problems(split="all") == {"eval_leak"}

    def test_a_slow_source_is_checked_only_for_a_while(self, make_config, monkeypatch):
        monkeypatch.setattr(submit, "_GENERATING_SECONDS", 0)
        payloads = submit.check_start(reader := TaskReader(make_config(tasks=SUMS).tasks[0]))
        assert reader.count == 16 and len(list(payloads)) == 500

    @pytest.mark.parametrize(
        ("name", "options", "message"),
        [
            ("chain_sums", {}, "did you mean 'chain_sum'"),
            ("composite", {}, "as task sets"),
            ("game_of_life_halting", {}, "full reward to any answer"),
            ("chain_sum", {"args": {"max_digit": 2}}, "did you mean 'max_digits'"),
            ("chain_sum", {"args": {"max_digits": "few"}}, "args.max_digits: .*integer"),
            ("chain_sum", {"args": {"min_digits": 9}}, "max_digits must be >= min_digits"),
            ("chain_sum", {"args": {"size": 9}}, "`limit`"),
            ("chain_sum", {"args": {"seed": None}}, "args.seed"),
            ("chain_sum", {"split": "dev"}, "train, test or all"),
            ("chain_sum", {"subset": "easy"}, "no `subset`"),
            ("word_sorting", {"args": {"transformation": "upper"}}, "'uppercase'"),
        ],
    )
    def test_a_bad_name_or_argument_is_refused(self, name, options, message):
        with pytest.raises(InputError, match=message):
            read(name, **options)

    def test_a_file_takes_neither_args_nor_the_reward(self, make_config):
        with pytest.raises(InputError, match="`args` configures"):
            make_config(tasks={"path": "t.jsonl", "args": {"seed": 1}})
        with pytest.raises(PermanentError, match="reasoning_gym:NAME"):
            Graders(make_config(reward="reasoning_gym")).of(rs.Task(prompt="?", reference="1"))

    def test_the_answer_is_the_last_one_in_tags_outside_thoughts(self):
        (task,) = read("chain_sum", limit=1)
        right = f"<answer> {task.reference} </answer>"
        assert score(f"<answer>x</answer> No: {right}", task) == score(task.reference, task, tag=None) == 1
        assert score(f"{right} <answer>x</answer>", task) == score(task.reference, task) == 0
        assert score(f"<think>{right}</think> Done.", task) == 0

    def test_the_scorer_has_the_tasks_own_arguments(self):
        # This scorer refuses a number above `max_value`, which is 10 by default.
        (task,) = read("puzzle24", limit=1, split="all", args={"max_value": 6})
        assert score(task.reference, task, tag=None) == 1 and score("8 * 3 * 1 * 1", task, tag=None) < 1
        task.data["reasoning_gym"]["args"] = "{}"
        assert score("8 * 3 * 1 * 1", task, tag=None) == 1

    def test_an_answer_that_the_scorer_cannot_parse_earns_0_but_a_broken_task_fails(self):
        (task,) = read("prime_factorization", limit=1)
        experience = rs.Experience(prompt_ids=[1], response_ids=[2], logprobs=[0], response="<answer>two</answer>")
        assert score(experience.response, task, experience) == 0 and experience.metrics == {"unparsed": 1}
        task.data["reasoning_gym"]["entry"] = encode_entry({"answer": "broken"})
        with pytest.raises(ValueError, match="broken"):
            score(experience.response, task)

    def test_json_of_the_wrong_shape_earns_0_also_where_the_task_has_no_answer(self):
        (task,) = read("boxnet", limit=1)
        assert task.reference is None and [score(one, task, tag=None) for one in ("1", "[1, 2]")] == [0, 0]

    async def test_a_mix_is_scored_evaluated_resumed_and_forked(self, rig, make_config, monkeypatch):
        sets = [{"path": f"reasoning_gym:{name}", "limit": 4, "batch_size": 2} for name in ("gcd", "lcm")]
        settings = {
            "tasks": sets,
            "eval": {"tasks": sets[0], "at_end": False},
            "reward": INLINE,
            "sampling": {"max_tokens": 40},
            "training": {"groups_per_step": 2},
        }
        known = [task for one in make_config(**settings).sources for task in rs.read_tasks(one)]
        answers = {task.messages[-1]["content"]: task.reference for task in known if task.taskset == "gcd"}
        script(monkeypatch, lambda text: next((f"<answer>{a}</answer>" for q, a in answers.items() if q in text), "?"))
        parent = await rig(**settings)
        trainer = Trainer(parent.run)
        steps = await trainer.train(2)
        await parent.kill_service("feeder")
        await parent.start_service("feeder", parent._feed)
        steps += await trainer.train()
        rewards = {group.task_id: group.experiences[0].reward for step in steps for group in step.groups}
        assert rewards == {f"{task.taskset}/{task.id}": task.taskset == "gcd" for task in known[:8]}
        assert [one.scores["mean@1"].mean for one in await parent.run.evaluations()] == [1]

        child = await forked(rig, make_config, parent, 2, **settings)
        later = await (await Trainer(child.run).restore(trainer.states[2])).train()
        assert {g.task_id for step in later for g in step.groups} == {g.task_id for s in steps[2:] for g in s.groups}


@pytest.mark.system
def test_the_example_runs_on_scorers_and_refuses_to_resume_with_other_arguments(ray_address, tmp_path):
    path = EXAMPLES.parent / "reasoning_gym" / "run.yaml"
    (first,) = rs.read_tasks(load_config(path).tasks[0].model_copy(update={"limit": 1}))
    words = [path, f"dir={tmp_path / 'run'}", f"ray={ray_address}", "training=null", "steps=null", "eval=null"]
    words += ["tasks.limit=3", "tasks.n=1", "scorers.count=1", "engine.kind=sim"]
    words += [f"engine.args.replies=['{first.reference}']"]
    rollstream("run", *words)
    rollstream("export", path, tmp_path / "out.jsonl", *words[1:])
    rewards = {row["task_id"]: row["reward"] for row in read_jsonl(tmp_path / "out.jsonl")}
    assert rewards.pop(first.id) == 1 and list(rewards.values()) == [0, 0]
    refused = rollstream("run", *words, "tasks.args.max_digits=3", expect=2)
    assert "tasks.args was" in refused.stderr
