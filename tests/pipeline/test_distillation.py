"""The operator `teacher`, on real engines."""

import json
import shutil

import numpy as np
import pytest

import rollstream as rs
from rollstream.engines.capabilities import Capabilities
from rollstream.engines.protocol import EngineInfo
from rollstream.errors import InputError
from rollstream.pipeline.operators.chain import Chain

TWO_TURNS = """
async def talk(task, ctx):
    chat = ctx.chat(task.messages)
    await chat.generate()
    chat.add("user", task.messages[0]["content"])
    await chat.generate()
    return chat.experience()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("k", "images"), [(0, False), (3, True)])
async def test_each_action_token_gets_the_teachers_logprobs_with_no_reward(toy_rig, tmp_path, k, images):
    import torch

    from tests.support.tiny import load_tiny_model, save_tiny_model
    from tests.support.vision import png, tiny_llava

    policy, teacher = ((tiny_llava if images else save_tiny_model)(tmp_path / f"m{seed}", seed) for seed in (1, 2))
    (tmp_path / "flow.py").write_text(TWO_TURNS)
    rig = await toy_rig(
        engine={"model": str(policy)},
        models={"big": {"kind": "transformers", "model": str(teacher)}},
        workflow="flow.py:talk",
        reward={},
        pipeline={"operators": [{"use": "teacher", "args": {"model": "big", "top_logprobs": k}}]},
    )
    content = [{"type": "image", "image": rs.image(png())}] if images else "hello"
    await rig.roll([rs.Task(messages=[{"role": "user", "content": content}], n=3)])
    (group,) = await rig.delivered()
    batch = rs.collate([group])
    acted = batch["action_mask"]
    assert acted.sum() == 3 * 8 and len(group.experiences[0].media) == 2 * images
    with torch.no_grad():
        logits = load_tiny_model(teacher)(input_ids=batch["input_ids"], **batch["media"]).logits
    expected = logits.log_softmax(-1).roll(1, 1)[acted]
    chosen = expected.gather(-1, batch["input_ids"][acted, None])[:, 0]
    np.testing.assert_allclose(batch["teacher_logprobs"][acted], chosen, atol=1e-4)
    assert not batch["teacher_logprobs"][~acted].any() and ("teacher_top_ids" in batch) == bool(k)
    if k:
        np.testing.assert_array_equal(batch["teacher_top_ids"][acted], expected.topk(k).indices)
        np.testing.assert_allclose(batch["teacher_top_logprobs"][acted], expected.topk(k).values, atol=1e-4)
    kl = (batch["logprobs"][acted] - chosen).view(3, 8).mean(1)
    np.testing.assert_allclose([one.metrics["teacher_kl"] for one in group.experiences], kl, atol=1e-4)


@pytest.mark.parametrize(
    ("models", "args", "cause"),
    [
        ({}, {}, "lists none under `models`"),
        ({"teachers": {"kind": "sim"}}, {}, "`models` has no 'teacher'.*teachers"),
        ({"teacher": {"kind": "sim"}}, {"model": "policy"}, "`models` has no 'policy'"),
        ({"teacher": {"kind": "sim"}}, {"top_logprobs": -1}, "bad 'top_logprobs'"),
    ],
)
def test_a_teacher_that_the_config_lacks_is_refused_at_start(make_config, models, args, cause):
    with pytest.raises(InputError, match=cause):
        Chain(make_config(models=models, pipeline={"operators": [{"use": "teacher", "args": args}]}))


def test_a_teachers_engine_that_gives_no_top_k_is_refused_as_it_starts(make_config):
    def check(model, **args):
        models = {name: {"kind": "sim"} for name in ("teacher", "judge")}
        config = make_config(models=models, pipeline={"operators": [{"use": "teacher", "args": args}]})
        Capabilities("plain", EngineInfo(100, None)).check_config(config, model)

    check("teacher")
    check("judge", top_logprobs=4)
    with pytest.raises(InputError, match=r"operator 'teacher'.*'plain' lacks the capability 'score_top_logprobs'"):
        check("teacher", top_logprobs=4)


async def test_a_group_that_is_too_long_for_the_teacher_is_dead_with_the_cause(rig):
    started = await rig(models={"teacher": {"kind": "sim", "max_length": 8}}, pipeline={"operators": ["teacher"]})
    await started.roll([rs.Task(prompt="a long question")])
    (dead,) = await started.store.batches.dead()
    assert "max_length of teacher" in dead.reason


@pytest.mark.slow
def test_a_teacher_whose_ids_mean_other_tokens_is_refused_at_start(make_config, tiny_model, tmp_path):
    teacher = shutil.copytree(tiny_model, tmp_path / "teacher")
    engine, other = ({"kind": "transformers", "model": str(folder)} for folder in (tiny_model, teacher))
    config = make_config(engine=engine, models={"teacher": other}, pipeline={"operators": ["teacher"]})
    Chain(config)
    tokenizer = json.loads((path := teacher / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["only the teacher's"] = len(vocabulary)
    path.write_text(json.dumps(tokenizer))
    Chain(config)
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match=r"differs from the policy's in 2 ids.*id 3 is 'a' to the policy, and 'b'"):
        Chain(config)
