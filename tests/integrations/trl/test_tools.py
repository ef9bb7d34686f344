"""The argument `tools` of our GRPOTrainer, against TRL's own loop."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
import time

import msgspec
import numpy as np
import pytest

from rollstream.errors import InputError, RollstreamError
from rollstream.store.episodes.agent_sessions import AgentSessions
from rollstream.wire.tokens import Tokens
from tests.support.templates import save_tokenizer, source_of
from tests.support.trl import Recording, logged

pytestmark = pytest.mark.slow

END = "<|im_end|>"
ADD = '{"name": "add", "arguments": {"a": 2, "b": 3}}'
"""One token of the model's tokenizer."""
SCRIPT = """
import json, os, sys

from datasets import Dataset
from trl import GRPOConfig

from rollstream.integrations.trl import GRPOTrainer

seen, rewarded = [], []


def add(a: int, b: int) -> int:
    '''Add two numbers.

    Args:
        a: One.
        b: The other.
    '''
    seen.append(os.getpid())
    return a + b


def reward(completions, **_):
    rewarded.extend(completions)
    return [float(len(completion) > 1) for completion in completions]


args = GRPOConfig(
    "out", num_generations=4, per_device_train_batch_size=8, max_steps=2, max_completion_length=400, logging_steps=1,
    max_tool_calling_iterations=2, use_cpu=True, bf16=False, save_strategy="no",
)
dataset = Dataset.from_dict({"prompt": [[{"role": "user", "content": "2+3?"}]] * 4})
trainer = GRPOTrainer(sys.argv[1], reward, args, dataset, tools=[add], run="run.yaml")
trainer.train()
with open("seen.json", "w") as file:
    json.dump([seen.count(os.getpid()), rewarded, trainer.state.log_history], file)
"""


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


REPLIES = {
    "none": ["No need."],
    "thought": [f"<think>\nI add.\n</think>\n\n{call('add', a=2, b=3)}", "<think>\nSo.\n</think>\n\nIt is 5."],
    "several": [f"Both.\n{call('fetch', size=2)}\n{call('add', a=1, b=1)}", "Done."],
    "errors": [f"{call('add', a=1, b='x')}\n{call('other')}", call("fetch", size=-1), "Sorry."],
    "endless": [call("add", a=0, b=0)] * 9,
    "long result": [call("fetch", size=900), "Never."],
    "long reply": [call("add", a=1, b=2), "la" * 400],
    "malformed": ['<tool_call>\n{"name": "add", "argu\n</tool_call>'],
    "twice": [call("add", a=1, b=2), call("add", a=3, b=4), "Done."],
    "image": [call("look"), "Red."],
}
"""The model's replies to each prompt, in turn."""


def scripted_reply(tokenizer, prompt_ids, limit):
    text = tokenizer.decode(prompt_ids)
    replies = next(replies for prompt, replies in REPLIES.items() if f"user\n{prompt}{END}" in text)
    return tokenizer.encode(replies[text.count("<|im_start|>assistant") - 1] + END, add_special_tokens=False)[:limit]


def prompts(*texts):
    from datasets import Dataset

    return Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in texts], "text": texts})


def adding(before=lambda a: None):
    """Return a tool that is a closure."""

    def add(a: int, b: int) -> int:
        """Add two numbers.

        Args:
            a: One.
            b: The other.
        """
        return (before(a) or 0) + a + b

    return add


async def fetch(size: int) -> dict:
    """Fetch a page.

    Args:
        size: Its length.
    """
    if size < 0:
        raise LookupError("no such page")
    return {"page": "x" * size}


@pytest.fixture(scope="module")
def calling_model(tmp_path_factory):
    """Save a model with Qwen3's template, which TRL replaces. Each reply is a call of `add` or an `a`, by chance."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    folder = tmp_path_factory.mktemp("calling")
    tokenizer = save_tokenizer(folder, source_of("qwen3"), eos=END)
    tokenizer.add_tokens([ADD])
    tokenizer.pad_token = "<s>"
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes, **ids))
    following = [("\n", "<tool_call>"), ("\n", "a"), ("<tool_call>", ADD), (ADD, "</tool_call>")]
    with torch.no_grad():
        for tensor in model.parameters():
            tensor.fill_(tensor.ndim == 1)
        for axis, pair in enumerate([*following, ("</tool_call>", END), ("a", END)]):
            (token,), (then,) = (tokenizer.encode(text) for text in pair)
            model.model.embed_tokens.weight[token, axis], model.lm_head.weight[then, axis] = 1, 10
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def scripted(trl_run, calling_model, monkeypatch):
    """Return a function that starts a rig whose engine gives `REPLIES`. Its `sampled` has the text of each prompt."""
    from transformers import AutoTokenizer

    from rollstream.engines.registry import make_engine

    async def start(model=calling_model, **settings):
        rig = await trl_run(engine={"model": model}, workflow="outside", sampling={"max_tokens": 400}, **settings)
        kind, tokenizer, rig.sampled = type(make_engine(rig.config.engine)), AutoTokenizer.from_pretrained(model), []
        real = kind.generate

        async def generate(engine, request, on_chunk=None):
            rig.sampled.append(tokenizer.decode(request.prompt))
            ids = np.array(scripted_reply(tokenizer, request.prompt, request.sampling.max_tokens), np.int32)
            request.sampling = msgspec.structs.replace(request.sampling, max_tokens=1)
            ((_, _, version),) = (await real(engine, request)).spans
            reason = "stop" if ids[-1] == tokenizer.eos_token_id else "length"
            return Tokens(ids, np.full(len(ids), -1, np.float32), reason, [(0, len(ids), version)])

        def train(options, **arguments):
            usual = {"num_generations": 2, "per_device_train_batch_size": 2, "max_steps": 1}
            rig.options = usual | {"max_completion_length": 400} | options
            return unscripted(rig.options, model=model, **{"reward_funcs": Recording()} | arguments)

        monkeypatch.setattr(kind, "generate", generate)
        unscripted, rig.train = rig.train, train
        return rig

    return start


@pytest.fixture
def plain_rows(trl_trainer):
    """Return a function that trains under plain TRL on `REPLIES`, and returns the trainer and each prompt's tokens."""

    def train(options, **arguments):
        trainer, rows = trl_trainer(options, **arguments), {}
        generate = trainer._generate

        def single_turn(prompt_ids, *_, **__):
            limit = trainer.max_completion_length
            return [scripted_reply(trainer._tokenizer, ids, limit) for ids in prompt_ids], None, None

        def recording(messages):
            result = generate(messages)
            rows.update({tuple(prompt): (ids, mask) for prompt, ids, mask in zip(*result[:3], strict=True)})
            return result

        trainer._generate_single_turn, trainer._generate = single_turn, recording
        trainer.train()
        return trainer, rows

    return train


def by_prompt(seen):
    columns = ("text", "completions", "completion_ids")
    return sorted((row for each in seen.calls for row in zip(*map(each.get, columns), strict=True)), key=lambda r: r[0])


async def delivered_rows(rig):
    return {
        tuple(one.prompt_ids.tolist()): (one.response_ids.tolist(), one.action_mask.astype(int).tolist())
        for group in await rig.delivered()
        for one in group.experiences
    }


async def test_episodes_rewards_and_metrics_are_those_of_trl(scripted, plain_rows, calling_model):
    running, overlaps = threading.Lock(), []

    def alone(_):
        overlaps.append(running.locked())
        with running:
            time.sleep(0.005)

    options = {"per_device_train_batch_size": 16, "max_tool_calling_iterations": 2, "per_device_eval_batch_size": 4}
    options |= {"eval_strategy": "steps", "eval_steps": 1}
    arguments = {"train_dataset": prompts(*list(REPLIES)[:8]), "eval_dataset": prompts("twice", "errors")}
    rig, ours, theirs = await scripted(), Recording(), Recording()
    trainer = await rig.train(options, reward_funcs=ours, tools=[adding(alone), fetch], **arguments)
    plain, rows = await asyncio.to_thread(
        plain_rows, rig.options, model=calling_model, reward_funcs=theirs, tools=[adding(), fetch], **arguments
    )
    assert by_prompt(ours) == by_prompt(theirs) and len(by_prompt(ours)) == 20
    delivered = await delivered_rows(rig)
    assert len(delivered) == 8 and delivered.items() <= rows.items()
    for name in ("tools/call_frequency", "tools/failure_frequency", "completions/mean_length"):
        for key in (name, f"eval_{name}"):
            assert logged(trainer, key) == pytest.approx(logged(plain, key)) and logged(trainer, key)[0] > 0
    assert overlaps and not any(overlaps)


async def test_a_result_may_have_images(scripted, tmp_path):
    from transformers import AutoProcessor
    from trl import add_response_schema

    from tests.support.vision import TOKENS_PER_IMAGE, noise, tiny_llava

    def look() -> list:
        """Take a picture."""
        return [{"type": "image", "image": noise(0, 20, 20).to_pil()}, {"type": "text", "text": "Here."}]

    model = str(tiny_llava(tmp_path / "llava"))
    processor, mark = AutoProcessor.from_pretrained(model), "<|vision_start|><|image_pad|><|vision_end|>"
    processor.chat_template = processor.tokenizer.chat_template = source_of("qwen3_vl")
    add_response_schema(processor)
    processor.chat_template = processor.tokenizer.chat_template = source_of("qwen3_vl").replace(mark, "<image>")
    processor.save_pretrained(model)
    rig, seen = await scripted(model), Recording()
    await rig.train({}, reward_funcs=seen, tools=[look], train_dataset=prompts("image"), processing_class=processor)
    _, (asked, result, answer), ids = by_prompt(seen)[0]
    assert asked["tool_calls"] and result == {"role": "tool", "name": "look", "content": look()}
    assert answer["content"] == "Red." and ids.count(processor.image_token_id) == TOKENS_PER_IMAGE


async def test_an_episode_that_a_killed_trainer_left_goes_on_at_once_and_costs_no_retry(scripted, monkeypatch):
    rig, seen = await scripted(scheduler={"retries": 0, "timeout": 600}), Recording()
    arguments = {"train_dataset": prompts("twice"), "reward_funcs": seen}
    with monkeypatch.context() as killed, pytest.raises(RollstreamError, match="the tool add raised SystemExit: 9"):
        killed.setattr(AgentSessions, "abandon", lambda *_: asyncio.sleep(0))
        await rig.train({}, tools=[adding(lambda a: sys.exit(9) if a == 3 else 0)], **arguments)
    assert await AgentSessions(rig.store.client).open_ids("any")

    # The tool's results are now others, so only the first replies can be kept.
    await rig.train({}, tools=[adding(lambda _: 10)], **arguments)
    results = [[message["content"] for message in row[1] if message["role"] == "tool"] for row in by_prompt(seen)]
    assert results == [["13", "17"]] * 2 and [len(group.experiences) for group in await rig.delivered()] == [2]
    assert sum("<tool_response>" not in text for text in rig.sampled) == 2


async def test_a_tool_that_needs_the_main_thread_is_refused(scripted):
    rig, timed = await scripted(), adding(lambda _: signal.signal(signal.SIGALRM, signal.SIG_DFL))
    with pytest.raises(InputError, match="not on the main thread"):
        await rig.train({}, tools=[timed], train_dataset=prompts("twice"))


@pytest.mark.parametrize("clash", [{"workflow": "chat"}, {"tools": ["math:sqrt"]}], ids=["workflow", "tools"])
def test_the_runs_own_workflow_or_tools_clash(toy, trl_trainer, calling_model, clash):
    path, _ = toy(engine={"model": calling_model}, sampling={"ignore_eos": False}, **clash)
    arguments = {"reward_funcs": Recording(), "train_dataset": prompts("none"), "tools": [fetch]}
    with pytest.raises(InputError, match=f"clashes with the trainer: {next(iter(clash))} is"):
        trl_trainer(model=calling_model, run=path, **arguments)


async def test_a_run_that_is_up_with_another_workflow_is_refused(trl_run, calling_model):
    rig = await trl_run(engine={"model": calling_model})
    with pytest.raises(InputError, match=r'needs "outside".*let the trainer start it'):
        await rig.train(model=calling_model, reward_funcs=Recording(), train_dataset=prompts("none"), tools=[fetch])


@pytest.mark.system
def test_a_script_with_no_main_guard_starts_its_run_and_calls_its_own_tool(calling_model, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "run.yaml").write_text("engine: {kind: transformers}\nrunners: {count: 1}\n")
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([sys.executable, "train.py", calling_model], cwd=tmp_path, env=environment, check=True, timeout=240)
    calls, completions, history = json.loads((tmp_path / "seen.json").read_text())
    results = [message for completion in completions for message in completion if message["role"] == "tool"]
    assert len(completions) == 16 and calls and results == [{"role": "tool", "name": "add", "content": "5"}] * calls
    assert sum(entry.get("tools/call_frequency", 0) for entry in history) * 8 == calls
    assert max(entry.get("sampling/sampling_logp_difference/max", 0) for entry in history) < 1e-3
