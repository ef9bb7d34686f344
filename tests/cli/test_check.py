"""What `rollstream check` prints, and its exit status."""

import json

import pytest
from typer.testing import CliRunner

from rollstream.cli import build_app
from rollstream.errors import InputError
from tests.support.command import write_config, write_jsonl


@pytest.fixture
def check(tmp_path):
    rows = [{"question": f"What is {i} + {i}?\x1b[2J [red]", "answer": 2 * i} for i in range(4)]
    write_jsonl(tmp_path / "sums.jsonl", [*rows, rows[1]])
    (tmp_path / "own.py").write_text("def grade(response, task):\n    print('graded')\n    return 1.0\n")
    config = write_config(tmp_path, tasks="sums.jsonl", reward="math")
    return lambda *words: CliRunner().invoke(build_app(), ["check", str(config), *words], catch_exceptions=False)


def test_a_warning_is_shown_with_its_row_and_remedy_and_is_no_failure(check, tmp_path):
    result = check()
    assert result.exit_code == 0 and result.stdout.endswith("Sound: 0 errors, 1 warning.\n")
    for line in (r"| What is 0 + 0?\x1b[2J [red]\x03", "  warning      1 of 5 tasks repeat", "Row 4: ", "Remedy: "):
        assert line in result.stdout
    assert "\x1b" not in result.stdout and not (tmp_path / "runs").exists()


def test_json_has_errors_apart_from_warnings_and_none_of_what_a_reward_prints(check):
    result = check("reward=own.py:grade", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["sound"]) == (1, False)
    assert [(error["kind"], error["count"], error["row"]) for error in report["errors"]] == [("pays_for_empty", 5, 0)]
    assert [warning["kind"] for warning in report["warnings"]] == ["duplicates"]


def test_what_a_reward_writes_below_python_goes_to_stderr(check, tmp_path, capfd):
    (tmp_path / "loud.py").write_text("import os\ndef grade(response, task):\n    return os.write(1, b'loud')\n")
    check("reward=loud.py:grade", "--json")
    written = capfd.readouterr()
    assert "loud" in written.err and "loud" not in written.out


def test_an_invalid_config_is_not_sound_and_a_missing_one_is_bad_usage(check, tmp_path):
    result = check("sampling.max_token=5")
    assert result.exit_code == 1 and "did you mean 'max_tokens'" in result.stdout and "Not sound" in result.stdout
    (tmp_path / "run.yaml").unlink()
    with pytest.raises(InputError, match=r"run\.yaml"):
        check()
