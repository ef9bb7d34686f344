"""End-to-end checks that delivered logprobs equal those of a plain forward pass over the delivered ids."""

import os
import signal
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import rollstream as rs
from tests.support.command import read_jsonl, rollstream, write_config, write_jsonl
from tests.support.processes import alive, listening
from tests.support.vllm_server import KEY
from tests.support.waiting import until

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["what is 2 + 2?", "a prompt that is long enough to be kept in a prefix cache. " * 6]
TEMPERATURES = (1.0, 0.7)


def reference(name):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype="float32")


def assert_exact(model, tokens, prompt_length, logprobs, temperature):
    from tests.support.tiny import forward_logprobs

    np.testing.assert_allclose(logprobs, forward_logprobs(model, tokens, prompt_length, temperature), atol=1e-3, rtol=0)


def assert_delivers(run, groups, model, version):
    tasks = [rs.Task(prompt=text, n=4, sampling={"temperature": temp}) for text in PROMPTS for temp in TEMPERATURES]
    run.submit(tasks)
    for _ in tasks:
        group = next(groups)
        assert len(group.experiences) == 4
        assert len({each.response_ids.tobytes() for each in group.experiences}) > 1
        for each in group.experiences:
            assert set(each.versions) == {version}
            assert_exact(model, each.tokens, each.prompt_length, each.logprobs, group.task.sampling["temperature"])


def engine_process(run):
    return psutil.Process(next(each["pid"] for each in run.status()["processes"] if each["role"] == "engine"))


@contextmanager
def own_stack(folder, engine, **sections):
    """Run a stack with its own Redis and Ray, and assert that it listens only on loopback and leaves no process."""
    settings = {"engine": engine, "dir": "run", "sampling": {"max_tokens": 24}} | sections
    others = set(psutil.Process().children(recursive=True))
    with rs.start(write_config(folder, **settings)) as run:
        yield SimpleNamespace(run=run, groups=run.reader().groups(timeout=300))
        ours = set(psutil.Process().children(recursive=True)) - others
        assert engine_process(run) in ours
        addresses = listening(ours)
        assert addresses and all(address.is_loopback for address in addresses)
    assert not alive(ours)
    # If this process were still connected to the Ray that has just stopped, Ray would end it a minute later.
    assert not (ray := sys.modules.get("ray")) or not ray.is_initialized()


def assert_exact_through_updates(stack, first, second):
    old, new = reference(first), reference(second)
    assert_delivers(stack.run, stack.groups, old, 0)
    for step, (transport, model) in enumerate([("folder", new), ("ray", old), ("ray", new)], 1):
        stack.run.publish_weights(model, step=step, transport=transport)
        assert_delivers(stack.run, stack.groups, model, step)


@pytest.mark.slow
def test_transformers(tiny_model, other_model, tmp_path):
    with own_stack(tmp_path, {"kind": "transformers", "model": str(tiny_model)}) as stack:
        assert_exact_through_updates(stack, tiny_model, other_model)


@pytest.mark.vllm
def test_vllm_also_after_its_actor_is_killed(tiny_model, other_model, tmp_path):
    with own_stack(tmp_path, {"kind": "vllm", "model": str(tiny_model)}) as stack:
        assert_exact_through_updates(stack, tiny_model, other_model)

        actor = engine_process(stack.run)
        cores = actor.children(recursive=True)
        assert cores
        os.kill(actor.pid, signal.SIGKILL)
        # A surviving child process would keep the GPU's memory from the replacement engine.
        until(lambda: not alive(cores), 60)
        assert_delivers(stack.run, stack.groups, reference(other_model), 3)


@pytest.mark.vllm
def test_vllm_is_replaced_when_its_core_is_stopped(tiny_model, tmp_path):
    with own_stack(tmp_path, {"kind": "vllm", "model": str(tiny_model)}, scheduler={"retries": 0}) as stack:
        processes = engine_process(stack.run).children(recursive=True)
        (core,) = [process for process in processes if "EngineCore" in " ".join(process.cmdline())]
        core.suspend()
        try:
            batch = stack.run.submit([rs.Task(prompt=PROMPTS[0], n=4)])
            until(lambda: "engine-policy-0: it has made no progress" in stack.run.status()["waiting_for"])
            until(lambda: "its core hung: it answered no probe and used no CPU" in stack.run.status()["waiting_for"])
            until(lambda: not alive(processes), 60)
        finally:
            for left in alive([core]):
                left.kill()
        assert batch.wait(400).outcomes["delivered"] == 1 and stack.run.status()["engines"]["restarts"] == 1


@pytest.mark.vllm
def test_openai_against_vllm_serve(vllm_url, tiny_model, other_model, tmp_path):
    engine = {"kind": "openai", "url": vllm_url, "model": str(tiny_model), "args": {"api_key_env": "SERVER_KEY"}}
    with own_stack(tmp_path, engine) as stack:
        assert_exact_through_updates(stack, tiny_model, other_model)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.mark.model
@pytest.mark.parametrize("kind", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_the_command_with_a_pretrained_model(kind, tmp_path):
    from transformers import AutoTokenizer

    # These fill the cache, since vLLM cannot download from a mirror of the Hub that does not list a repository's files.
    model, _ = reference(SMOL), AutoTokenizer.from_pretrained(SMOL)
    questions = ["What is 2 + 3?", "Name the capital of France."]
    sets = [
        {"name": f"t{number}", "path": f"{number}.jsonl", "n": 2, "sampling": {"temperature": temperature}}
        for number, temperature in enumerate(TEMPERATURES)
    ]
    for number, question in enumerate(questions):
        write_jsonl(tmp_path / f"{number}.jsonl", [{"id": str(number), "prompt": question}])
    config = write_config(tmp_path, engine={"kind": kind, "model": SMOL}, tasks=sets, sampling={"max_tokens": 16})
    rollstream("run", config)
    rollstream("export", config, tmp_path / "out.jsonl")
    rows = read_jsonl(tmp_path / "out.jsonl")
    assert len(rows) == 4
    for row in rows:
        temperature = TEMPERATURES[int(row["task_id"][-1])]
        assert_exact(model, row["tokens"], row["prompt_length"], row["logprobs"], temperature)
