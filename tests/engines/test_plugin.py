"""A user's own engine in a run, and through it the capabilities, the chunks and the media of the engine protocol."""

import asyncio
import re
import shutil
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from rollstream.cluster.ids import ActorId
from rollstream.cluster.local import LocalActors
from rollstream.cluster.ray import code_bundle
from rollstream.engines.chunks import PartialReply
from rollstream.engines.client import Affinity, EngineClient
from rollstream.engines.clock import SampleClock
from rollstream.engines.host import EngineHost
from rollstream.engines.protocol import Constraint, Request
from rollstream.engines.registry import make_engine
from rollstream.engines.sim import expected
from rollstream.errors import InputError, PermanentError, RollstreamError
from rollstream.stack.actors import build
from rollstream.stack.preflight import preflight
from rollstream.util.seeds import derive
from rollstream.wire import Sampling
from rollstream.wire.media import Media
from rollstream.wire.tokens import Tokens
from tests.support.rig import tasks
from tests.support.waiting import eventually

PROMPT = np.array([1, 2], np.int32)
ECHO = '''
import asyncio
import rollstream as rs

class Echo(rs.Engine):
    """Replies with its images' bytes or with "hi", and with whatever `engine.args.reply` overrides."""

    async def start(self):
        return rs.EngineInfo(64, None, capabilities=self.config.args.get("capabilities", ()))

    async def generate(self, request, on_chunk=None):
        ids = [*(b"".join(media.data for media in request.media) or b"hi")]
        fields = {"ids": ids, "logprobs": [-1.0] * len(ids), "finish_reason": "stop", "spans": [(0, len(ids), 0)]}
        fields["arrays"] = {"twice": [[id, id] for id in ids]}
        reply = rs.Tokens(**fields | self.config.args.get("reply", {}))
        if on_chunk:
            on_chunk(reply[:1])
        return reply

class Forgetful(Echo):
    async def load(self, folder, version):
        pass

class Unrelated:
    pass

class Mute(rs.Engine):
    async def start(self):
        pass

class Blocking(Echo):
    def generate(self, request):
        pass
'''


@pytest.fixture
def own(make_config, tmp_path):
    """Return a function that makes a config whose engine is a class of ECHO."""
    (tmp_path / "own.py").write_text(ECHO)

    def make(name="Echo", args=None, engine=None, **sections):
        return make_config(engine={"kind": f"own.py:{name}", "args": args or {}} | (engine or {}), **sections)

    return make


@asynccontextmanager
async def client_of(config, engines=1):
    """Yield a client of the config's engines, in their hosts, with those actors."""
    actors = LocalActors(partial(build, config))
    client = EngineClient("test", actors, config, "policy")
    ids = [ActorId.parse(f"engine-policy-{index}.1") for index in range(engines)]
    try:
        for actor_id in ids:
            await (await actors.spawn(actor_id)).remote.start()
        await client.use(ids)
        yield client, actors
    finally:
        client.close()
        await actors.close()


async def test_the_engine_in_the_docs_generates_and_takes_weights(rig, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "engines.md").read_text()
    (tmp_path / "bigram.py").write_text(re.search(r"```python\n(# bigram\.py\n.*?)```", page, re.DOTALL)[1])
    started = await rig(engine={"kind": "bigram.py:Bigram"}, sampling={"temperature": 0.5})
    preflight(started.config)
    await started.roll(tasks(1, n=2))
    table = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32)
    await started.run.publish_weights({"table": table}, step=1)
    await started.roll(tasks(1, n=2))
    for version, (group, logits) in enumerate(zip(await started.delivered(), [0 * table, table / 0.5], strict=True)):
        logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        for each in group.experiences:
            before = each.tokens[each.prompt_length - 1 : -1]
            np.testing.assert_allclose(each.logprobs, logprobs[before, each.response_ids], atol=1e-5)
            assert set(each.versions) == {version}

    await started.roll(tasks(1, sampling={"min_p": 0.1}))
    (dead,) = await started.store.batches.dead()
    assert "the engine 'bigram.py:Bigram' lacks the capability 'min_p'" in dead.reason


async def test_an_engine_loads_on_a_node_that_lacks_its_file(make_config, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (project := tmp_path / "project").mkdir()
    (project / "own.py").write_text(ECHO)
    config = make_config(base=project, engine={"kind": "own.py:Echo"})
    bundle = code_bundle.CodeBundle({}, code_bundle.files(config))
    shutil.rmtree(project)
    async with client_of(bundle.unpack(config)) as (client, _):
        assert (await client.generate(Request(PROMPT, Sampling(), 0), Affinity())).ids.tolist() == [*b"hi"]


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("Eco", "has no 'Eco'; did you mean 'Echo'"),
        ("Unrelated", "must be a subclass of rollstream.Engine"),
        ("Mute", "has no method 'generate'"),
        ("Blocking", "generate must be an `async def`"),
    ],
)
def test_a_class_that_is_no_engine_is_refused_before_anything_starts(own, name, why):
    with pytest.raises(InputError, match=why):
        preflight(own(name))


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ({"sampling": {"stop": "x"}}, "sampling.stop: the engine 'own.py:Echo' lacks the capability 'stop'"),
        ({"eval": {"tasks": {"path": "t.jsonl", "sampling": {"top_k": 3}}}}, "lacks the capability 'top_k'"),
        ({"engine": {"colocate": True}, "training": {"max_staleness": 0}}, "colocate: .* the capability 'sleep'"),
        ({"args": {"capabilities": ["minp"]}}, "unknown capability 'minp': did you mean 'min_p'"),
    ],
)
async def test_a_config_that_asks_for_more_than_the_engine_can_do_is_refused_at_the_start(own, given, why):
    host = EngineHost(own(**given), "policy")
    with pytest.raises(InputError, match=why):
        await host.start()
    await host.close()


async def test_a_request_that_asks_for_more_fails_alone_and_names_the_capability(own):
    async with client_of(own(args={"capabilities": ["top_p"]})) as (client, _):
        for lacking, request in {
            "repetition_penalty": Request(PROMPT, Sampling(repetition_penalty=1.1), 0),
            "temperature": Request(PROMPT, Sampling(temperature=0.5), 0),
            "constraint": Request(PROMPT, Sampling(), 0, constraint=Constraint(regex="a")),
            "image": Request(PROMPT, Sampling(), 0, media=(Media("image", b"png"),)),
        }.items():
            with pytest.raises(PermanentError, match=f"the engine 'own.py:Echo' lacks the capability '{lacking}'"):
                await client.generate(request, Affinity())
        with pytest.raises(PermanentError, match="cannot score"):
            await client.score(PROMPT, Affinity())
        for sampling in (Sampling(top_p=0.5), Sampling(temperature=0, top_k=4)):
            assert len(await client.generate(Request(PROMPT, sampling, 0, chunk_tokens=1), Affinity())) == 2


async def test_media_reach_an_engine_that_takes_them_and_its_arrays_come_back(own):
    async with client_of(own(args={"capabilities": ["image", "chunks"]})) as (client, _):
        media = Media("image", b"a"), Media("image", b"bc")
        for chunk_tokens in (0, 1):
            reply = await client.generate(Request(PROMPT, Sampling(), 0, (), None, media, chunk_tokens), Affinity())
            assert reply.arrays["twice"].tolist() == [[97, 97], [98, 98], [99, 99]]


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        ({"ids": []}, "token ids of shape"),
        ({"logprobs": [-1.0]}, "without a logprob for each token"),
        ({"logprobs": [-1.0, 0.4]}, "the logprob 0.4"),
        ({"spans": [[0, 1, 0]]}, "do not cover them"),
        ({"finish_reason": ""}, "a reply with the finish_reason ''"),
        ({"arrays": {"top": [1]}}, "an array 'top' of shape"),
        ({"ids": [9, 5]}, "does not stop at one of the request's stop tokens"),
    ],
)
async def test_a_reply_that_breaks_the_protocol_is_never_passed_on(own, tmp_path, reply, why):
    engine = make_engine(own(args={"reply": reply}).engine, base=tmp_path)
    with pytest.raises(PermanentError, match=f"the engine 'own.py:Echo' returned .*{why}"):
        await engine.generate(Request(PROMPT, Sampling(), 0, stop_ids=(9,)))


async def test_tokens_are_not_credited_to_weights_that_were_replaced(own, tmp_path):
    request = Request(PROMPT, Sampling(), 0)
    engine = make_engine(own().engine, base=tmp_path)
    with pytest.raises(InputError, match="cannot take weights"):
        await engine.load(tmp_path, 1)
    assert (await engine.generate(request)).spans == [(0, 2, 0)]
    engine = make_engine(own("Forgetful").engine, base=tmp_path)
    await engine.load(tmp_path, 1)
    with pytest.raises(RollstreamError, match="a span of version 0, though `load` last gave it version 1"):
        await engine.generate(request)


async def test_the_config_sets_the_tokenizer_and_the_length_of_any_engine(own, tmp_path):
    info = await make_engine(own(engine={"tokenizer": "org/name", "max_length": 20}).engine, base=tmp_path).start()
    assert (info.tokenizer, info.max_length) == ("org/name", 20)


async def test_a_long_reply_arrives_in_chunks_and_a_short_one_whole(make_config):
    async with client_of(make_config()) as (client, _):
        for length, seconds, sizes in [(10, 0, [4, 4, 2]), (4, 0, [4]), (10, 60, [10])]:
            seen, request = [], Request(PROMPT, Sampling(length), 7, chunk_tokens=4, chunk_seconds=seconds)
            reply = await client.complete(PartialReply(request, (), seen.append), Affinity(), SampleClock())
            assert list(map(len, seen)) == sizes
            assert reply.ids.tolist() == Tokens.join(seen).ids.tolist() == expected(PROMPT, 7, length)[0].tolist()


async def test_a_reply_whose_engine_dies_goes_on_from_its_last_chunk(make_config):
    async with client_of(make_config(engine={"count": 2}), engines=2) as (client, actors):
        affinity = Affinity(ActorId.parse("engine-policy-0.1"))
        dying, other = actors.actors.values()
        other.target._engine.version = 1

        async def stall(request, on_chunk):
            on_chunk(dying.target._engine._reply(request)[:4])
            await asyncio.Future()

        dying.target._engine.generate = stall
        partial_reply = PartialReply(Request(PROMPT, Sampling(10), 7, chunk_tokens=4))
        running = asyncio.ensure_future(client.complete(partial_reply, affinity, SampleClock()))
        await eventually(lambda: partial_reply.length)
        await dying.kill()
        reply = await running

    start = expected(PROMPT, 7, 4)[0]
    rest = expected(np.concatenate([PROMPT, start]), derive(7, 4), 6)[0]
    assert reply.ids.tolist() == [*start, *rest] and reply.finish_reason == "length"
    assert reply.spans == [(0, 4, 0), (4, 10, 1)]
