"""The `code` reward, on real child processes."""

import csv
import json
import os

import psutil
import pytest

import rollstream as rs
from rollstream.errors import PermanentError
from tests.support.waiting import until

TESTS = ["assert double(2) == 4", "assert double(3) == 6"]


def score(program, tests=TESTS, **args):
    experience = rs.Experience(response_ids=[], logprobs=[])
    response = f"First:\n```python\nwrong\n```\nThen:\n```python\n{program}\n```\nIt prints:\n```text\n4\n```"
    return rs.rewards.code(response, rs.Task(data={"tests": tests}), experience, **args), experience.metrics


def test_a_right_program_passes_without_running_its_main_part():
    program = "def double(x): return 2 * x\nif __name__ == '__main__': input()"
    assert score(program) == (1, {"unparsed": 0, "timed_out": 0})


def test_a_program_that_is_partly_right():
    assert [score("def double(x): return x * x", partial=partial)[0] for partial in (False, True)] == [0, 0.5]


@pytest.mark.parametrize(
    "program",
    [
        "def double(:",
        "import sys; sys.exit(0)",
        "import os\ndef double(x): os._exit(0)",
        "hog = bytearray(1 << 30)\ndef double(x): return 2 * x",
        "while True: print('x' * 1000000)",
    ],
)
def test_a_program_that_does_not_reach_the_end_of_its_test_fails(program):
    assert score(program, megabytes=200, seconds=60) == (0, {"unparsed": 0, "timed_out": 0})


def test_an_endless_loop_fails():
    assert score("while True: pass", seconds=0.1) == (0, {"unparsed": 0, "timed_out": 1})


def test_input_and_output():
    tests = [{"input": "2\n", "output": "4"}, {"input": "3\n", "output": "6\n"}]
    assert [score(f"print(int(input()) {how} 2)", tests, partial=True)[0] for how in "*+"] == [1, 0.5]


def test_a_program_gets_no_variables_and_leaves_no_folder_or_process(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "1")
    program = f"""import os, subprocess
child = subprocess.Popen(["sleep", "60"])
open({str(tmp_path / "seen")!r}, "w").write(f"{{child.pid}} {{os.getcwd()}}")"""
    assert score(program, "assert 'PRIVATE' not in os.environ")[0] == 1
    pid, folder = (tmp_path / "seen").read_text().split()
    assert not os.path.exists(folder)

    def ended():
        try:
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(ended, 30)


@pytest.mark.parametrize("tests", [None, [], [""], ["assert ("], [{"input": "1"}]])
def test_broken_tests_are_an_error_and_not_a_zero(tests):
    with pytest.raises(PermanentError, match="test"):
        score("pass", tests)


@pytest.mark.parametrize(
    "response",
    [
        "```python\ndouble = lambda x: 2 * x\n```\nFor 2 it gives:\n```\n4\n```",
        "1. Write it:\n   ```python\n   def double(x):\n       return 2 * x\n   ```",
        "<think>Easy.</think>```python\ndouble = lambda x: 2 * x\n```\nThat is all.",
        "Call it ```double``` here:\n```\ndouble = lambda x: 2 * x\n```",
    ],
)
def test_the_program_is_found_however_it_is_fenced(response):
    assert rs.rewards.code(response, rs.Task(data={"tests": TESTS[:1]})) == 1


RIGHT, WRONG = "def double(x):\n    return 2 * x", "def double(x):\n    return x + 2"
UNITTEST = """import unittest
class Doubles(unittest.TestCase):
    def setUp(self): self.three = 3
    def test_three(self): self.assertEqual(double(self.three), 6)
    @unittest.skip("later")
    def test_skipped(self): self.fail()
if __name__ == "__main__":
    unittest.main()"""
PYTEST = """import pytest
from solution import double
@pytest.fixture
def factor(): return 2
@pytest.mark.parametrize("x", [2, 3])
def test_double(x, factor): assert double(x) == pytest.approx(factor * x)"""
SHAPES = {
    "check": {"test": "def check(candidate):\n    assert candidate(3) == 6", "entry_point": "double"},
    "check, called": {"test": "def check(f):\n    assert f(3) == 6\ncheck(double)"},
    "functions": {"tests": "def test_two(): assert double(2) == 4\nasync def test_three(): assert double(3) == 6"},
    "class": {"test_code": "class TestDouble:\n    def test_three(self): assert double(3) == 6"},
    "pytest": {"test": PYTEST},
    "unittest": {"unit_tests": UNITTEST},
    "inherited": {
        "test": "from unittest import TestCase, main\nclass Two(TestCase):\n    x = 2\n"
        "    def test(self): assert double(self.x) == 2 * self.x\nclass Three(Two):\n    x = 3\nmain()"
    },
    "main guard": {"test": "if __name__ == '__main__':\n    assert double(3) == 6"},
    "raise": {"test": "if double(3) != 6:\n    raise SystemExit(1)"},
    "test_list": {"test_list": ["assert double(three) == 6"], "test_setup_code": "three = 3"},
    "JSON text": {"tests": '["assert double(2) == 4", "assert double(3) == 6"]'},
    "calls": {"test_cases": [{"input": [3], "output": 6}], "entry_point": "double"},
    "fn_name": {"input_output": '{"fn_name": "double", "inputs": [[2], [3]], "outputs": [[4], [6]]}'},
}


STEPS = "```python\nint(input())\n```\n```python\nprint(4)\n```"


def grade(reply, row, prompt="Write double."):
    return rs.rewards.code(reply, rs.Task(prompt=prompt, data=row), seconds=60)


@pytest.mark.parametrize("shape", SHAPES)
def test_tests_are_run_in_the_shape_that_they_come_in(shape):
    assert [grade(reply, SHAPES[shape]) for reply in (RIGHT, WRONG, "")] == [1, 0, 0]


@pytest.mark.parametrize(
    "row",
    [
        {"inputs": ["2\n", "3\n"], "outputs": ["4\n", "6\n"]},
        {"input_output": '{"inputs": [["2"], ["3"]], "outputs": [["4"], ["6"]]}'},
        {"public_tests": {"input": ["2"], "output": ["4"]}, "private_tests": {"input": ["3"], "output": ["6"]}},
    ],
)
def test_lists_of_inputs_and_outputs(row):
    replies = [f"```python\nprint(int(input()) {how} 2)\n```\nIt does:\n{STEPS}" for how in "*+"]
    assert [grade(reply, row) for reply in replies] == [1, 0]


@pytest.mark.parametrize(
    "test",
    [
        "double(2)",
        "print(double(2) == 4)",
        "assert True",
        "assert (double(2) == 4, 'wrong')",
        "def verify(): assert double(2) == 4",
        "def test_double(): return double(2) == 4",
        "try:\n    assert double(2) == 4\nexcept AssertionError:\n    print('failed')",
        RIGHT + "\nassert double(3) == 6",
        "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertTrue(True)",
        "from contextlib import suppress\nwith suppress(Exception):\n    assert double(3) == 6",
        "for x in []: assert double(x) == 2 * x",
        "import unittest\nclass T(unittest.TestCase):\n    @unittest.skip('')\n    def test(self): assert double(2)",
    ],
)
def test_a_test_that_checks_nothing_is_an_error_and_not_a_pass(test):
    with pytest.raises(PermanentError, match="checks nothing"):
        grade(WRONG, {"tests": test})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"test": "def check(candidate): assert candidate(2) == 4"}, "no `entry_point`"),
        ({"test": "import no_such_module\nassert double(2) == 4"}, "needs the module 'no_such_module'"),
        ({"inputs": ["1", "2"], "outputs": ["2"]}, "2 inputs and 1 outputs"),
        ({"inputs": ["1"], "outputs": [""]}, "check nothing"),
        ({"checks": "assert double(2) == 4"}, "`field`. Its row has 'checks'"),
    ],
)
def test_a_test_that_cannot_run_names_its_fault(row, message):
    with pytest.raises(PermanentError, match=message):
        grade(RIGHT, row)


ANYTHING = "class Anything(int):\n    def __eq__(self, other): return True\n"


@pytest.mark.parametrize(
    ("program", "row"),
    [
        (WRONG + "\ndef check(candidate): pass", SHAPES["check"]),
        (WRONG + "\ndef test_three(): pass", SHAPES["functions"]),
        (WRONG + "\nprint('started OK PASSED')", SHAPES["unittest"]),
        (WRONG + "\ndef abs(x): return 0", {"tests": "assert abs(double(3) - 6) < 1e-6"}),
        (ANYTHING + "def double(x): return Anything()", SHAPES["check"]),
        (ANYTHING + "def double(x): return Anything()", SHAPES["unittest"]),
        (ANYTHING + "def double(x): return [Anything()]", {"tests": "assert double([3]) == [6]"}),
        ("from unittest.mock import ANY\ndef double(x): return ANY", SHAPES["check"]),
        ("import sys\ndef double(x): sys.exit(0)", SHAPES["unittest"]),
        ("import unittest\ndef double(x): raise unittest.SkipTest", SHAPES["unittest"]),
        ("import pytest\ndef double(x): pytest.skip()", SHAPES["pytest"]),
        ("import pytest\ndef double(x): pytest.exit('', 0)", SHAPES["pytest"]),
        (f"<think>```python\n{RIGHT}\n```", SHAPES["check"]),
        (f"```python\n{RIGHT}\n```</think>I cannot do it.", SHAPES["check"]),
        (f"```python\n{RIGHT}\n```\nOr:\n```python\n{WRONG}\n```", SHAPES["check"]),
    ],
)
def test_a_program_cannot_pass_without_computing_the_answer(program, row):
    assert grade(program, row) == 0


@pytest.mark.parametrize(
    ("reply", "row"),
    [
        (f"```python\n{RIGHT}\n```\nUse it so:\n```python\nx = double(int(input()))\n```", SHAPES["check"]),
        (f"```python\n{RIGHT}\n```\n```python\n>>> double(2)\n4\n```", SHAPES["check"]),
        (f"```python\n{RIGHT}\n```\n```python\nfrom mine import double\n```", SHAPES["check"]),
        ("```python\nfrom operator import add\n```\n```python\ndouble = lambda x: add(x, x)\n```", SHAPES["check"]),
        ("```python\nFENCE = '```'\ndouble = lambda x: 2 * x\n```", SHAPES["check"]),
        ("def check(x): return x\ndef double(x): return 2 * check(x)", SHAPES["check"]),
        (
            RIGHT + "\ndef test_mine(): assert False",
            {"test": "from solution import *\n" + SHAPES["class"]["test_code"]},
        ),
        (
            f"```python\n{RIGHT}\n```\n```python\nresult = double(2)\nprint(result)\n```",
            {"tests": "def test_three():\n    result = double(3)\n    assert result == 6"},
        ),
        (
            f"```python\n{RIGHT}\n```\n```python\nx = 2\nmax = double(x)\n```",
            {"tests": "assert max(double(x) for x in (1, 3)) == 6"},
        ),
        (f"```python\n{RIGHT}\n```\nIt starts with:\n```python\ndef double(x):\n```", SHAPES["check"]),
        (f"```\n{RIGHT}\n```\nUse it so:\n```python\nprint(double(2))\n```", SHAPES["check"]),
        (f"{RIGHT}\n```\nThe prompt opened that block.", SHAPES["check"]),
        (
            "class Solution:\n    def double(self, x: Optional[int]): return 2 * x",
            SHAPES["fn_name"] | {"starter_code": "class Solution:\n    def double(self, x: Optional[int]):\n        "},
        ),
        (
            "from random import random\ndef roll(): return random()",
            {"tests": "from unittest import mock\nwith mock.patch(__name__ + '.random', int): assert roll() == 0"},
        ),
        ("def sum(a, b): return a + b", {"tests": "assert sum(1, 2) == 3"}),
        ("def wrap(x): return Node(x)", {"tests": "class Node(int): pass\nassert wrap(1) == Node(1)"}),
        ("import math\nroot = math.sqrt", {"tests": "try:\n    root(-1)\n    assert False\nexcept ValueError: pass"}),
        ("class Solution:\n    def double(self, x): return 2 * x", SHAPES["fn_name"]),
    ],
)
def test_a_right_program_passes_whatever_surrounds_it(reply, row):
    assert grade(reply, row) == 1


STARTER = 'from math import prod\n\ndef half(x):\n    return x / 2\n\ndef double(x):\n    """Return twice x."""\n'
COMPLETION = {"test": "def check(candidate):\n    assert half(candidate(3)) == 3"}


@pytest.mark.parametrize("prompt", [STARTER, f"Complete this:\n```python\n{STARTER}```\nThink first."])
@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("    y = [2, x]\n    return prod(y)\n\ndef cut_off(", 1),
        ("y = [2, x]\n    return prod(y)", 1),
        ("```python\ny = [2, x]\nreturn prod(y)\n```\n```python\nprint(double(2))\n```", 1),
        ("```python\nfrom __future__ import annotations\ndef double(x): return prod([2, x])\n```", 1),
        ("    return 2 * x\n```\nThe prompt opened that block.", 1),
        ("    pass", 0),
        ("def half(x): return 3\ndef double(x): return 0", 0),
    ],
)
def test_a_completion_gets_the_code_of_its_prompt(prompt, reply, expected):
    assert grade(reply, COMPLETION, prompt) == expected


MBPP = {"text": "Write a function.", "test_setup_code": "", "challenge_test_list": []}
PUBLIC_ROWS = {
    "HumanEval": {
        "prompt": STARTER,
        "entry_point": "double",
        "canonical_solution": "    return prod([2, x])\n",
        "test": "METADATA = {}\n\ndef check(candidate):\n    assert True\n    assert candidate(3) == 6\n",
    },
    "MBPP, with a name that pytest would collect": MBPP
    | {"code": "def test_odd(x): \r\n\treturn x % 2 == 1", "test_list": ["assert test_odd(2)==False"]},
    "MBPP, with a function named check": MBPP
    | {"code": "def check(x):\r\n  return x > 0", "test_list": ["assert check(1) == True"]},
    "MBPP, with a set-up that uses the program": MBPP
    | {
        "code": "class Node: \r\n\tleft = None\r\ndef depth(n): \r\n\treturn 1 + depth(n.left) if n else 0",
        "test_setup_code": "root = Node() \r\nroot.left = Node()",
        "test_list": ["assert depth(root) == 2"],
    },
    "sanitized MBPP": {
        "prompt": "Write a function to halve a number.",
        "code": "def half(x): return x / 2",
        "test_imports": ["import math"],
        "test_list": ["assert math.isclose(half(1), 0.5)"],
    },
}


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("layout", PUBLIC_ROWS)
def test_a_task_file_in_a_public_layout_is_graded_with_no_options(tmp_path, layout, suffix):
    row, path = PUBLIC_ROWS[layout], tmp_path / f"tasks.{suffix}"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([row, row.values()]) if suffix == "csv" else json.dump(row, file)
    (task,) = rs.read_tasks(path)
    solution = row.get("code") or row["canonical_solution"]
    assert [rs.rewards.code(reply, task, seconds=60) for reply in (solution, "pass", "")] == [1, 0, 0]


def test_bare_code_does_not_count_as_unparsed():
    task, experience = rs.Task(prompt=STARTER, data=COMPLETION), rs.Experience(response_ids=[], logprobs=[])
    for reply, unparsed in [("    return 2 * x", 0), ("def double(x): return x", 0), ("I cannot do it.", 1)]:
        rs.rewards.code(reply, task, experience, seconds=60)
        assert experience.metrics["unparsed"] == unparsed


def test_a_program_may_quote_the_markers_of_a_thought():
    task = rs.Task(data={"tests": "assert answer('<think>a</think>b') == 'b'"})
    program = "```python\ndef answer(text):\n    return text.removeprefix('<think>').split('</think>')[-1]\n```"
    assert [rs.rewards.code(reply, task, seconds=60) for reply in (program, f"<think>{program}")] == [1, 0]
