"""Engine settings: bad ones are reported before any process starts, and vLLM gets the right arguments."""

import os
import socket
import subprocess
import sys
from unittest.mock import AsyncMock, MagicMock, Mock

import pytest

from rollstream.config.engine import EngineConfig
from rollstream.engines.vllm.engine import VllmEngine
from rollstream.engines.vllm.setup import engine_arguments, prepare_environment
from rollstream.errors import InputError
from rollstream.rendering.tokenizer import load_tokenizer
from rollstream.stack.preflight import preflight
from tests.support.command import rollstream, write_config

KNOWN = ["model", "dtype", "tensor_parallel_size", "logprobs_mode", "distributed_executor_backend"]


def vllm(**args):
    return EngineConfig(kind="vllm", model="m", args=args)


@pytest.mark.parametrize(
    ("engine", "why"),
    [
        ({"kind": "transformers", "model": "./missing"}, "unknown model: there is no folder"),
        ({"kind": "auto", "model": "."}, "has no config.json"),
        ({"kind": "sim", "args": {"latancy": 1}}, "engine.args: unknown key 'latancy'.*latency"),
        ({"kind": "sim", "args": {"latency": -1}}, "engine.args.latency: "),
        ({"kind": "vlm"}, "unknown engine 'vlm': did you mean 'vllm'"),
        ({"kind": "sim", "tokenizer": "./missing"}, "unknown tokenizer: there is no folder"),
        ({"kind": "transformers", "model": ".", "tokenizer": "."}, "unknown tokenizer: .* has no tokenizer_config"),
        ({"kind": "openai", "model": "m"}, "`url` goes with"),
        ({"kind": "openai", "model": "m", "url": "localhost:8000"}, "base URL"),
        ({"kind": "openai", "model": "m", "url": "http://127.0.0.1:1", "count": 2}, "leave `count` at 1"),
        ({"kind": "openai", "model": "m", "url": "http://me:secret@127.0.0.1/v1"}, "may hold no key"),
    ],
)
def test_bad_settings(make_config, engine, why):
    with pytest.raises(InputError, match=why) as raised:
        preflight(make_config(engine=engine))
    assert "secret" not in str(raised.value)


def test_a_server_that_is_not_there(make_config, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text("{}")
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        with pytest.raises(InputError, match=f"nothing answers at {url}/v1"):
            preflight(make_config(engine={"kind": "openai", "model": str(tmp_path), "url": url}))


@pytest.mark.slow
def test_an_unknown_model_ends_the_command_with_one_line_and_starts_nothing(tmp_path):
    config = write_config(tmp_path, engine={"kind": "transformers", "model": "nobody/no-such-model"}, dir="run")
    done = rollstream("up", config, expect=2, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert "unknown model 'nobody/no-such-model'" in done.stderr
    assert len(done.stderr.strip().splitlines()) == 1
    assert not list(tmp_path.glob("run/logs/*"))


def test_vllm_gets_the_users_arguments_over_our_defaults():
    arguments = engine_arguments(vllm(tensor_parallel_size=2, dtype="bfloat16"), True, KNOWN)
    expected = {"tensor_parallel_size": 2, "dtype": "bfloat16", "distributed_executor_backend": "mp"}
    assert arguments.items() >= (expected | {"enforce_eager": True, "logprobs_mode": "processed_logprobs"}).items()
    assert not engine_arguments(vllm(), False, KNOWN).keys() & {"dtype", "enforce_eager", "enable_sleep_mode"}
    assert engine_arguments(EngineConfig(model="m", colocate=True), False, KNOWN)["enable_sleep_mode"]


@pytest.mark.parametrize(
    ("args", "why"),
    [
        ({"tensor_paralel_size": 2}, "no argument 'tensor_paralel_size'.*tensor_parallel_size"),
        ({"logprobs_mode": "raw_logprobs"}, "logprobs would be wrong"),
        ({"max_model_len": 5}, "set engine.max_length"),
    ],
)
def test_vllm_arguments_that_are_refused(args, why):
    with pytest.raises(InputError, match=why):
        engine_arguments(vllm(**args), False, KNOWN)


@pytest.mark.parametrize(
    ("args", "loaded"), [({}, None), ({"revision": "a"}, "a"), ({"revision": "a", "tokenizer_revision": "b"}, "b")]
)
async def test_runners_load_the_revision_of_the_tokenizer_that_vllm_does(monkeypatch, args, loaded):
    engine = VllmEngine(vllm(**args))
    engine._open, engine._llm = Mock(), Mock(update_weight_version=AsyncMock())
    monkeypatch.setitem(sys.modules, "transformers", transformers := MagicMock())
    info = await engine.start()
    load_tokenizer(info.tokenizer, info.trust_remote_code, info.revision)
    assert transformers.AutoTokenizer.from_pretrained.call_args.kwargs.get("revision") == loaded


def test_the_models_revision_does_not_apply_to_another_tokenizer():
    known = [*KNOWN, "revision", "tokenizer", "tokenizer_revision"]
    for args, revision in [({"revision": "a"}, None), ({"revision": "a", "tokenizer_revision": "b"}, "b")]:
        config = EngineConfig(kind="vllm", model="m", tokenizer="t", args=args)
        assert config.tokenizer_source == ("t", revision)
        arguments = engine_arguments(config, False, known)
        assert (arguments["tokenizer"], arguments["tokenizer_revision"]) == ("t", revision or "main")
    with pytest.raises(InputError, match="differ"):
        engine_arguments(EngineConfig(kind="vllm", model="m", tokenizer="t", args={"tokenizer": "u"}), False, known)


def test_vllm_keeps_to_loopback_unless_it_spans_nodes_or_is_told_otherwise(monkeypatch):
    def environment(config, **given):
        monkeypatch.setattr(os, "environ", given)
        prepare_environment(config, False)
        return given

    assert environment(vllm())["VLLM_HOST_IP"] == "127.0.0.1"
    assert environment(vllm(), GLOO_SOCKET_IFNAME="eth1")["GLOO_SOCKET_IFNAME"] == "eth1"
    assert "VLLM_HOST_IP" not in environment(vllm(distributed_executor_backend="ray"))


@pytest.mark.slow
@pytest.mark.parametrize("users", [None, "7"])
def test_the_thread_limit_that_ray_sets_in_an_actor_is_not_taken_for_the_users(users):
    script = (
        "import os; from rollstream.engines.common import EngineConfig, cpu_threads; sim = EngineConfig(kind='sim');"
        "before = cpu_threads(sim); os.environ.setdefault('OMP_NUM_THREADS', '99'); print(before, cpu_threads(sim))"
    )
    environment = {name: value for name, value in (os.environ | {"OMP_NUM_THREADS": users}).items() if value}
    before, after = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
    assert before == after == (users or before) != "99"
