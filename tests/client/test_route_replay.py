"""`rs.replay_routes` in tiny models of each family, with random routes that no router would choose."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import rollstream as rs
from rollstream.errors import InputError
from tests.support.conformance import ids
from tests.support.experts import EXPERTS, LAYERS, TOP_K, experts_run, mixtures, tiny_moe

pytestmark = pytest.mark.slow

LENGTHS = (9, 4, 14)


def renormalised(weights):
    return weights / weights.sum(-1, keepdim=True)


# Each family's weights for the chosen experts, given the router's logits, as its paper has them.
WEIGHTS = {
    "qwen3_moe": lambda logits, chosen: renormalised(logits.softmax(-1) * chosen),
    "mixtral": lambda logits, chosen: renormalised(logits.softmax(-1) * chosen),
    "olmoe": lambda logits, chosen: logits.softmax(-1) * chosen,
    "deepseek_v2": lambda logits, chosen: 2.5 * logits.softmax(-1) * chosen,
    "deepseek_v3": lambda logits, chosen: 2.5 * renormalised(logits.sigmoid() * chosen),
    "gpt_oss": lambda logits, chosen: logits.masked_fill(~chosen, -torch.inf).softmax(-1),
    "granitemoe": lambda logits, chosen: logits.masked_fill(~chosen, -torch.inf).softmax(-1),
    "gemma4_text": lambda logits, chosen: renormalised(logits.softmax(-1) * chosen),
}


def experiences(seed=0):
    made = []
    for length in LENGTHS:
        routes = np.random.default_rng([seed, length]).random((length - 1, LAYERS, EXPERTS)).argsort()[..., :TOP_K]
        tokens, arrays = ids(length, seed + length), {"routed_experts": routes.astype(np.uint8)}
        logprobs = np.zeros(length - 2, np.float32)
        made.append(
            rs.Experience(prompt_ids=tokens[:2], response_ids=tokens[2:], logprobs=logprobs, input_arrays=arrays)
        )
    return made


def inputs_of(batch):
    return {name: batch[name] for name in ("input_ids", "attention_mask", "position_ids") if name in batch}


def loss_of(model, batch):
    logprobs = model(**inputs_of(batch), use_cache=False).logits[:, :-1].log_softmax(-1)
    return logprobs.gather(-1, batch["input_ids"][:, 1:, None])[..., 0][batch["action_mask"][:, 1:]].mean()


def routers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


def gradients(model):
    found = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
    model.zero_grad()
    return found


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("family", WEIGHTS)
def test_the_recorded_experts_run_with_the_weights_of_the_models_own_router(family, packed):
    model, batch, logits = tiny_moe(family), rs.collate(experiences(), packed=packed), []
    before = loss_of(model, batch)
    for router in routers(model):
        if family == "gemma4_text":
            router.proj.register_forward_hook(lambda _, args, output: logits.append(output))
        else:
            router.register_forward_hook(
                lambda gate, args, _: logits.append(
                    torch.nn.functional.linear(args[0].flatten(0, -2), gate.weight, getattr(gate, "bias", None))
                )
            )
    with rs.replay_routes(model, batch), mixtures(model) as weights:
        loss = loss_of(model, batch)
    loss.backward()

    recorded = batch["routed_experts"].flatten(0, 1).long()
    has_route = recorded.flatten(1).any(1)
    assert has_route.sum() == sum(LENGTHS) - len(LENGTHS) and len(weights) == LAYERS
    for layer, (found, given) in enumerate(zip(weights, logits, strict=True)):
        chosen = torch.nn.functional.one_hot(recorded[:, layer], EXPERTS).any(1)
        torch.testing.assert_close(found[has_route], WEIGHTS[family](given, chosen)[has_route], atol=1e-4, rtol=0)
        if not family.startswith("deepseek"):  # Its groups and biases count too.
            own, ran = (each[~has_route].topk(TOP_K).indices.sort().values for each in (given, found))
            assert torch.equal(own, ran)
    assert all(weight.grad.abs().max() > 0 for router in routers(model) for weight in router.parameters())
    assert loss != before and loss_of(model, batch) == before


@pytest.mark.parametrize("family", WEIGHTS)
def test_a_models_own_routes_change_neither_its_output_nor_its_gradients(family):
    model, batch = tiny_moe(family), rs.collate(experiences())
    logits, routes = experts_run(model, **inputs_of(batch))
    for row, length in enumerate(LENGTHS):
        batch["routed_experts"][row, : length - 1] = routes[row, : length - 1]
    loss_of(model, batch).backward()
    expected = gradients(model)
    with rs.replay_routes(model, batch):
        torch.testing.assert_close(model(**inputs_of(batch)).logits, logits)
        loss_of(model, batch).backward()
    torch.testing.assert_close(gradients(model), expected)


def replayed_loss(model, batch):
    with rs.replay_routes(model, batch):
        return loss_of(model, batch)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4_text"])
def test_transformers_checkpointing_recomputes_with_each_batchs_routes_wherever_backward_runs(family, reentrant):
    model, (first, second) = tiny_moe(family).train(), (rs.collate(experiences(seed)) for seed in (0, 1))
    (replayed_loss(model, first) + replayed_loss(model, second)).backward()
    expected = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    (replayed_loss(model, first) + replayed_loss(model, second)).backward()
    torch.testing.assert_close(gradients(model), expected)

    earlier = replayed_loss(model, first)
    with rs.replay_routes(model, second):
        earlier.backward()
        loss_of(model, second).backward()
    torch.testing.assert_close(gradients(model), expected)
    loss_of(model, first).backward()
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.model.layers.modules())


@pytest.mark.parametrize("how", ["REENTRANT", "NO_REENTRANT"])
def test_other_checkpointing_replays_inside_the_block_and_is_refused_after_it(how):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper

    model, batch, other = tiny_moe().train(), rs.collate(experiences()), rs.collate(experiences(1))
    replayed_loss(model, batch).backward()
    expected = gradients(model)
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = checkpoint_wrapper(layer, CheckpointImpl[how])
    for around in (nullcontext(), rs.replay_routes(model, other)):
        loss = replayed_loss(model, batch)
        with pytest.raises(InputError, match=r"call backward\(\) inside"), around:
            loss.backward()
    model.zero_grad()
    with rs.replay_routes(model, batch):
        loss_of(model, batch).backward()
    torch.testing.assert_close(gradients(model), expected)


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def flat_sharded(model):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    block = model.model.layers[0].mlp
    policy = ModuleWrapPolicy({type(block), type(block.experts)})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))


def adapted(model):
    from tests.support.tiny import with_lora

    return with_lora(model, ["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj", "gate.weight"])


def replay_in_each_wrapper(rank, store):
    torch.distributed.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=1)
    model, batch = tiny_moe(), rs.collate(experiences())
    expected = replayed_loss(model, batch)
    model.gradient_checkpointing_enable()
    for wrap in (torch.nn.parallel.DistributedDataParallel, sharded, flat_sharded, adapted):
        wrapped = wrap(copy.deepcopy(model)).train()
        loss = replayed_loss(wrapped, batch)
        loss.backward()
        assert torch.isclose(loss, expected, atol=1e-5), wrap
        assert any(each.grad is not None for each in wrapped.parameters()), wrap
    torch.distributed.destroy_process_group()


@pytest.mark.system
def test_a_wrapped_model_replays_too(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # gloo's threads can outlive their process group, and would crash every child that a later test's scorer forks.
    torch.multiprocessing.spawn(replay_in_each_wrapper, (tmp_path / "store",))


def test_the_padding_row_of_a_rank_with_no_experience_has_no_route():
    model, batch = tiny_moe(), rs.MicroBatch([], False, experiences()[0]).to_torch()
    expected = model(**inputs_of(batch)).logits
    with rs.replay_routes(model, batch):
        assert torch.equal(model(**inputs_of(batch)).logits, expected)


def test_a_batch_that_does_not_fit_is_refused_with_the_cause():
    model, batch = tiny_moe(), rs.collate(experiences())
    routes, expected = batch["routed_experts"], loss_of(model, batch)
    for changed, why in [
        ({"routed_experts": None}, "set `engine.routed_experts: true`"),
        ({"routed_experts": routes[:, :-1]}, r"shape \(3, 13, 3, 2\).* need integers of shape \(3, 14, 3, top_k\)"),
        ({"routed_experts": routes[:, :, 1:]}, "the model's 3 layers with experts"),
        ({"routed_experts": routes[..., :1]}, "to 2 experts each, and the batch has 42 tokens with 1 each"),
        ({"routed_experts": routes.float()}, "need integers"),
        ({"routed_experts": routes + 1}, "not among the 8"),
        ({"routed_experts": routes * 0}, "twice"),
        ({"attention_mask": None}, "where its sequences end"),
    ]:
        with pytest.raises(InputError, match=why):
            replayed_loss(model, {name: value for name, value in (batch | changed).items() if value is not None})
    for call, why in [
        (lambda: model(batch["input_ids"][:, :-1]), "routes 39 tokens"),
        (lambda: model(batch["input_ids"].flip(0)), "on other ids"),
        (lambda: tiny_moe()(batch["input_ids"]), "did not call the model"),
    ]:
        with pytest.raises(InputError, match=why), rs.replay_routes(model, batch):
            call()
    assert loss_of(model, batch) == expected


def test_a_model_that_cannot_follow_is_refused_by_name(tiny_model):
    from tests.support.tiny import load_tiny_model

    for model, why in [
        (load_tiny_model(tiny_model), "LlamaForCausalLM has no module called `experts`"),
        (tiny_moe("phimoe"), r"PhimoeSparseMoeBlock\): its router does not pick its experts with torch.topk"),
        (tiny_moe("longcat_flash"), r"LongcatFlashMoE\) cannot be read"),
        (tiny_moe("llama4_text"), r"Llama4TextMoe\) cannot be read"),
    ]:
        with pytest.raises(InputError, match=why):
            replayed_loss(model, rs.collate(experiences()))
