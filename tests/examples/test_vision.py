"""A tiny vision model learns the task of examples/vision, and only if it is shown the right pictures."""

import asyncio
import json
import random
import runpy
from pathlib import Path
from statistics import mean

import pytest

pytestmark = pytest.mark.system

EXAMPLES = Path(__file__).parents[2] / "examples"
SEED, STEPS, GROUPS, LAST = 0, 40, 8, 15


def guessing_model(folder, seed):
    """Save a random LLaVA that answers 1, 2 or 3 by chance. It would otherwise seldom try one, among 260 tokens."""
    import torch
    from transformers import AutoTokenizer

    from tests.support.tiny import load_tiny_model
    from tests.support.vision import tiny_llava

    model = load_tiny_model(tiny_llava(folder, seed, initializer_range=0.05))
    answers = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(list("123"))
    with torch.no_grad():
        # One feature is made large for every token, and the output layer takes it as a bias towards the answers.
        model.get_input_embeddings().weight[:, 0] = 1
        model.get_output_embeddings().weight[:, 0] = -1
        model.get_output_embeddings().weight[answers, 0] = 1
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("shuffled", [False, True])
async def test_it_learns_from_the_pictures_and_stays_at_chance_if_they_are_shuffled(
    toy_rig, tmp_path, capsys, shuffled
):
    question, generator = runpy.run_path(EXAMPLES / "vision" / "produce.py")["question"], random.Random(SEED)
    tasks = [question(generator) for _ in range(STEPS * GROUPS)]
    if shuffled:
        for task, messages in zip(tasks, generator.sample([task.messages for task in tasks], len(tasks)), strict=True):
            task.messages = messages
    rig = await toy_rig(
        engine={"model": str(guessing_model(tmp_path / "model", SEED))},
        sampling={"max_tokens": 1},
        reward=f"{EXAMPLES}/grpo/reward.py:answers_first",
        training={"groups_per_step": GROUPS, "max_staleness": 0},
    )
    await rig.run.submit(tasks)
    await rig.run.end_of_data()
    train = runpy.run_path(EXAMPLES / "grpo" / "train.py")["main"]
    # The trainer is stopped halfway, since a checkpoint must also resume with a vision tower in it.
    for options in ([f"--steps={STEPS // 2}"], []):
        await asyncio.to_thread(train, [str(rig.path), "--lr=2e-3", "--save-every=100", *options])

    reports = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert len(reports) == STEPS and max(report["mismatch/abs_max"] for report in reports) < 1e-3
    right = [mean(one.reward == 1 for one in group.experiences) for group in await rig.delivered()]
    first, last = mean(right[: 2 * GROUPS]), mean(right[-LAST * GROUPS :])
    print(f"Right answers: {first:.2f} in the first 2 steps, and {last:.2f} in the last {LAST}.")
    # Chance is 1/3. A model that always says the same gets that, with a deviation of 0.043 over these 120 tasks.
    assert first < 0.55
    assert last < 0.5 if shuffled else last > 0.6
