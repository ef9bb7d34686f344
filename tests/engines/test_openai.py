"""The openai engine against servers that misbehave. The conformance suite runs it against a real `vllm serve`."""

import asyncio
import os
from types import SimpleNamespace

import aiohttp
import msgspec
import numpy as np
import pytest
from aiohttp import web

from rollstream.config import load_config
from rollstream.config.engine import EngineConfig
from rollstream.engines.capabilities import SETTINGS, Capabilities
from rollstream.engines.protocol import Constraint, Request
from rollstream.engines.registry import make_engine
from rollstream.engines.watchdog import Watchdog
from rollstream.errors import InputError, PermanentError, RollstreamError
from rollstream.wire import Sampling
from tests.support.started import started
from tests.support.waiting import eventually

KEY = "sk-do-not-print"
GOOD = {"token_ids": [4, 5], "logprobs": {"token_logprobs": [0.0, 0.0]}, "finish_reason": "length"}


def ask(**sampling):
    return Request(np.array([3], np.int32), Sampling(2, **sampling), 0)


def answering(choice=None, *, status=200, text=None):
    async def handle(_):
        return web.Response(status=status, text=text) if text else web.json_response({"choices": [choice]})

    return handle


@pytest.fixture
async def server(tmp_path, monkeypatch):
    """Run a mock server. Set `complete` to its completions handler, and `label` to enable vLLM's weight routes."""
    (tmp_path / "tokenizer_config.json").write_text("{}")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    state = SimpleNamespace(complete=answering(GOOD), label=None, device="cuda", length=64, calls=[], engines=[])
    state.model = {}

    async def handle(request):
        state.calls.append(request.path)
        if request.headers.get("Authorization") != f"Bearer {KEY}":
            return web.Response(status=401, text=f"bad key {request.headers.get('Authorization')}")
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "m", "max_model_len": state.length}]})
        if request.path == "/v1/completions":
            return await state.complete(request)
        if state.label is None:
            raise web.HTTPNotFound
        if request.path == "/update_weight_version":
            state.label = (await request.json())["new_version"]
        settings = {
            "model_config": {"quantization": None} | state.model,
            "load_config": {"load_format": "auto"},
            "parallel_config": {"enable_eplb": False},
            "device_config": {"device": state.device},
        }
        return web.json_response({"weight_version": state.label, "vllm_config": settings, "results": [None]})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()

    async def start(name="m", model=tmp_path):
        url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        config = EngineConfig(kind="openai", url=url, model=str(model), args={"served_name": name})
        state.engines.append(make_engine(config))
        state.capabilities = Capabilities("openai", await state.engines[-1].start())
        return state.engines[-1]

    state.start, state.stop = start, runner.cleanup
    yield state
    for engine in state.engines:
        await engine.close()
    await runner.cleanup()


@pytest.mark.parametrize(
    ("complete", "why"),
    [
        (answering({"text": "hello", "finish_reason": "length"}), "returns no token ids, and text encoded again"),
        (answering(GOOD | {"logprobs": None}), "a logprob for each token"),
        (answering(GOOD | {"logprobs": {"token_logprobs": [0.0, None]}}), "a logprob for each token"),
        (answering(GOOD | {"logprobs": {"token_logprobs": [0.0, -9999.0]}}), "the logprob -9999"),
        (answering(GOOD | {"prompt_token_ids": [1, 2]}), "changed the prompt"),
        (answering(status=400, text="prompt must be a string"), "must be a string.* take and return token ids"),
        (answering(text="<html>"), "does not answer in JSON"),
        (answering(text="{}"), "does not answer with a completion"),
    ],
)
async def test_a_server_that_is_not_token_exact_is_refused_at_the_start(server, complete, why):
    server.complete = complete
    with pytest.raises(InputError, match=why):
        await server.start()


async def test_errors_name_the_config_key_to_set(server):
    with pytest.raises(InputError, match=r"serves 'm', not 'other': set engine\.args\.served_name"):
        await server.start("other")
    server.length = None
    with pytest.raises(InputError, match=r"set engine\.max_length"):
        await server.start()


async def test_logprobs_from_before_the_temperature_serve_only_where_it_changes_nothing(server):
    server.complete = answering(GOOD | {"logprobs": {"token_logprobs": [-1.0, -2.0]}})
    engine = await server.start()
    for request in (ask(), ask(temperature=0, top_k=5, min_p=0.1), ask(stop=("x",))):
        server.capabilities.check_request(request)
        assert (await engine.generate(request)).logprobs.tolist() == [-1, -2]
    reshaping = [{"temperature": 0.7}, {"top_k": 5}, {"top_p": 0.9}, {"min_p": 0.1}]
    for request in (
        *(ask(**sampling) for sampling in reshaping),
        ask(temperature=0, repetition_penalty=1.1),
        msgspec.structs.replace(ask(), constraint=Constraint(regex="a")),
    ):
        with pytest.raises(PermanentError, match="--logprobs-mode processed_logprobs"):
            server.capabilities.check_request(request)


async def test_tokens_that_tie_for_the_likeliest_are_not_taken_for_raw_logprobs(server):
    server.complete = answering(GOOD | {"logprobs": {"token_logprobs": [0.0, -np.log(2)]}})
    await server.start()
    assert "temperature" in server.capabilities


@pytest.mark.parametrize(
    ("choice", "sampling", "why"),
    [
        ({"logprobs": {"token_logprobs": [-9999.0, -1.0]}}, {}, "the logprob -9999"),
        ({"token_ids": [9, 5]}, {}, "does not stop at one of the request's stop tokens"),
        ({"finish_reason": "stop"}, {"ignore_eos": True}, "though `ignore_eos` is set"),
        ({"token_ids": [4, 5, 6], "logprobs": {"token_logprobs": [0, 0, 0]}}, {}, "max_tokens is 2"),
    ],
)
async def test_a_reply_that_breaks_its_request_is_an_error(server, choice, sampling, why):
    engine = await server.start()
    server.complete = answering(GOOD | choice)
    with pytest.raises(InputError, match=why):
        await engine.generate(msgspec.structs.replace(ask(**sampling), stop_ids=(9,)))
    engine.check()


@pytest.mark.parametrize("top", [None, {"4": 0.0, "7": -9.0}, {"token_id:4": 0.0}])
async def test_a_server_that_gives_no_top_k_by_token_id_lacks_the_capability(server, top):
    server.complete = answering(GOOD | {"logprobs": {"token_logprobs": [0.0, 0.0], "top_logprobs": [top, top]}})
    await server.start()
    with pytest.raises(PermanentError, match=r"'top_logprobs'.*does not give them by token id"):
        server.capabilities.check_request(ask(top_logprobs=2))
    assert "score_top_logprobs" not in server.capabilities


@pytest.mark.vllm
async def test_more_top_logprobs_than_a_real_server_allows_name_its_option(vllm_url, tiny_model):
    async with started(tiny_model, "openai", url=vllm_url, args={"api_key_env": "SERVER_KEY"}) as engine:
        for too_many in (engine.generate(ask(top_logprobs=21)), engine.score(np.array([3, 4], np.int32), 21)):
            with pytest.raises(PermanentError, match=r"max allowed: 20.*raise its --max-logprobs"):
                await too_many


async def test_a_score_of_minus_9999_is_an_error(server):
    engine = await server.start()
    last = {"top_logprobs": [{"token_id:5": -1.0}]}
    given = [None, {"4": {"logprob": -9999.0}}, {"5": {"logprob": -1.0}}]
    server.complete = answering({"prompt_logprobs": given, "logprobs": last})
    with pytest.raises(PermanentError, match="the logprob -9999"):
        await engine.score(np.array([3, 4, 5], np.int32))


@pytest.mark.slow
async def test_a_server_that_ignores_a_constraint_is_found_out(server, tiny_model):
    engine = await server.start(model=tiny_model)
    kept = await engine.generate(msgspec.structs.replace(ask(), constraint=Constraint(regex="bcd")))
    assert kept.ids.tolist() == [4, 5]
    with pytest.raises(PermanentError, match=r"does not keep to its constraint.*--structured-outputs-config"):
        await engine.generate(msgspec.structs.replace(ask(), constraint=Constraint(regex="bd")))


@pytest.mark.vllm
@pytest.mark.parametrize("ignored", [None, "top_k", "top_p", "min_p", "repetition_penalty"])
async def test_a_setting_that_a_real_server_never_sees_is_found_missing(server, vllm_url, ignored):
    async def forward(request):
        body = {name: value for name, value in (await request.json()).items() if name not in (ignored, "model")}
        headers = {"Authorization": f"Bearer {os.environ['SERVER_KEY']}"}
        async with aiohttp.request("POST", f"{vllm_url}/v1/completions", json=body, headers=headers) as response:
            return web.json_response(await response.json(), status=response.status)

    server.complete = forward
    await server.start()
    assert {name for name in SETTINGS if name not in server.capabilities} == {ignored} - {None}


async def test_no_error_contains_the_key_and_no_request_is_sent_twice(server, monkeypatch):
    engine = await server.start()
    server.complete, server.calls = answering(status=503, text=f"busy, {KEY}"), []
    with pytest.raises(RollstreamError, match=r"503: busy, \*\*\*$") as raised:
        await engine.generate(ask())
    assert not isinstance(raised.value, PermanentError)
    assert server.calls.count("/v1/completions") == 1
    engine.check()

    monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong")
    with pytest.raises(InputError, match=r"refuses the key in the environment variable OPENAI_API_KEY$"):
        await server.start()


async def test_an_abort_closes_the_request(server):
    engine, arrived, closed = await server.start(), asyncio.Event(), asyncio.Event()

    async def never(_):
        arrived.set()
        try:
            await asyncio.Future()
        finally:
            closed.set()

    server.complete = never
    running = asyncio.create_task(engine.generate(ask()))
    await arrived.wait()
    running.cancel()
    await eventually(closed.is_set)


async def test_the_loss_of_the_server_is_the_engines_death_not_the_samples_fault(server):
    engine = await server.start()
    await server.stop()
    with pytest.raises(RollstreamError, match="cannot reach"):
        await engine.generate(ask())
    with pytest.raises(RollstreamError, match="the server is lost"):
        engine.check()


async def test_a_server_that_hangs_is_named_and_is_not_taken_for_dead(server, caplog):
    engine, thawed = await server.start(), asyncio.Event()

    async def hang(request):
        await thawed.wait()
        return await answering(GOOD)(request)

    server.complete = hang
    settings = engine.config.model_dump() | {"step_timeout": 0.05}
    config = load_config({"engine": settings, "scheduler": {"heartbeat": 0.05}})
    watchdog = Watchdog(engine, config, "policy", lambda: not thawed.is_set(), lambda: None)
    await eventually(lambda: "has answered no request" in caplog.text)
    watchdog.check()
    assert f"{engine.config.url} has answered no request" in watchdog.report()["stalled"]
    await eventually(lambda: watchdog.report()["needs_restart"])
    thawed.set()
    await eventually(lambda: not watchdog.stalled)
    await watchdog.close()


async def test_weights_are_refused_where_the_server_cannot_take_them_safely(server, tmp_path):
    engine = await server.start()
    with pytest.raises(InputError, match=r"cannot take weights.*VLLM_SERVER_DEV_MODE=1"):
        await engine.load(tmp_path, 1)
    assert (await engine.generate(ask())).spans == [(0, 2, 0)]

    server.label, server.device = "default", "cpu"
    with pytest.raises(InputError, match="--worker-extension-cls"):
        await (await server.start()).load(tmp_path, 1)
    server.device, server.model = "cuda", {"word_embeddings_untied_by_checkpoint": True}
    with pytest.raises(InputError, match=r"untied .* --worker-extension-cls"):
        await (await server.start()).load(tmp_path, 1)
    server.model = {"quantization": "fp8"}
    with pytest.raises(InputError, match=r"quantised \(fp8\).* 16-bit checkpoint"):
        await (await server.start()).load(tmp_path, 1)
    assert "/pause" not in server.calls


async def test_no_reply_is_labelled_with_weights_that_the_server_does_not_have(server, tmp_path):
    server.label = "default"
    engine = await server.start()
    await engine.load(tmp_path, 7)
    assert (await engine.generate(ask())).spans == [(0, 2, 7)]

    with pytest.raises(PermanentError, match="weights that another run gave it"):
        await (await server.start()).generate(ask())

    server.label = "default"
    with pytest.raises(RollstreamError, match="no longer has version 7"):
        await engine.generate(ask())
    with pytest.raises(RollstreamError, match="restarted"):
        engine.check()


def streaming(events_of):
    """Return a handler that streams `events_of(max_tokens)`."""

    async def handle(request):
        body = await request.json()
        if not body.get("stream"):
            return await answering(GOOD)(request)
        await (response := web.StreamResponse()).prepare(request)
        for event in events_of(body["max_tokens"]):
            await response.write(b"data: %b\r\n\r\n" % msgspec.json.encode(event))
        await response.write(b"data: [DONE]\n\n")
        return response

    return handle


def step(*ids, reason=None, **more):
    choice = {"token_ids": ids, "logprobs": {"token_logprobs": [-1.0] * len(ids)}, "finish_reason": reason}
    return {"choices": [choice | more]}


def deltas(count):
    return [*(step(4 + index) for index in range(count)), step(reason="length"), {"choices": [], "usage": {}}]


def long_request(prompt=(3,)):
    return Request(np.array(prompt, np.int32), Sampling(6), 0, chunk_tokens=2)


async def test_a_streamed_reply_comes_in_chunks_though_its_first_event_is_long(server):
    server.complete = streaming(deltas)
    engine, chunks = await server.start(), []
    assert "chunks" in server.capabilities

    request = long_request([3] * 100_000)
    server.complete = streaming(lambda n: [step(4, prompt_token_ids=[3] * 100_000), *deltas(n)[1:]])
    reply = await engine.generate(request, chunks.append)
    assert [chunk.ids.tolist() for chunk in chunks] == [[4, 5], [6, 7]]
    assert (reply.ids.tolist(), reply.finish_reason, reply.spans) == ([4, 5, 6, 7, 8, 9], "length", [(0, 6, 0)])


@pytest.mark.parametrize(
    "complete",
    [
        answering(GOOD),
        streaming(lambda n: [*(step(*range(4, 5 + index)) for index in range(n)), step(reason="length")]),
        streaming(lambda n: [{"choices": [{"text": "hello", "finish_reason": "length"}]}]),
    ],
    ids=["not at all", "all ids so far", "only text"],
)
async def test_a_server_that_streams_otherwise_is_asked_for_whole_replies(server, complete):
    server.complete = complete
    await server.start()
    assert "chunks" not in server.capabilities


@pytest.mark.parametrize(
    ("events", "why"),
    [
        (deltas(3)[:3], "ended its stream before the reply"),
        ([*deltas(3)[:3], {"error": {"message": f"the core died, {KEY}", "code": 500}}], r"the core died, \*\*\*"),
        ([*deltas(3)[:3], step(reason="abort")], "ended the request with 'abort'"),
        ([step(4, 5, logprobs=None), *deltas(4)], "a logprob for each token"),
    ],
)
async def test_a_stream_that_breaks_is_an_error_and_never_a_short_reply(server, events, why):
    server.complete = streaming(deltas)
    engine = await server.start()
    server.complete = streaming(lambda _: events)
    with pytest.raises(RollstreamError, match=why):
        await engine.generate(long_request(), lambda _: None)


async def test_no_chunk_is_passed_on_from_a_server_that_has_lost_its_weights(server, tmp_path):
    server.complete, server.label = streaming(deltas), "default"
    engine, chunks = await server.start(), []
    await engine.load(tmp_path, 1)
    server.label = "default"
    with pytest.raises(RollstreamError, match="no longer has version 1"):
        await engine.generate(long_request(), chunks.append)
    assert not chunks
    with pytest.raises(RollstreamError, match="the server is lost"):
        engine.check()
