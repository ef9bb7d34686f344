"""Expert routes on vLLM, as far as a CPU allows. tests/gpu has the test of the routes themselves.

The CPU build captures no routes. So here they are added to its core's outputs, by the rule of its scheduler, and all
else is real: the model's layers, the outputs, the stops and the aborts.
"""

import asyncio
from collections import Counter

import numpy as np
import pytest

from rollstream.config.engine import EngineConfig
from rollstream.engines.vllm.resources import engine_config
from rollstream.engines.vllm.routes import RouteLayout
from rollstream.engines.vllm.setup import engine_arguments
from rollstream.errors import InputError, PermanentError
from rollstream.wire.experience import ROUTED_EXPERTS, TOP_IDS
from tests.engines.test_adapters import Q_PROJ, pair, save_adapter
from tests.support.conformance import ask, asking, ids
from tests.support.started import started
from tests.support.waiting import eventually

LAYOUT = RouteLayout(layers=[0, 2], experts=8, top_k=2)


def routes_at(start, end, dtype=np.uint8):
    """Return routes in vLLM's form that tell their place, for a model whose second layer is dense."""
    routes = (np.arange(start, end)[:, None, None] + [[0, 1], [0, 0], [3, 5]]) % 8
    routes[:, 1] = 0
    return routes.astype(dtype)


def test_routes_are_asked_of_a_gpu_and_refused_on_the_cpu_build():
    config = EngineConfig(kind="vllm", model="m", routed_experts=True)
    assert engine_arguments(config, False, ())["enable_return_routed_experts"]
    with pytest.raises(InputError, match=r"engine\.routed_experts: vLLM's CPU build returns no routes"):
        engine_arguments(config, True, ())
    config.args["enable_return_routed_experts"] = False
    with pytest.raises(InputError, match="must be true"):
        engine_arguments(config, False, config.args)


@pytest.mark.parametrize(("experts", "theirs", "ours"), [(256, np.uint8, np.uint8), (257, np.uint16, np.int16)])
def test_routes_lose_their_dense_layers_and_take_the_smallest_type(experts, theirs, ours):
    given = routes_at(3, 9, theirs)
    given[0, 0, 0] = experts - 1
    rows = RouteLayout([0, 2], experts, 2).rows(asking(ask(ids(6)), input_start=3), 4, [given[:4], given[4:]])
    assert rows.dtype == ours and rows.tolist() == given[:, [0, 2]].tolist()


@pytest.mark.parametrize(
    ("parts", "why"),
    [
        ([], "of shape"),
        ([routes_at(0, 10)], r"of shape \(10, 3, 2\), where 9 tokens"),
        ([routes_at(0, 9)[:, :2]], "of shape"),
        ([routes_at(0, 9)[..., :1]], "of shape"),
        ([routes_at(0, 8), 0 * routes_at(8, 9)], "not 2 different experts"),
        ([2 * routes_at(0, 9)], "out of 8"),
        ([routes_at(0, 9)[:, [0, 0, 2]]], "for other layers"),
    ],
)
def test_routes_that_do_not_fit_the_reply_or_the_model_are_an_error(parts, why):
    with pytest.raises(PermanentError, match=why):
        LAYOUT.rows(ask(ids(6)), 4, parts)


def add_routes(llm):
    """Give each output of the core the rows from its request's start, or from the last output's end."""
    starts, sampled = {}, Counter()
    add_request, process_outputs = llm.output_processor.add_request, llm.output_processor.process_outputs

    def adding(request, *args, **kwargs):
        starts[request.request_id] = request.sampling_params.routed_experts_prompt_start, len(request.prompt_token_ids)
        return add_request(request, *args, **kwargs)

    def processing(outputs, *args, **kwargs):
        for output in outputs:
            (start, length), before = starts[output.request_id], sampled[output.request_id]
            sampled[output.request_id] += len(output.new_token_ids)
            end = length + sampled[output.request_id] - 1
            output.routed_experts = routes_at(length + before - 1 if before else start, end)
        return process_outputs(outputs, *args, **kwargs)

    llm.output_processor.add_request, llm.output_processor.process_outputs = adding, processing
    return sampled


@pytest.mark.vllm
async def test_a_reply_has_a_row_for_each_token_read_through_stops_and_updates_in_flight(tmp_path):
    from tests.support.experts import save_tiny_moe

    model = save_tiny_moe(tmp_path / "model", mlp_only_layers=[1])
    async with started(model, "vllm", uses_adapters=True) as engine:
        with pytest.raises(ValueError, match="requires Model Runner V2"):  # The reason for our refusal still holds.
            engine_config({"model": str(model), "dtype": "float32", "enable_return_routed_experts": True})
        engine._routes = await RouteLayout.of(engine._llm)
        assert engine._routes == LAYOUT
        sampled = add_routes(engine._llm)

        async def generate(request):
            reply = await engine.generate(request)
            expected = routes_at(request.input_start, len(request.prompt) + len(reply) - 1)[:, [0, 2]]
            assert reply.input_arrays[ROUTED_EXPERTS].tolist() == expected.tolist()
            return reply

        running = asyncio.create_task(
            generate(asking(ask(ids(20), tokens=200, temperature=0, top_logprobs=3), input_start=7))
        )
        await eventually(lambda: sampled.total() > 2)
        await engine.load_adapter(save_adapter(tmp_path / "adapter", {Q_PROJ: pair(64, 64)}), 1, in_flight=True)
        reply = await running
        assert [version for *_, version in reply.spans] == [0, 1]
        assert reply.arrays[TOP_IDS][:, 0].tolist() == reply.ids.tolist()

        for adapters in (None, engine._adapters):  # Without them a reply takes another path.
            engine._adapters = adapters
            free = (await generate(ask(ids(9)))).ids.tolist()
            stopped = await generate(ask(ids(9), stop=(engine._llm.get_tokenizer().decode(free[3:6]),)))
            assert len(stopped) <= 6 and stopped.finish_reason == "stop"
            await generate(asking(ask(ids(9), tokens=1), input_start=8))
