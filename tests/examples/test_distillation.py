"""A tiny student moves towards a tiny teacher under examples/distillation."""

import asyncio
import runpy
from pathlib import Path

import numpy as np
import pytest
import yaml

import rollstream as rs

EXAMPLE = Path(__file__).parents[2] / "examples" / "distillation"
PROMPTS = ["1111", "aaaa", "what is it?", "2+2="]


def exact_kl(student_folder, teacher_folder):
    """Return KL(student || teacher) per token, over the whole vocabulary, on replies that the student samples here."""
    import torch
    from transformers import AutoTokenizer

    from tests.support.tiny import load_tiny_model

    student, teacher, terms = load_tiny_model(student_folder), load_tiny_model(teacher_folder), []
    tokenizer, random = AutoTokenizer.from_pretrained(student_folder), torch.Generator().manual_seed(0)
    for prompt in PROMPTS:
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        ids = ids.repeat(16, 1)
        for _ in range(4):
            with torch.no_grad():
                ours, theirs = (model(ids).logits[:, -1].log_softmax(-1) for model in (student, teacher))
            terms.append((ours.exp() * (ours - theirs)).sum(-1))
            ids = torch.cat([ids, torch.multinomial(ours.exp(), 1, generator=random)], 1)
    return float(torch.cat(terms).mean())


@pytest.mark.system
async def test_the_students_kl_to_its_teacher_falls_and_not_that_to_another_model(toy_rig, tiny_model, tmp_path):
    from tests.support.tiny import save_tiny_model

    teacher, other = (save_tiny_model(tmp_path / f"model{n}", seed=n, spread=0.2) for n in (1, 101))
    shipped = yaml.safe_load((EXAMPLE / "run.yaml").read_text())
    models = {"teacher": {"kind": "transformers", "model": str(teacher)}}
    rig = await toy_rig(reward={}, models=models, pipeline=shipped["pipeline"], training=shipped["training"])
    await rig.run.submit([rs.Task(prompt=prompt, n=8) for prompt in PROMPTS * 40], "fixed")  # The seeds derive from it.
    await rig.run.end_of_data()
    await asyncio.to_thread(runpy.run_path(EXAMPLE / "train.py")["main"], [str(rig.path), "--lr=3e-3"])

    student = rig.config.dir / "student"
    before, after = (exact_kl(each, teacher) for each in (tiny_model, student))
    other_before, other_after = (exact_kl(each, other) for each in (tiny_model, student))
    print(f"KL to the teacher: {before:.2f} to {after:.2f}. To another model: {other_before:.2f} to {other_after:.2f}.")
    assert after < before / 2 and other_after > other_before * 0.9
    assert {(one.reward, one.advantage) for group in await rig.delivered() for one in group.experiences} == {
        (None, None)
    }


@pytest.mark.slow
def test_an_id_that_only_the_teachers_embedding_has_counts_as_one_that_the_student_never_samples(tiny_model):
    from tests.support.tiny import load_tiny_model

    summed_kl, student = runpy.run_path(EXAMPLE / "train.py")["summed_kl"], load_tiny_model(tiny_model)
    arrays = {"teacher_top_ids": np.array([[5, 1000]]), "teacher_top_logprobs": np.log([[0.5, 0.3]], dtype=np.float32)}
    batch = rs.collate([rs.Experience(prompt_ids=[3, 4], response_ids=[5], logprobs=[0], arrays=arrays)])
    p = student(batch["input_ids"]).logits[0, 1].softmax(-1)[5].item()
    (loss := summed_kl(student, batch)).backward()
    assert loss.item() == pytest.approx(p * np.log(p / 0.5) + (1 - p) * np.log((1 - p) / 0.2), abs=1e-5)
    assert all(parameter.grad.isfinite().all() for parameter in student.parameters())
