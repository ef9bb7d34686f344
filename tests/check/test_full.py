"""`check` catches each planted fault, with its row, an example and a remedy, and finds nothing in what is sound."""

import json
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from rollstream.check.full import check
from rollstream.config import load_config
from tests.support.command import SHARED

ROOT = Path(__file__).resolve().parents[2]
SHIPPED = [
    *ROOT.glob("examples/*/run.yaml"),
    ROOT / "docker/example/run.yaml",
    ROOT / "src/rollstream/cli/starter/run.yaml",
]
OWN_WORKFLOW = {"workflow": "flow.py:solve", "files": {"flow.py": "async def solve(task, ctx): ..."}}
TOOLS = {"workflow": "tools", "tools": ["kit.py:add"], "files": {"kit.py": "def add(a: int, b: int):\n    'Add.'"}}
LAST_NUMBER = "(re.findall(r'\\d+', response) or [''])[-1]"


def every_row(columns):
    return {i: columns(i) for i in range(12)}


def programs(*rows):
    """Return the settings of a project whose tasks are programs to write."""
    text = "".join(json.dumps({"prompt": f"Write f{i}."} | row) + "\n" for i, row in enumerate(rows))
    return {"files": {"code.jsonl": text}, "tasks": "code.jsonl", "reward": "code"}


def own(source):
    """Return the settings of a project whose reward is `grade` in this source."""
    return {"files": {"own.py": source}, "reward": "own.py:grade"}


WORKED = every_row(lambda i: {"answer": f"She has {i}, and then she gets as many again from him.\n#### {2 * i}"})


def problems(findings):
    return [finding for finding in findings if finding.is_problem]


FAULTS = {
    "a bad row": ("error read", None, "line 1", {"files": {"sums.jsonl": '{"question": "cut\n'}}),
    "a skipped row": (
        "warning skipped_rows", None, "1 bad row",
        {"rows": {3: {"question": None}}, "tasks": {"path": "sums.jsonl", "skip_bad_rows": True}},
    ),
    "a repeated row": (
        "warning duplicates", 7, "is also row 2", {"rows": {7: {"question": "What is  2 + 2?", "answer": "4"}}},
    ),
    "one prompt with two answers": (
        "warning conflicting_references", 7, "{unit}", {"rows": {7: {"question": "What is 2 + 2?", "unit": "legs"}}},
    ),
    "a blank prompt": (
        "warning empty_prompts", 5, "1 of 12", {"rows": {5: {"question": [{"role": "user", "content": ""}]}}},
    ),
    "an eval prompt that is trained on": (
        "error eval_leak", 1, "row 3 of task set 'sums'",
        {
            "files": {"test.csv": "question,answer\nWhat is 1 + 2?,3\nWhat is 3 + 3?,6\n"},
            "eval": {"tasks": {"path": "test.csv", "system": "Be brief."}},
        },
    ),
    "an eval prompt that is trained on under a template": (
        "warning eval_leak", 1, "row 3 of task set 'sums'",
        {
            "files": {"test.csv": "question,answer\nWhat is 1 + 2?,3\nWhat is 3 + 3?,6\n"},
            "tasks": {"path": "sums.jsonl", "template": "Solve this. {prompt} Box the answer."},
            "eval": {"tasks": "test.csv"},
        },
    ),
    "a misspelt argument of the workflow": (
        "error workflow_args", 0, "'max_turn'",
        TOOLS | {"tasks": {"path": "sums.jsonl", "workflow_args": {"max_turn": 2}}},
    ),
    "a row's tool that has no function": (
        "error workflow_args", 3, "no 'sub'", TOOLS | {"rows": {3: {"tools": [{"name": "sub", "description": "-"}]}}},
    ),
    "tools that no workflow runs": ("warning unused_tools", None, "workflow: tools", TOOLS | {"workflow": "chat"}),
    "exact against worked solutions": ("error reference_unpaid", 0, "a copy", {"rows": WORKED, "reward": "exact"}),
    "a reward that compares with the whole solution": (
        "error reference_unpaid", 0, "a copy", {"rows": WORKED, "reward_code": "return response == task.reference"},
    ),
    "a reward whose tests never run": (
        "error pays_for_empty", 0, "3 of 3",
        programs(*({"test": "def check(): assert 0", "canonical_solution": f"f = {i}"} for i in range(3)))
        | {"reward_code": "exec(task.data['test']); return 1", "reward": "own.py:grade"},
    ),
    "a reward that prefers no reply to the task's own program": (
        "warning pays_for_empty", 0, "''",
        programs(*({"test": "", "canonical_solution": f"f = {i}"} for i in range(3)))
        | {"reward_code": "return task.data['test'] == response", "reward": "own.py:grade"},
    ),
    "a reward that pays for nothing, on tasks without references": (
        "warning pays_for_empty", 0, "''",
        {
            "rows": every_row(lambda i: {"answer": None, "banned": ","}),
            "reward_code": "return task.data['banned'] not in response",
        },
    ),
    "a reference that a reward of your own lacks": (
        "warning missing_references", 6, "1 of 12",
        {"rows": {6: {"answer": None}}, "reward_code": f"return {LAST_NUMBER} == task.reference"},
    ),
    "a reward that takes the experience and raises": (
        "warning reward_fails", 0, "KeyError: 'anser' (own.py, line 2)",
        own("def grade(response, task, experience):\n    return experience.content == task.data['anser']"),
    ),
    "a reward that takes the experience and cannot be earned": (
        "warning reference_unpaid", 0, "earns 0",
        own("def grade(response, task, experience):\n    return experience.content == int(task.reference)"),
    ),
    "a reward that sets a signal in a thread": (
        "error reward_fails", 0, "`where: scorer`", {"reward_code": "import signal; signal.signal(14, print)"},
    ),
    "references that are tests, for a reward that picks its grader by a column": (
        "warning reference_unpaid", 4, "1 of 12",
        {
            "rows": every_row(lambda i: {"data_source": "sums"}) | {4: {"data_source": "code", "answer": "assert f()"}},
            "reward_code": f"return task.data['data_source'] == 'sums' and {LAST_NUMBER} == task.reference",
        },
    ),
    "half a question": ("warning unused_columns", 4, "{table}", {"rows": {4: {"table": "x | y"}}}),
    "an answer that is no option": (
        "warning reference_not_an_option", 5, "1 of 12",
        {
            "rows": {4: {"choices": ["8", "9"], "answer": "A"}, 5: {"choices": ["9", "10"], "answer": "C"}},
            "reward": "exact",
        },
    ),
    "the answer in the template": (
        "warning reference_in_prompt", 0, "{answer}",
        {"tasks": {"path": "sums.jsonl", "template": "{prompt} End with {answer}"}},
    ),
    "one sample to a group": ("warning no_advantage", None, "each advantage is just its reward", {"training": {}}),
    "greedy groups": (
        "warning no_advantage", None, "temperature",
        {"training": {}, "tasks": {"path": "sums.jsonl", "n": 4}, "sampling": {"temperature": 0}},
    ),
    "a prompt past the limit": (
        "error prompt_too_long", 9, "may have 400",
        {"rows": {9: {"question": "long " * 100}}, "engine": {"kind": "sim", "max_length": 400}},
    ),
    "a prompt near the limit": (
        "warning little_room", 9, "`max_tokens` is 256",
        {"rows": {9: {"question": "long " * 50}}, "engine": {"kind": "sim", "max_length": 400}},
    ),
    "answers past max_tokens": (
        "warning answer_too_long", ..., "`max_tokens` is 2",
        {"rows": every_row(lambda i: {"answer": str(1000 + i)}), "sampling": {"max_tokens": 2}},
    ),
    "a prompt that is already in the template": (
        "warning special_tokens", 2, "raw", {"rows": {2: {"question": "\x02user\nWhat is 2 + 2?\x03"}}},
    ),
    "a variable that the template never reads": (
        "error template", None, "thinkng", {"engine": {"kind": "sim", "chat_template_kwargs": {"thinkng": False}}},
    ),
    "a row's variable that the template never reads": (
        "error template", 6, "thinkng", {"rows": {6: {"chat_template_kwargs": {"thinkng": False}}}},
    ),
    "a workflow that does not load": ("error setup", None, "no such file", {"workflow": "gone.py:solve"}),
    "a bad argument": ("error setup", None, "tolerance", {"reward": {"use": "math", "args": {"tolerance": "tiny"}}}),
    "no reward to score an eval": (
        "warning no_reward", None, "Set `reward`", {"reward": None, "tasks": None, "eval": {"tasks": "sums.jsonl"}},
    ),
    "expressions under math": (
        "error refused_tasks", 3, "2 of 12", {"rows": {3: {"answer": "3\\sqrt{13}"}, 8: {"answer": "x^2"}}},
    ),
    "a missing reference": ("error refused_tasks", 6, "no reference", {"rows": {6: {"answer": None}}}),
    "a tolerance that takes any number": (
        "error pays_for_wrong", 0, "earns 1", {"reward": {"use": "math", "args": {"tolerance": 100}}},
    ),
    "a weight of the wrong sign": ("error reference_unpaid", 0, "earns -1", {"reward": {"use": "math", "weight": -1}}),
    "tests that any program passes": (
        "error reward_fails", 0, "checks nothing", programs({"tests": "assert abs(-1) == 1"}),
    ),
    "a solution that fails its tests": (
        "error reference_unpaid", 0, "return 1",
        programs({"tests": "assert f0() == 0", "answer": "def f0(): return 1"}),
    ),
    "a reward that pays for anything": ("error pays_for_empty", 0, "12 of 12", {"reward_code": "return 1.0"}),
    "a reward that finds nothing in everything": (
        "error pays_for_empty", 0, "''", {"reward_code": "return float(response.strip() in [task.reference, ''])"},
    ),
    "a reward that pays for any number": (
        "error pays_for_wrong", 0, "12 of 12",
        {"reward_code": f"return float({LAST_NUMBER}.isdigit() == task.reference.isdigit())"},
    ),
    "a reward that cannot read some references": (
        "error reference_unpaid", 4, "1 of 12",
        {"reward_code": f"return float({LAST_NUMBER} == task.reference)", "rows": {4: {"answer": "1,000"}}},
    ),
    "a reward that compares a number with text": (
        "warning reference_unpaid", 0, "earns 0",
        {"reward_code": f"return float(int({LAST_NUMBER} or 0) == task.reference)"},
    ),
    "a reward that searches the reply": (
        "warning pays_for_guesses", 0, " or 100 or ",
        {"reward_code": "return float(task.reference in response)", "rows": every_row(lambda i: {"answer": 100 + i})},
    ),
    "a reward that raises": (
        "error reward_fails", 0, "ValueError", {"reward_code": "return float(response) == float(task.reference)"},
    ),
    "a reward that returns NaN": ("error reward_fails", 0, "nan", {"reward_code": "return float('nan')"}),
    "a reward that hangs": (
        "error reward_fails", ..., "timed out",
        {"reward_code": "while True: pass", "reward": {"use": "own.py:grade", "timeout": 0.05}},
    ),
    "a reward that ends its scorer's process": (
        "error reward_fails", 0, "status 7",
        {"reward_code": "os._exit(7)", "reward": {"use": "own.py:grade", "where": "scorer"}},
    ),
}  # fmt: skip


@pytest.mark.parametrize(("expected", "row", "said", "changes"), FAULTS.values(), ids=FAULTS)
async def test_a_planted_fault_is_the_one_finding(findings_on, expected, row, said, changes):
    (found,) = problems(await findings_on(**changes))
    assert f"{found.status} {found.kind}" == expected
    assert said in f"{found.message} {found.example} {found.remedy}"
    if row is not None:
        assert found.example and found.remedy and row in (found.row, ...)


SOUND = {
    "math": ("ok", {}),
    "answers that are equal but look different": (
        "ok", {"rows": every_row(lambda i: {"answer": ["0.5", "1/2", "\\frac{1}{2}", "7"][i % 4]})},
    ),
    "yes or no": ("ok", {"rows": every_row(lambda i: {"answer": ["yes", "no"][i % 2]}), "reward": "exact"}),
    "a column that the template shows": (
        "ok",
        {"rows": every_row(lambda i: {"table": i}), "tasks": {"path": "sums.jsonl", "template": "{table} {prompt}"}},
    ),
    "the last number": ("ok", {"reward_code": f"return float({LAST_NUMBER} == task.reference)"}),
    "the same on a scorer": (
        "ok",
        {
            "reward_code": f"return float({LAST_NUMBER} == task.reference)",
            "reward": {"use": "own.py:grade", "where": "scorer"},
            "tasks": {"path": "sums.jsonl", "limit": 3},
        },
    ),
    "a worked solution": (
        "ok",
        {
            "rows": every_row(lambda i: {"answer": f"{i} and {i} more.\n#### {2 * i}"}),
            "reward_code": "return float(response.endswith('#### ' + task.reference.split()[-1]))",
        },
    ),
    "a box, with a bonus for its form": (
        "ok", {"reward_code": "return 0.1 * ('boxed' in response) + 2 * ('boxed{%s}' % task.reference in response)"},
    ),
    "a tag that the prompt asks for": (
        "ok",
        {
            "reward_code": "return 1 if response == f'<sum>{task.reference}</sum>' else -1",
            "tasks": {"path": "sums.jsonl", "system": "Reply as <sum>...</sum>."},
        },
    ),
    "a distance": ("ok", {"reward_code": f"return -abs(int({LAST_NUMBER} or 999) - int(task.reference))"}),
    "brevity": ("not_checked", {"reward_code": "return 1 / (1 + len(response))"}),
    "a penalty": ("not_checked", {"reward_code": "return -float('sorry' in response)"}),
    "a puzzle with many solutions": (
        "not_checked",
        {
            "rows": every_row(lambda i: {"terms": i}),
            "reward_code": "return float(response == '{0}+{0}={1}'.format(task.data['terms'], task.reference))",
        },
    ),
    "no references": ("not_checked", {"rows": every_row(lambda i: {"answer": None}), "reward_code": "return 0"}),
    "noise": ("not_checked", {"rows": WORKED, "reward_code": "import random; return random.random()"}),
    "math against worked solutions": ("ok", {"rows": WORKED}),
    "the share of a solution's words": (
        "ok", {"rows": WORKED, "reward_code": "return len(set(response.split()) & set(task.reference.split()))"},
    ),
    "a judge": ("not_checked", {"reward": "judge", "models": {"judge": {"kind": "sim"}}}),
    "a form": ("not_checked", {"reward": "format"}),
    "a workflow that gives the reward": ("not_checked", OWN_WORKFLOW | {"reward": None}),
    "a workflow that fills in the task": ("not_checked", OWN_WORKFLOW | {"reward_code": "return task.data['state']"}),
    "one prompt for many seeds": (
        "ok", OWN_WORKFLOW | {"rows": every_row(lambda i: {"question": "Play.", "context": i})},
    ),
}  # fmt: skip


@pytest.mark.parametrize(("status", "changes"), SOUND.values(), ids=SOUND)
async def test_what_is_sound_has_no_finding_and_says_whether_its_reward_was_checked(findings_on, status, changes):
    findings = await findings_on(**changes)
    assert problems(findings) == []
    assert [finding.status for finding in findings if finding.kind == "reward"] == [status]


async def test_each_part_of_each_reward_is_reported_by_name_and_on_its_own_tasks(findings_on):
    rewards = {"sums": ["math", "length"], "words": "exact", "unused": "exact"}
    words = {i: {"reward": "words", "answer": word} for i, word in enumerate(["zero", "two", "four"])}
    found = {
        f.subject: (f.status, f.message) for f in await findings_on(reward=rewards, rows=words) if f.kind == "reward"
    }
    assert {subject: status for subject, (status, _) in found.items()} == {
        "reward 'math' of 'sums'": "ok",
        "reward 'length' of 'sums'": "not_checked",
        "reward 'exact' of 'words'": "ok",
        "reward 'exact' of 'unused'": "not_checked",
    }
    assert "on 3 tasks" in found["reward 'exact' of 'words'"][1]


async def test_a_call_that_outlasts_the_check_but_not_its_own_timeout_is_a_warning(findings_on, monkeypatch):
    monkeypatch.setattr("rollstream.check.rewards.scoring.MAX_CALL_SECONDS", 0.05)
    found = await findings_on(reward_code="while True: pass", reward={"use": "own.py:grade", "where": "scorer"})
    assert [(finding.status, finding.kind) for finding in problems(found)] == [("warning", "reward_slow")]


async def test_a_reward_too_slow_to_finish_one_task_is_not_checked(findings_on, monkeypatch):
    monkeypatch.setattr("rollstream.check.full.REWARD_SECONDS", 0.01)
    found = await findings_on(reward_code="import time; time.sleep(0.03); return 1")
    assert [(f.status, "too slow" in f.message) for f in found if f.subject == "reward 'grade'"] == [
        ("not_checked", True)
    ]


async def test_an_eval_that_asks_something_else_of_the_same_words_is_no_leak(findings_on):
    files = {"a.csv": "question,answer\nHalve 4,2\nHalve 6,3", "b.csv": "question,answer\nSquare 4,16\nSquare 6,36"}
    assert problems(await findings_on(files=files, tasks="a.csv", eval={"tasks": "b.csv"})) == []


async def test_an_async_reward_that_blocks_does_not_hold_up_the_check(findings_on, monkeypatch):
    monkeypatch.setattr("rollstream.check.rewards.scoring.MAX_CALL_SECONDS", 0.01)
    release = threading.Event()
    monkeypatch.setattr(threading, "release", release, raising=False)
    found = await findings_on(**own("import threading\nasync def grade(response, task): threading.release.wait(60)"))
    release.set()
    assert [(finding.kind, "blocks" in finding.example) for finding in problems(found)] == [("reward_slow", True)]


async def test_a_slow_reward_is_tried_in_the_first_form_that_it_pays_for(findings_on, monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "now", now, raising=False)
    for module in ("rewards.parts", "rewards.scoring", "rewards.trials", "task_sets"):
        monkeypatch.setattr(f"rollstream.check.{module}.time", SimpleNamespace(monotonic=lambda: now[0]))
    found = await findings_on(reward_code="import time; time.now[0] += 1; return response == '#### ' + task.reference")
    assert [finding.status for finding in found if finding.subject == "reward 'grade'"] == ["ok"]


async def test_a_sample_says_so_and_still_has_the_longest_prompt(findings_on, monkeypatch):
    monkeypatch.setattr("rollstream.producers.submit._CHECKED_ROWS", 10)
    monkeypatch.setattr("rollstream.check.prompts._LONGEST", 1)
    monkeypatch.setattr("rollstream.check.prompts._MAX_MEASURED", 0)
    found = await findings_on(rows={9: {"question": "long " * 100}}, engine={"kind": "sim", "max_length": 400})
    assert [(finding.row, finding.message[:20]) for finding in problems(found)] == [(9, "1 of 2 sampled tasks")]
    assert any(finding.message.startswith("read the first 10 tasks") for finding in found)


@pytest.mark.parametrize(
    "engine", [pytest.param(["engine={kind: sim}"], id="sim"), pytest.param([], marks=pytest.mark.model)]
)
async def test_nothing_is_found_in_any_shipped_config(engine):
    assert len(SHIPPED) > 5
    for path in SHIPPED:
        # A teacher must have the policy's tokenizer.
        models = [f"models.{name}={{kind: sim}}" for name in load_config(path).models if engine]
        assert problems(await check(load_config(path, engine + models))) == [], path


@pytest.mark.model
@pytest.mark.skipif(not (SHARED / "data" / "gsm8k").is_dir(), reason="needs GSM8K beside the checkout")
async def test_nothing_is_found_in_gsm8k(findings_on):
    train, test = (str(SHARED / "data" / "gsm8k" / f"{name}.jsonl") for name in ("train", "test"))
    found = await findings_on(
        tasks=train, eval={"tasks": test}, engine={"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    )
    assert {finding.status for finding in found} == {"ok"}


@pytest.mark.skipif(not (SHARED / "data" / "math500").is_dir(), reason="needs MATH-500 beside the checkout")
async def test_the_expressions_of_math_500_are_counted(findings_on):
    found = await findings_on(tasks=str(SHARED / "data" / "math500" / "test.json"))
    (refused,) = (finding for finding in found if finding.status == "error")
    assert (refused.kind, refused.count) == ("refused_tasks", 99) and "`symbolic`" in refused.example


@pytest.mark.skipif(not (SHARED / "data" / "humaneval").is_dir(), reason="needs HumanEval beside the checkout")
async def test_human_eval_is_sound_under_code(findings_on):
    tasks = {"path": str(SHARED / "data" / "humaneval" / "HumanEval.jsonl.gz"), "limit": 4}
    found = await findings_on(tasks=tasks, reward="code", sampling={"max_tokens": 1024})
    assert {finding.status for finding in found} == {"ok"}
    assert any("the reference earns 1" in finding.message for finding in found)
