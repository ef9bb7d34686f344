"""Expert routes on the transformers engine, from its batch to a trainer that replays them."""

import asyncio
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import rollstream as rs
from rollstream.engines.chunks import PartialReply
from rollstream.errors import InputError
from rollstream.wire.tokens import Tokens
from tests.support.conformance import ask, asking, ids
from tests.support.experts import LAYERS, TOP_K, experts_run, save_tiny_moe
from tests.support.started import started
from tests.support.tiny import load_tiny_model
from tests.support.vision import VisionReference, noise, without_video_processors

pytestmark = pytest.mark.slow

FURTHER = ["mixtral", "gpt_oss", "olmoe", "granitemoe", "gemma4_text"]


def routes_of(model, request, reply):
    """Return the routes that a plain forward pass gives the rows of a reply."""
    tokens = torch.tensor(np.concatenate([request.prompt, reply.ids[:-1]])[None]).long()
    return experts_run(model, tokens)[1][0, request.input_start :].numpy()


def recorded(reply):
    return np.sort(reply.input_arrays["routed_experts"])


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "deepseek_v3", *(pytest.param(each, marks=pytest.mark.system) for each in FURTHER)]
)
async def test_each_row_of_a_shared_batch_gets_its_own_routes(family, tmp_path):
    model = load_tiny_model(save_tiny_moe(tmp_path, family))
    cases = [(20, 0, 9), (20, 7, 3), (20, 19, 14), (1, 0, 12), (33, 4, 1), (6, 0, 20)]
    requests = [asking(ask(ids(n), seed, tokens), input_start=start) for seed, (n, start, tokens) in enumerate(cases)]
    async with started(tmp_path, routed_experts=True, args={"max_batch": 4}) as engine:
        replies, _ = await asyncio.gather(asyncio.gather(*map(engine.generate, requests)), engine.score(ids(9)))
    for request, reply in zip(requests, replies, strict=True):
        assert recorded(reply).dtype == np.uint8
        np.testing.assert_array_equal(recorded(reply), routes_of(model, request, reply))


@pytest.mark.parametrize(("experts", "dtype"), [(256, np.uint8), (257, np.int16)])
async def test_routes_have_the_smallest_integer_type(experts, dtype, tmp_path):
    sizes = {"num_experts": experts, "num_experts_per_tok": experts, "moe_intermediate_size": 4, "num_hidden_layers": 1}
    async with started(save_tiny_moe(tmp_path, **sizes), routed_experts=True) as engine:
        routes = recorded(await engine.generate(ask(ids(1), tokens=1)))
    assert (routes.dtype, routes.tolist()) == (dtype, [[list(range(experts))]])


async def test_a_model_whose_routes_cannot_be_read_is_refused_at_start(tiny_model, tmp_path):
    for folder, why in [
        (tiny_model, "LlamaForCausalLM has no"),
        (save_tiny_moe(tmp_path, "llama4_text"), "Llama4Text"),
    ]:
        with pytest.raises(InputError, match=f"engine.routed_experts: .*{why}"):
            async with started(folder, routed_experts=True):
                pass


async def test_a_preempted_reply_keeps_the_routes_that_it_had(tmp_path):
    old, new = (save_tiny_moe(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    request, chunks, begun = asking(ask(ids(9), tokens=80), chunk_tokens=3), [], asyncio.Event()
    async with started(old, routed_experts=True) as engine:
        running = asyncio.create_task(engine.generate(request, lambda chunk: (chunks.append(chunk), begun.set())))
        await begun.wait()
        await engine.load(new, 1)
        reply = await running
    (_, sampled, _), _ = reply.spans
    before, after = (routes_of(load_tiny_model(folder), request, reply) for folder in (old, new))
    read = len(request.prompt) + sampled - 1
    assert (before[:read] != after[:read]).any()
    np.testing.assert_array_equal(recorded(reply), np.concatenate([before[:read], after[read:]]))
    sent = Tokens.join(chunks)
    np.testing.assert_array_equal(recorded(sent), recorded(reply)[: len(request.prompt) + len(sent) - 1])


async def test_routes_and_top_k_survive_a_reply_that_resumes_midway_and_ends_at_a_stop_string(tmp_path):
    model = load_tiny_model(save_tiny_moe(tmp_path))
    request, chunks = asking(ask(ids(9), tokens=30, top_logprobs=3), chunk_tokens=2, input_start=4), []
    async with started(tmp_path, routed_experts=True) as engine:
        await engine.generate(request, chunks.append)
        free = await engine.generate(PartialReply(request, chunks[:3]).remaining())
        stopping = ask(ids(9), tokens=30, top_logprobs=3, stop=(engine._tokenizer.inner.decode(free.ids[5:10]),))
        partial = PartialReply(asking(request, sampling=stopping.sampling), chunks[:3])
        partial.add(await engine.generate(partial.remaining()))
    reply = partial.joined()
    assert (reply.ids[6:].tolist(), reply.finish_reason) == (free.ids[:10].tolist(), "stop")
    np.testing.assert_array_equal(recorded(reply), routes_of(model, request, reply))
    with torch.no_grad():
        top = model(torch.tensor([[*request.prompt, *reply.ids]]).long()).logits[0, 8:-1].log_softmax(-1).topk(3)
    np.testing.assert_array_equal(reply.arrays["top_ids"], top.indices)
    np.testing.assert_allclose(reply.arrays["top_logprobs"], top.values, atol=1e-3)


async def test_the_tokens_of_an_image_have_routes_that_replay(tmp_path):
    with without_video_processors():
        reference = VisionReference(tmp_path, "qwen3_vl_moe")
        request = reference.ask("see @ here", noise(0, 48, 16))
        async with started(tmp_path, routed_experts=True) as engine:
            reply = await engine.generate(request)
    sampled = {"response_ids": reply.ids, "logprobs": reply.logprobs, "input_arrays": reply.input_arrays}
    experience = rs.Experience(prompt_ids=request.prompt, media=request.media, **sampled)
    batch = rs.collate([experience], processor=reference.processor)
    _, own = experts_run(reference.model, batch["input_ids"], **batch["media"])
    np.testing.assert_array_equal(own[0, :-1], recorded(reply))

    batch["routed_experts"][0, :-1] = (own[0, :-1] + 1) % 8
    with rs.replay_routes(reference.model, batch):
        _, ran = experts_run(reference.model, batch["input_ids"], **batch["media"])
    assert torch.equal(ran[0, :-1], batch["routed_experts"][0, :-1].long().sort().values)


WORKFLOW = """
async def solve(task, ctx):
    chat = ctx.chat(task.messages)
    for turn in range(3):
        reply = await chat.generate()
        if turn < 2:
            chat.add("tool", f"the reply has {len(reply.text)} letters")
    return chat.experience(reward=0)
"""


async def sampled_groups(rig, tmp_path, dtype, tasks):
    """Return the model's folder, and groups of three turns with tool output. Most turns end at a stop string."""
    folder = save_tiny_moe(tmp_path / "model")
    (tmp_path / "moe_flow.py").write_text(WORKFLOW)
    engine = {"kind": "transformers", "model": str(folder), "routed_experts": True, "args": {"dtype": dtype}}
    sampling = {"max_tokens": 24, "stop": ["a", "b", "c"], "top_logprobs": 4}
    running = await rig(engine=engine, sampling=sampling, workflow="moe_flow.py:solve", runners={"count": 1})
    questions = [rs.Task(id=str(number), prompt=f"{number} is?", n=4) for number in range(tasks)]
    status = await running.roll(questions, batch_id="fixed")  # The seeds derive from the id of the batch.
    assert status.outcomes["delivered"] == tasks
    return folder, await running.delivered()


def compare(model, batch, replay):
    """Return the share of the trainer's routes that differ from the batch's, and the gaps of its top logprobs."""
    inputs = {name: batch[name] for name in ("attention_mask", "position_ids") if name in batch}
    with rs.replay_routes(model, batch) if replay else nullcontext():
        logits, ran = experts_run(model, batch["input_ids"], **inputs)
    routes = batch["routed_experts"]
    differs = (ran != routes.sort().values).any(-1)[routes.flatten(2).bool().any(-1)]
    wanted, delivered = (
        torch.cat([batch[one][:, 1:, None], batch[top][:, 1:]], -1)
        for one, top in (("input_ids", "top_ids"), ("logprobs", "top_logprobs"))
    )
    gaps = logits[:, :-1].float().log_softmax(-1).gather(-1, wanted) - delivered
    return differs, gaps[batch["action_mask"][:, 1:]].abs()


async def test_a_run_delivers_the_routes_and_the_top_k_of_every_turn(rig, tmp_path):
    folder, groups = await sampled_groups(rig, tmp_path, "float32", 2)
    experiences = [each for group in groups for each in group.experiences]
    assert all(
        each.input_arrays["routed_experts"].shape == (len(each.tokens) - 1, LAYERS, TOP_K) for each in experiences
    )
    assert all((~each.action_mask).sum() > 40 for each in experiences)
    assert sum(each.action_mask.sum() for each in experiences) < len(experiences) * 3 * 20
    for packed in (False, True):
        differs, gaps = compare(load_tiny_model(folder), rs.collate(groups, packed=packed), replay=False)
        assert len(differs) == sum(len(each.tokens) - 1 for each in experiences)
        assert not differs.any() and gaps.max() < 1e-3


async def test_the_trainers_routes_differ_from_those_of_bf16_sampling_without_replay_and_not_with_it(rig, tmp_path):
    folder, groups = await sampled_groups(rig, tmp_path, "bfloat16", 4)
    model = load_tiny_model(folder, "bfloat16").float()
    for packed in (False, True):
        batch = rs.collate(groups, packed=packed)
        (plain, plain_gaps), (replayed, gaps) = (compare(model, batch, replay) for replay in (False, True))
        for name, differs, gap in (("without", plain, plain_gaps[:, 0]), ("with", replayed, gaps[:, 0])):
            print(
                f"{name} replay: {differs.sum()} of {differs.numel()} routes differ; over {len(gap)} sampled tokens, "
                f"the mean logprob gap is {gap.mean():.4f} and the largest {gap.max():.3f}"
            )
        assert plain.sum() > 10 and not replayed.any()
        assert gaps.mean() < plain_gaps.mean() and gaps.max() < plain_gaps.max()
