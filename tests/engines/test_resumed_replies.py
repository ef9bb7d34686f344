"""Replies that go on under new weights, after their engine and then their runner is killed, have exact logprobs."""

import json
import os
import shutil
import signal

import numpy as np
import pytest

import rollstream as rs
from rollstream.wire import Sampling
from tests.stack.journals import journals, replies
from tests.support.command import write_config
from tests.support.conformance import distribution, penalised
from tests.support.waiting import until

SHORT = 8
SAMPLING = {"plain": {}, "penalised": {"temperature": 0.7, "repetition_penalty": 1.3}}

# A runner waits for the file `hold` to go, so that the new weights are loaded before a killed runner's episodes go on.
WORKFLOW = """
import asyncio, pathlib

async def solve(task, ctx):
    while pathlib.Path(__file__).with_name("hold").exists():
        await asyncio.sleep(0.02)
    # A step makes the journal start at once, and not only when the sample is some seconds old.
    await ctx.step(len, "")
    chat = ctx.chat(task.messages)
    for length in task.data["lengths"]:
        await chat.generate(max_tokens=length, ignore_eos=True)
        chat.add("user", "go on")
    return chat.experience(reward=0)
"""


def with_long_context(model, folder):
    shutil.copytree(model, folder)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"max_position_embeddings": 8192}))
    return folder


def kill(run, role):
    (pid,) = [process["pid"] for process in run.status()["processes"] if process["role"] == role]
    os.kill(pid, signal.SIGKILL)


def in_mid_reply(config, turn):
    """Wait until every sample's journal has the start of this reply, and return the replies of each."""

    def begun():
        found = [replies(entries) for entries in journals(config)]
        return len(found) == len(SAMPLING) and all(len(each) > turn for each in found) and found

    found = until(begun, 300)
    assert not any(each[turn].finish_reason for each in found), "the reply is too short to be interrupted"
    return found


def forward_logprobs(model, experience, sampling):
    """Return the logprob that a plain forward pass gives each sampled token."""
    import torch

    tokens = experience.tokens
    with torch.no_grad():
        rows = model(torch.tensor(tokens[None].tolist())).logits[0].double().numpy()
    return np.array(
        [
            distribution(penalised(rows[at - 1], tokens[:at], sampling.repetition_penalty), sampling)[tokens[at]]
            for at in experience.prompt_length + np.flatnonzero(experience.action_mask)
        ]
    )


# A long reply takes some seconds, which is several times as long as its first chunk takes to reach the journal.
@pytest.mark.parametrize(
    ("kind", "long"),
    [pytest.param("transformers", 2000, marks=pytest.mark.system), pytest.param("vllm", 800, marks=pytest.mark.vllm)],
)
def test_the_engine_and_then_the_runner_is_killed_in_mid_reply(kind, long, tiny_model, other_model, tmp_path):
    from transformers import AutoModelForCausalLM

    folders = [with_long_context(tiny_model, tmp_path / "first"), with_long_context(other_model, tmp_path / "second")]
    models = [AutoModelForCausalLM.from_pretrained(folder, dtype="float32") for folder in folders]
    (tmp_path / "flow.py").write_text(WORKFLOW)
    engine = {"kind": kind, "model": str(folders[0])}
    config = write_config(tmp_path, dir="run", engine=engine, workflow="flow.py:solve", scheduler={"retries": 0})
    data = {"lengths": [SHORT, long, long]}
    with rs.start(config) as run:
        run.submit([rs.Task(id=name, prompt=name, n=1, sampling=each, data=data) for name, each in SAMPLING.items()])

        before_engine = in_mid_reply(config, 1)
        kill(run, "engine")
        run.publish_weights(models[1], step=1)

        before_runner = in_mid_reply(config, 2)
        (tmp_path / "hold").touch()
        kill(run, "runner")
        run.publish_weights(models[0], step=2)
        (tmp_path / "hold").unlink()

        groups = run.reader().groups(timeout=300)
        delivered = {group.task_id: group.experiences for group in (next(groups) for _ in SAMPLING)}
        assert run.status()["engines"]["restarts"] == 1

    for name, at_engine, at_runner in zip(SAMPLING, before_engine, before_runner, strict=True):
        (experience,) = delivered[name]
        mask = experience.action_mask
        ids, logprobs, versions = experience.response_ids[mask], experience.logprobs[mask], experience.versions[mask]
        first, second, third = np.split(versions, [SHORT, SHORT + long])
        assert [each.tolist() for each in (first, second[[0, -1]], third[[0, -1]])] == [[0] * SHORT, [0, 1], [1, 2]]
        assert len(third) == long and (np.diff(versions) >= 0).all()

        for seen in (at_engine, at_runner):
            kept = np.concatenate([reply.ids for reply in seen])
            assert ids[: len(kept)].tolist() == kept.tolist()
            assert logprobs[: len(kept)].tolist() == np.concatenate([reply.logprobs for reply in seen]).tolist()
        # The last attempt took from the journal all that the first two versions had sampled.
        assert experience.metrics["tokens_resumed:sum"] == (versions < 2).sum()
        assert "tokens_redone:sum" not in experience.metrics

        sampling = Sampling(**SAMPLING[name])
        by_model = np.array([forward_logprobs(model, experience, sampling) for model in models])
        right, wrong = (np.abs(logprobs - by_model[(versions + shift) % 2, np.arange(len(ids))]) for shift in (0, 1))
        print(f"{kind}, {name}: at most {right.max():.1e} off, and {np.median(wrong):.2f} under the wrong version")
        assert right.max() < 1e-3
        assert all(np.median(wrong[versions == version]) > 0.1 for version in range(3))
