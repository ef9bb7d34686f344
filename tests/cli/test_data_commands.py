"""`tasks`, `submit`, `run`, `export` and `eval`, as a user runs them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.command import read_jsonl, rollstream, write_config, write_jsonl

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "rejection_sampling"


def test_tasks_shows_how_standard_input_is_read():
    done = rollstream("tasks", "-", "--json", "columns.prompt=Frage", input="Frage;Answer\nWer?;007\n")
    assert json.loads(done.stdout) == {"id": "0", "messages": [{"role": "user", "content": "Wer?"}], "reference": "007"}

    done = rollstream("tasks", "-", "skip_bad_rows=true", input='{"prompt": "\\u001b[2J"}\n{"prompt"\n')
    assert "1 task, 1 without a reference, 1 skipped" in done.stdout and "\x1b" not in done.stdout
    assert "skipped standard input, line 2" in done.stderr


@pytest.mark.parametrize(
    ("content", "message"), [(None, "t.jsonl: No such file"), ('{"prompt": "a"}\n{oops\n', "t.jsonl, line 2")]
)
def test_a_missing_file_or_a_broken_line_stops_run_before_anything_starts(tmp_path, content, message):
    if content:
        (tmp_path / "t.jsonl").write_text(content)
    done = rollstream("run", write_config(tmp_path, tasks="t.jsonl"), expect=2)
    assert message in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr
    assert not (tmp_path / "runs").exists()


def test_rejection_sampling_with_a_submitted_file_and_a_final_eval(tmp_path, ray_address):
    config = shutil.copytree(EXAMPLE, tmp_path / "example", ignore=shutil.ignore_patterns("runs")) / "run.yaml"
    on_sim = [f"ray={ray_address}", "engine={kind: sim, args: {replies: ['12', 'It is 12', '#### 12', '4']}}"]
    evals = ["eval={tasks: {path: problems.csv, name: held, n: 32}, at_start: false}"]
    more = '{"id": "extra", "question": "What is 2 * 2?", "answer": 4}\n'

    assert "Submitted 1 task;" in rollstream("submit", config, "-", "--n", 32, *on_sim, input=more).stdout
    assert "Submitted 0 tasks; 1" in rollstream("submit", config, "-", "--n", 32, *on_sim, input=more).stdout
    summary = rollstream("run", config, *on_sim, *evals).stdout
    assert "5 delivered, 4 evaluated" in summary and "held at version 0 (4 of 4 tasks)" in summary
    past = json.loads(rollstream("eval", config, "--past", "--json", *on_sim).stdout)
    assert (past["step"], past["scores"]["pass@32"]["mean"]) == (0, 0.75)

    rollstream("export", config, out := tmp_path / "sft.jsonl", "--chat", "--min-reward", 1, "--best", 2, "--unique")
    kept = sorted((row["task_id"], row.get("topic"), row["messages"][-1]["content"][-2:]) for row in read_jsonl(out))
    assert kept == [
        ("extra", None, "4"),
        *[("product-1", "multiplication", "12")] * 2,
        ("sum-1", "addition", "4"),
        *[("sum-2", "addition", "12")] * 2,
    ]


def test_eval_scores_each_checkpoint_of_a_folder_on_its_own_weights(tmp_path, ray_address, tiny_model):
    from transformers import AutoModelForCausalLM

    from tests.support.tiny import forward_logprobs, save_tiny_model

    for step, seed in ((10, 0), (2, 1)):
        save_tiny_model(tmp_path / "out" / f"checkpoint-{step}", seed=seed)
    (broken := tmp_path / "out" / "checkpoint-5").mkdir()
    (broken / "model.safetensors").write_bytes(b"cut short")
    (tmp_path / "code.py").write_text(
        "def surprise(response, task, experience):\n"
        "    open(task.data['log'], 'a').write(f'{experience.tokens.tolist()}\\n')\n"
        "    return -float(experience.logprobs.sum())\n"
    )
    tasks = write_jsonl(tmp_path / "t.jsonl", [{"prompt": "2+2?", "log": str(tmp_path / "seen")}])
    settings = {
        "engine": {"kind": "transformers", "model": str(tiny_model)},
        "sampling": {"max_tokens": 4, "ignore_eos": True},
    }
    config = write_config(tmp_path, ray=ray_address, eval={"tasks": str(tasks)}, reward="code.py:surprise", **settings)

    done = rollstream("eval", config, tmp_path / "out", "--json", expect=1)

    found = [json.loads(line) for line in done.stdout.splitlines()]
    assert [Path(row["model"]).name for row in found] == [tiny_model.name, "checkpoint-2", "checkpoint-10"]
    assert [row["step"] for row in found] == [0, 2, 10]
    assert f"error: {broken}" in done.stderr
    for row, tokens in zip(found, read_jsonl(tmp_path / "seen"), strict=True):
        logprobs = forward_logprobs(AutoModelForCausalLM.from_pretrained(row["model"]), tokens, len(tokens) - 4)
        assert row["scores"]["mean@1"]["mean"] == pytest.approx(-logprobs.sum(), abs=1e-3)
