"""Tasks with images in `check`, in the terminal, and before a judge."""

import json

import pytest

import rollstream as rs
from rollstream.cli.handlers import dead, debug, tasks
from rollstream.config import load_config
from rollstream.rewards.judging import judge
from rollstream.wire.messages import pieces_of
from tests.support.command import write_jsonl
from tests.support.vision import TOKENS_PER_IMAGE, png, tiny_llava

IMAGES = [rs.image(png((shade, 0, 0))) for shade in range(13)]
ROWS = {row: {"question": "How red?", "image": IMAGES[row].data_url} for row in range(12)}


def of_kind(findings, *kinds):
    return [finding for finding in findings if finding.kind in kinds]


async def test_an_image_for_a_text_model_is_an_error_with_its_row(findings_on):
    (found,) = [finding for finding in await findings_on(rows={7: ROWS[7]}) if finding.is_problem]
    assert (found.status, found.kind, found.row, found.count) == ("error", "unrendered", 7, 1)
    assert "is a text model" in found.example


async def test_a_made_up_experience_has_the_tasks_images(findings_on):
    code = "def grade(response, task, experience):\n    return len(experience.media[0].data) * (response == '2')\n"
    findings = await findings_on(rows=ROWS, files={"seeing.py": code}, reward="seeing.py:grade")
    assert [finding.status for finding in of_kind(findings, "reward_fails", "setup")] == ["ok"]


async def test_one_question_about_other_images_is_no_duplicate_and_no_leak(findings_on, tmp_path):
    async def problems(rows, held_out):
        write_jsonl(tmp_path / "held.jsonl", [{"question": "How red?", "image": held_out.data_url, "answer": "0"}])
        found = of_kind(
            await findings_on(rows=rows, eval={"tasks": "held.jsonl"}), "conflicting_references", "eval_leak"
        )
        return [(finding.kind, finding.row) for finding in found if finding.is_problem]

    assert await problems(ROWS, IMAGES[12]) == []
    assert sorted(await problems(ROWS | {5: ROWS[4]}, IMAGES[0])) == [("conflicting_references", 5), ("eval_leak", 0)]


@pytest.mark.slow
async def test_lengths_count_the_expanded_placeholders_and_debug_shows_their_count(findings_on, tmp_path, capsys):
    engine = {"kind": "transformers", "model": str(tiny_llava(tmp_path / "model")), "max_length": 60}
    rows = ROWS | {3: {"question": "How red?", "images": [IMAGES[0].data_url] * 10}}
    prompt, too_long = of_kind(
        await findings_on(rows=rows, engine=engine, sampling={"max_tokens": 2}), "prompt", "prompt_too_long"
    )
    text = len("user\nHow red?\nassistant\n") + 3
    assert f"these {text + TOKENS_PER_IMAGE} tokens" in prompt.message
    assert too_long.row == 3 and f"has {text + 10 * TOKENS_PER_IMAGE} tokens" in too_long.example

    config = load_config(tmp_path / "run.yaml")
    await debug.run_here(config, debug.pick_task(config, None, None, None))
    assert "user\\n<image>\N{MULTIPLICATION SIGN}4 How red?" in capsys.readouterr().out


async def test_a_terminal_shows_a_label_and_a_dead_task_its_cause_and_row(rig, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tasks, "show_notes", lambda: None)  # Its handler would outlive the test.
    path, label = write_jsonl(tmp_path / "t.jsonl", [{"question": "plain"}, ROWS[1]]), repr(IMAGES[1])
    tasks.preview(str(path), [], as_json=False, full=False)
    assert f"'{label}How red?'" in (out := capsys.readouterr().out) and "images from 'image'" in out
    tasks.preview(str(path), [], as_json=True, full=True)
    assert json.loads(capsys.readouterr().out.splitlines()[1])["messages"][0]["content"][0]["image"] == label

    started = await rig()
    await started.roll(rs.read_tasks(path))
    await dead.show(started.config, "1", None)
    out = capsys.readouterr().out
    assert "is a text model, and takes no images" in out and '"row":1' in out and label in out


async def test_a_judge_gets_the_tasks_images_unless_told_otherwise():
    class Judge:
        async def reply(self, messages, **_):
            self.asked = pieces_of(messages[0]["content"])
            return "Score: 5"

    (task,), model = rs.read_tasks([ROWS[2]]), Judge()
    assert await judge("very", task, {"judge": model}, prompt="Q {question} A {response} {x}") == 0.5
    assert model.asked == ["Q ", IMAGES[2], "How red? A very {x}"]
    await judge("very", task, {"judge": model}, prompt="Q {question} A {response}", images=False)
    assert model.asked == ["Q How red? A very"]


@pytest.mark.slow
@pytest.mark.parametrize("images", [True, False])
async def test_a_text_judge_refuses_images_and_a_run_without_text_keeps_them(rig, tmp_path, images):
    started = await rig(
        engine={"kind": "transformers", "model": str(tiny_llava(tmp_path / "model"))},
        models={"judge": {"kind": "sim", "args": {"replies": ["Score: 5"]}}},
        reward={"use": "judge", "args": {"images": images}},
        pipeline={"keep_text": False},
        sampling={"ignore_eos": True},
        scheduler={"heartbeat": 300},
    )
    await started.roll(rs.read_tasks([ROWS[2]]))
    if images:
        (outcome,) = await started.store.batches.dead()
        assert "is a text model" in outcome.reason and "`images: false`" in outcome.reason
    else:
        (experience,) = (await started.delivered())[0].experiences
        assert (experience.reward, experience.response, experience.media) == (0.5, "", (IMAGES[2],))
