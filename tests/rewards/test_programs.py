"""The `code` reward, on real child processes."""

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
