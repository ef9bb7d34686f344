"""Native LoRA in the engines that have a model, against peft's forward pass."""

import asyncio
import copy
import gc
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import pytest_asyncio

from rollstream.engines.protocol import Constraint
from rollstream.errors import InputError
from rollstream.wire.tokens import Tokens
from tests.support.conformance import ask, asking, ids
from tests.support.started import started
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

KINDS = [pytest.param("transformers", marks=pytest.mark.slow), pytest.param("vllm", marks=pytest.mark.vllm)]
Q_PROJ = "model.layers.0.self_attn.q_proj"


def save_adapter(folder, matrices, **settings):
    """Write an adapter as a publication holds it, given A and B for each layer."""
    from safetensors.torch import save_file

    folder.mkdir()
    tensors = {
        f"base_model.model.{name}.lora_{letter}.weight": matrix.contiguous()
        for name, pair in matrices.items()
        for letter, matrix in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    rank, targets = len(next(iter(tensors.values()))), sorted({name.rpartition(".")[2] for name in matrices})
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets} | settings
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def matrices_of(model, rename=lambda name: name):
    return {
        rename(name): (layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data * 2)
        for name, layer in model.base_model.model.named_modules()
        if hasattr(layer, "lora_A")
    }


def pair(inputs, outputs, rank=4):
    import torch

    return torch.ones(rank, inputs), torch.ones(outputs, rank)


class Served:
    """An engine that takes adapters, with a peft model for each version."""

    def __init__(self, engine, folder, scratch, rename=lambda name: name):
        from tests.support.tiny import load_tiny_model, with_lora

        self.engine, self.kind, self.scratch, self._rename = engine, engine.config.kind, scratch, rename
        self.models = [with_lora(load_tiny_model(folder))]
        self.long = 120 if self.kind == "vllm" else 250
        """The length of a reply that outlasts a few updates."""

    @property
    def version(self):
        return len(self.models) - 1

    def next_adapter(self):
        from tests.support.tiny import perturb

        self.models.append(perturb(copy.deepcopy(self.models[-1]), len(self.models), spread=0.05))
        return save_adapter(self.scratch / str(self.version), matrices_of(self.models[-1], self._rename))

    async def update(self, in_flight=False):
        await self.engine.load_adapter(folder := self.next_adapter(), self.version, in_flight)
        shutil.rmtree(folder)

    def assert_exact(self, request, reply):
        from tests.support.tiny import forward_logprobs

        tokens = [*request.prompt, *reply.ids]
        assert sum(end - start for start, end, _ in reply.spans) == len(reply) == request.sampling.max_tokens
        for start, end, version in reply.spans:
            expected = forward_logprobs(self.models[version], tokens, len(request.prompt))
            np.testing.assert_allclose(reply.logprobs[start:end], expected[start:end], atol=1e-3, rtol=0)

    async def assert_current(self):
        """Assert that a new reply and a score are those of the last adapter, and unlike those of the one before."""
        from tests.support.tiny import forward_logprobs

        reply = await self.engine.generate(request := ask(ids(300)))
        assert reply.spans == [(0, 12, self.version)]
        self.assert_exact(request, reply)
        scores = await self.engine.score(tokens := ids(40))
        np.testing.assert_allclose(scores, forward_logprobs(self.models[-1], tokens, 1), atol=1e-3, rtol=0)
        if self.version:
            assert np.abs(scores - forward_logprobs(self.models[-2], tokens, 1)).max() > 0.02

    async def held(self):
        """Return how many adapters the engine holds."""
        if self.kind == "vllm":
            return len(await self.engine._llm.list_loras())
        from rollstream.engines.transformers.adapters import Adapter

        await self.engine.ping()
        # Earlier tests of this process may have left adapters of other engines.
        layers = set(self.engine._model.modules())
        return sum(type(each) is Adapter and not layers.isdisjoint(each._matrices) for each in gc.get_objects())

    async def stream(self, request):
        """Start a request, and return its task and its chunks once it has a first chunk."""
        chunks = []
        task = asyncio.create_task(self.engine.generate(asking(request, chunk_tokens=4), chunks.append))
        await eventually(lambda: chunks or task.done())
        return task, chunks


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=KINDS)
async def served(request, tmp_path_factory):
    from tests.support.tiny import save_tiny_model

    # The checkpoint is in bfloat16, and the engine computes in float32 so that a tiny update can be measured.
    folder = save_tiny_model(tmp_path_factory.mktemp("dense"), architecture="dense", dtype="bfloat16")
    args = {"vllm": {"max_loras": 2, "max_lora_rank": 8}}.get(request.param, {})
    async with started(folder, request.param, uses_adapters=True, args=args, colocate=True) as engine:
        yield Served(engine, folder, tmp_path_factory.mktemp("adapters"))
    assert not list(Path(tempfile.gettempdir()).glob(f"rollstream-adapter-*{os.getpid():06x}"))


async def test_each_adapter_replaces_the_last_also_for_a_cached_prompt_and_after_a_sleep(served):
    await served.assert_current()
    for _ in range(2):
        await served.update()
        await served.assert_current()
    await served.engine.sleep()
    await served.engine.wake()
    await served.assert_current()


async def test_running_requests_finish_on_their_own_adapter_which_is_then_released(served):
    await served.update()
    old, requests = served.version, [ask(ids(9, n), n, tokens=served.long) for n in range(3)]
    whole = asyncio.create_task(served.engine.generate(requests[0]))
    first, chunks = await served.stream(requests[1])
    await served.update()
    second, _ = await served.stream(requests[2])
    assert not first.done() and await served.held() == 2
    await served.update()  # This is more versions than vLLM has slots.
    await served.assert_current()
    for request, task, version in zip(requests, (whole, first, second), (old, old, old + 1), strict=True):
        assert (await task).spans == [(0, served.long, version)]
        served.assert_exact(request, await task)
    assert {version for chunk in chunks for *_, version in chunk.spans} == {old}
    await assert_holds_one(served)


async def assert_holds_one(served):
    async def holds_one():
        return await served.held() == 1

    await eventually(holds_one)


async def test_an_adapter_is_released_when_its_last_request_is_cancelled_or_meets_a_stop_string(served):
    await served.update()
    cancelled, _ = await served.stream(ask(ids(9), tokens=served.long))
    await served.update()
    cancelled.cancel()
    stopped = asyncio.create_task(served.engine.generate(ask(ids(9), tokens=served.long, stop=("a", "b"))))
    await served.update()
    assert (await stopped).finish_reason == "stop"
    await assert_holds_one(served)
    await served.assert_current()


async def test_in_flight_running_requests_move_to_the_new_adapter(served):
    old, requests = served.version, [ask(ids(9, n), n, tokens=served.long) for n in range(2)]
    constrained = asking(ask(ids(9), 0, served.long, False), constraint=Constraint(regex="[a-c]{450}"))
    matching, _ = await served.stream(constrained)
    whole = asyncio.create_task(served.engine.generate(requests[0]))
    streamed, chunks = await served.stream(requests[1])
    await served.update(in_flight=True)
    await eventually(lambda: chunks[-1].spans[-1][2] == old + 1)
    await served.update(in_flight=True)
    for request, task in zip(requests, (whole, streamed), strict=True):
        assert [version for *_, version in (await task).spans] == [old, old + 1, old + 2]
        served.assert_exact(request, await task)
    sent = Tokens.join(chunks)
    start = (await streamed)[: len(sent)]
    assert (sent.ids.tolist(), sent.spans) == (start.ids.tolist(), start.spans)
    # vLLM cannot enter a grammar midway, so there this reply ends on the adapter that it began with.
    assert [version for *_, version in (await matching).spans] == [old, old + 1, old + 2][
        : 1 if served.kind == "vllm" else 3
    ]


async def test_an_adapter_that_would_apply_only_in_part_is_refused_and_changes_nothing(served, tmp_path):
    good = {Q_PROJ: pair(64, 64)}
    cases = [
        (good | {"model.layers.7.self_attn.q_proj": pair(64, 64)}, {}, r"layers\.7\.self_attn\.q_proj.*target_modules"),
        (good | {"model.embed_tokens": pair(48, 64)}, {}, r"embed_tokens.*target_modules"),
        (good | {"model.layers.1.self_attn.q_proj": pair(64, 64, rank=2)}, {}, "not one of a pair .* of rank 4"),
        (good, {"lora_alpha": 8}, "scaling"),
        ({Q_PROJ: pair(128, 64)}, {}, "shape|vLLM refuses"),
    ]
    if served.kind == "vllm":
        cases.append(({Q_PROJ: pair(64, 64, rank=16)}, {}, r"rank 16.* at most 8: raise engine\.args\.max_lora_rank"))
        cases.append((good | {"lm_head": pair(64, 48)}, {}, "lm_head.*target_modules"))
    await served.update()
    for number, (matrices, settings, why) in enumerate(cases):
        with pytest.raises(InputError, match=why):
            await served.engine.load_adapter(save_adapter(tmp_path / str(number), matrices, **settings), 99, True)
    with pytest.raises(InputError, match="holds no adapter"):
        await served.engine.load_adapter(tmp_path, 99, False)
    await served.assert_current()
    await assert_holds_one(served)


async def test_an_update_that_merging_into_bfloat16_would_round_away_is_served(served, tmp_path):
    import torch

    model, tokens = copy.deepcopy(served.models[0]).double(), torch.tensor(ids(200).tolist())
    scores, exact = [], []
    for size in (0, 1e-6):
        for layer in model.modules():
            if hasattr(layer, "lora_A"):
                a, b = layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data
                b.normal_(generator=torch.Generator().manual_seed(0))
                b *= size / (2 * b @ a).std()
                weight = layer.base_layer.weight
                assert ((weight + 2 * b @ a).bfloat16() == weight).float().mean() > 0.99
        matrices = {name: (a.float(), b.float()) for name, (a, b) in matrices_of(model).items()}
        await served.engine.load_adapter(save_adapter(tmp_path / str(size), matrices), 99, False)
        scores.append(await served.engine.score(tokens.numpy().astype(np.int32)))
        with torch.no_grad():
            exact.append(model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0].numpy())
    await served.update()
    wanted = exact[1] - exact[0]
    assert np.abs(scores[1] - scores[0] - wanted).mean() < np.abs(wanted).mean() / 5


# How each checkpoint spells what is `model.language_model.` in memory.
VLMS = {"gemma3_vlm": "language_model.model.", "qwen2_5_vl": "model.", "qwen3_5": "model.language_model."}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", VLMS)
async def test_a_vlm_takes_an_adapter_under_the_names_of_its_checkpoint(architecture, tmp_path):
    from tests.support.tiny import save_tiny_model

    folder = save_tiny_model(tmp_path / "model", architecture=architecture)
    async with started(folder, uses_adapters=True) as engine:
        served = Served(
            engine, folder, tmp_path, lambda name: name.replace("model.language_model.", VLMS[architecture])
        )
        await served.update()
        await served.assert_current()
